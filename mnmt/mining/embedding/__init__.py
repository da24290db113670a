"""Sentences to vectors, and how well those of different languages line up."""
