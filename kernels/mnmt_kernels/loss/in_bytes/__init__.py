"""The output layer's three products in bytes, with each row's head exact. Read reference.py first."""
