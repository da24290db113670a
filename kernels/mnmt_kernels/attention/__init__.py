"""Attention over sentences that lie end to end, with no padding."""
