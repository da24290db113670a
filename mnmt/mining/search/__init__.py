"""Finds each row's neighbours: `run.py` deals out the tasks of `exact.py` or `approximate.py`, and can resume."""
