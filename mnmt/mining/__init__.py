"""Margin-based bitext mining. docs/mining.md is the manual, and the names below are public.

bitext/      `mnmt mine` and `mnmt embed`: from texts on the disk to cleaned pairs
embedding/   sentences to vectors
api.py       from vectors to pairs, by margins.py, ranking.py and threshold.py
search/      each vector's neighbours
vectors/     matrices of embeddings, in memory and on the disk
"""

from mnmt.mining.api import Neighbours, mine, score_pairs, two_way_top_k
from mnmt.mining.options import Approximate, SearchOptions
from mnmt.mining.pairs import Pairs
from mnmt.mining.vectors.files import open_embeddings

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
