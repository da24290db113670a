"""Chooses which of a test's cases run by default on Triton's interpreter, which is slow."""

import collections
import itertools


def left_out(items):
    """Of each test marked `sampled`, the interpreter's cases beyond those that bring every two values together."""
    by_test = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and item.callspec.params["backend"] == "triton":
            by_test[item.function].append(item)
    for cases in by_test.values():
        unseen = {case: _pairs(case) for case in cases}
        while any(unseen.values()):
            seen = unseen.pop(max(unseen, key=lambda case: len(unseen[case])))
            unseen = {case: pairs - seen for case, pairs in unseen.items()}
        yield from unseen


def _pairs(case):
    """Of the parameters' names and values. A value is known by its `repr`, since NaN is not equal to itself."""
    values = [(name, repr(value)) for name, value in case.callspec.params.items()]
    return set(itertools.combinations(values, 2))
