"""Scores for every direction of a test set."""
