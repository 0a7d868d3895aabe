"""Formatting of lists and counts for messages and reports."""

from collections.abc import Iterable


def format_list(items: Iterable[str], conjunction: str = "and") -> str:
    """Join `items` as "A", "A and B" or "A, B and C"."""
    names = list(items)
    return ", ".join([*names[:-2], f" {conjunction} ".join(names[-2:])])


def format_count(count: int, noun: str) -> str:
    """Return "1 case" or "2 cases". `noun` must have a regular plural."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
