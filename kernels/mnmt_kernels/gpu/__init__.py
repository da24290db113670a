"""The "triton" backend. ../reference.py has the formulas, under the same names."""
