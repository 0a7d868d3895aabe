"""Hypothesis strategies that corrupt a valid file."""

import copy
from math import inf, nan

from hypothesis import strategies as st

LEAVES = st.sampled_from(
    [None, True, 0, 1, -1, 2, 7, 10**400, 0.5, 1e-320, 1e308, nan, inf, "", "t2w", "\ud800", "\0"]
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner)
)


def iterate_entries(node):
    """Yield (container, key) for every value in a JSON document, at any depth."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from iterate_entries(node[key])


@st.composite
def mutate_document(draw, document):
    """Return a copy of `document` in which one value, at any depth, is replaced or deleted."""
    document = copy.deepcopy(document)
    entries = list(iterate_entries(document))
    node, key = entries[draw(st.integers(0, len(entries) - 1))]
    if draw(st.integers(0, 5)):
        node[key] = draw(VALUES)
    else:
        del node[key]
    return document


@st.composite
def corrupt_bytes(draw, content, within=None):
    """Overwrite, insert or delete a few bytes, or truncate, at an offset below `within`."""
    start = draw(st.integers(0, (within or len(content)) - 1))
    new = draw(st.binary(max_size=4))
    removed_count = draw(st.sampled_from([len(new), len(new), 1, len(content)]))
    return content[:start] + new + content[start + removed_count :]
