"""Two-way nearest-neighbour search and margin scores. csrc/mining/select.h has the definitions that all share.

These are no `torch.library` operators: nothing here has a gradient, and a search is a generator that reports progress.
"""
