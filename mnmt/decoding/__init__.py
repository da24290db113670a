"""Beam search, and translation from text to text."""
