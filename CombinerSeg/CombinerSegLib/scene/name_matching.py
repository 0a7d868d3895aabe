"""Recognition of volumes by node name, for those without DICOM headers."""

import re
from collections.abc import Iterable
from pathlib import Path

from CombinerSegLib.scene.state import Node

# The first match wins, because an ADC map is often named after its diffusion series.
_ROLE_PATTERNS = {
    "ttp": r"ttp",
    "ktrans": r"ktrans",
    "iaugc60": r"iaug?c(60)?",
    "adc": r"d?adc",
    "dwi": r"dwi|hbv|diff|diffusion|tracew?|bval|b\d{3,4}",
    "t2w": r"t2w?",
    "pet": r"pet|suv|suvbw",
}
_IGNORED_PATTERN = r"ax|axial|tra|tse|ep2d|map|calc|high|psma|b\d*|nii|nrrd|mha|gz"
_EXCLUDED_PATTERN = r"(sag|cor)(ittal|onal)?|loc\w*|scout|survey|exp|mask|seg|labels?"


def match_by_name(nodes: list[Node]) -> dict[str, Node]:
    """Return the node of each role that exactly one node is named after."""
    roles = [_match_role(node) for node in nodes]
    return {role: node for role, node in zip(roles, nodes, strict=True) if role and roles.count(role) == 1}


def group_by_case(nodes: Iterable[Node]) -> list[list[Node]]:
    """Group the recognised nodes by directory and the rest of their names. The last node's group is last."""
    known = "|".join([*_ROLE_PATTERNS.values(), _IGNORED_PATTERN])
    cases: dict[tuple[object, ...], list[Node]] = {}
    for node in filter(_match_role, nodes):
        case_tokens = [token for token in _split_name(node) if not re.fullmatch(known, token)]
        key = get_source_directory(node), *case_tokens
        cases[key] = [*cases.pop(key, []), node]
    return list(cases.values())


def get_source_directory(node: Node) -> Path | None:
    storage = node.GetStorageNode()
    return Path(storage.GetFileName()).parent if storage is not None and storage.GetFileName() else None


def _match_role(node: Node) -> str | None:
    def has_token(pattern: str) -> bool:
        return any(re.fullmatch(pattern, token) for token in _split_name(node))

    roles = (role for role, pattern in _ROLE_PATTERNS.items() if has_token(pattern))
    return None if has_token(_EXCLUDED_PATTERN) else next(roles, None)


def _split_name(node: Node) -> list[str]:
    return re.findall(r"[^\W_]+", (node.GetName() or "").lower())
