"""Boolean functions as truth tables: their rows, minimal sums of products, and linear separability."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

type Term = tuple[tuple[int, bool], ...]
"""A conjunction of (input index, required state) pairs."""


def enumerate_conditions(input_count: int) -> NDArray[np.int64]:
    """Return the rows of a truth table, (2^N, N), in the order 000, 001, ... 111."""
    return (np.arange(2**input_count)[:, None] >> np.arange(input_count)[::-1]) & 1


def find_separable_tables(decisions: NDArray[np.int64], input_count: int) -> NDArray[np.bool_]:
    """Test each row of `decisions`, (table, condition), for linear separability, without rounding error.

    No separating plane exists if two positive conditions have the same sum as two negative ones. Up to
    MAX_INPUTS = 8 inputs, that is the only obstacle: 2-asummable functions are threshold functions.
    """
    codes = enumerate_conditions(input_count) @ 3 ** np.arange(input_count)  # Base 3: no sum carries.
    first, second = np.triu_indices(len(codes), 1)
    sums = codes[first] + codes[second]
    order = np.argsort(sums)
    starts = np.flatnonzero(np.diff(sums[order], prepend=-1))
    positive_sums, negative_sums = (
        np.logical_or.reduceat(rows[:, first[order]] & rows[:, second[order]], starts, axis=1)
        for rows in (decisions == 1, decisions == 0)
    )
    return np.asarray(~(positive_sums & negative_sums).any(axis=1))


def find_minimal_cover(decisions: Sequence[int]) -> list[Term]:
    """Return an irredundant set of prime implicants that covers exactly the positive rows."""
    positive = _to_bitset(decisions)
    implicants = _find_prime_implicants(positive, len(decisions).bit_length() - 1)
    cover: list[Term] = []

    def get_covered_rows(terms: Sequence[Term]) -> int:
        return reduce(or_, (implicants[term] for term in terms), 0)

    while uncovered := positive & ~get_covered_rows(cover):
        cover.append(max(implicants, key=lambda t: ((implicants[t] & uncovered).bit_count(), -len(t))))
    for term in list(cover):
        if get_covered_rows([other for other in cover if other != term]) == positive:
            cover.remove(term)
    return sorted(cover, key=lambda term: (len(term), term))


def _find_prime_implicants(positive: int, input_count: int) -> dict[Term, int]:
    """Return the shortest terms that imply a row in the bitset `positive`, each with the rows it covers."""
    terms: dict[Term, int] = {(): 2**2**input_count - 1}
    for index, column in enumerate(enumerate_conditions(input_count).T.tolist()):
        active = _to_bitset(column)
        terms |= {
            (*term, (index, state)): rows & (active if state else ~active)
            for term, rows in terms.items()
            for state in (True, False)
        }
    implicants = {term: rows for term, rows in terms.items() if not rows & ~positive}
    return {
        term: rows
        for term, rows in implicants.items()
        if not any(term[:index] + term[index + 1 :] in implicants for index in range(len(term)))
    }


def _to_bitset(flags: Sequence[int]) -> int:
    return sum(flag << row for row, flag in enumerate(flags))
