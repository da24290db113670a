"""Matrices of embeddings, in memory and on disk."""
