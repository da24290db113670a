"""Mining by words, with a dictionary that is learnt from the two texts alone. `search.py` has the steps."""
