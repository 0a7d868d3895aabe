"""English descriptions of decision tables, such as "T2W, or both DWI and ADC"."""

from collections.abc import Sequence

from hypercombiner.data.modalities import get_display_name
from hypercombiner.rules.truth_tables import Term, find_minimal_cover
from hypercombiner.utils.text import format_list

NUMERALS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight")


def describe_decisions(modalities: Sequence[str], decisions: Sequence[int]) -> str:
    """Describe when the decision is positive. It must depend on every one of `modalities`."""
    if not modalities:
        return "always" if decisions[0] else "never"
    names = [get_display_name(name) for name in modalities]
    products, negative_products = map(find_minimal_cover, (decisions, [1 - value for value in decisions]))
    sums = [tuple((index, not state) for index, state in term) for term in negative_products]  # De Morgan.
    if len(products) > 1 and len(sums) > 1 and (vote := _describe_vote(names, decisions)):
        return vote
    if sum(map(len, sums)) < sum(map(len, products)):
        return _describe_terms(names, sums, inner="or", outer="and")
    return _describe_terms(names, products, inner="and", outer="or")


def _describe_vote(names: list[str], decisions: Sequence[int]) -> str | None:
    """Return None unless the decision depends only on the number of positive inputs."""
    counts = sorted({row.bit_count() for row, decision in enumerate(decisions) if decision})
    if any(decision != (row.bit_count() in counts) for row, decision in enumerate(decisions)):
        return None
    if counts == list(range(counts[0], len(names) + 1)):
        quantity = f"at least {NUMERALS[counts[0]]}"
    elif counts == list(range(counts[-1] + 1)):
        quantity = f"at most {NUMERALS[counts[-1]]}"
    else:
        quantity = "exactly " + format_list((NUMERALS[count] for count in counts), "or")
    return f"{quantity} of {format_list(names)}"


def _describe_terms(names: list[str], terms: list[Term], *, inner: str, outer: str) -> str:
    """Join literals by `inner` and terms by `outer`. A comma before `outer` makes brackets unnecessary."""
    singles = tuple(sorted(term[0] for term in terms if len(term) == 1))
    groups = [(singles, outer)] if singles else []
    groups += [(term, inner) for term in terms if len(term) > 1]
    if len(groups) == 1:
        return format_list(_describe_literals(names, groups[0][0]), groups[0][1])
    phrases = []
    for term, conjunction in groups:
        is_positive_pair = [state for _, state in term] == [True, True]
        prefix = "either " if inner == "or" else "both " if is_positive_pair else ""
        literals = f" {conjunction} ".join(_describe_literals(names, term))
        phrases.append(prefix + literals if conjunction == inner else literals)
    return f", {outer} ".join(phrases)


def _describe_literals(names: list[str], term: Term) -> list[str]:
    """List negated inputs last, so that "not" cannot be read as applying to a later input."""
    positive = [names[index] for index, state in term if state]
    return positive + [f"not {names[index]}" for index, state in term if not state]
