"""Margin-based bitext mining. docs/mining.md is the manual."""

from mnmt.mining._api import Neighbours, mine, score_pairs, two_way_top_k
from mnmt.mining._options import Approximate, SearchOptions
from mnmt.mining.pairs import Pairs
from mnmt.vectors.files import open_embeddings

__all__ = [
    "Approximate",
    "Neighbours",
    "Pairs",
    "SearchOptions",
    "mine",
    "open_embeddings",
    "score_pairs",
    "two_way_top_k",
]
