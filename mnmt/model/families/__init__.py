"""Models in the format of transformers, in and out. `descriptions.py` says what each family is."""
