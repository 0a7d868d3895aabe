"""The rule file format: a small JSON document that is parsed strictly."""

import json
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from hypercombiner.data.modalities import ZONES
from hypercombiner.errors import InputError, LimitExceededError, add_error_context
from hypercombiner.rules.families import DecisionTable, LinearMixture, Rule, Stacking
from hypercombiner.rules.validation import InvalidRuleError, normalize_input_name
from hypercombiner.rules.zonal import ZonalRule
from hypercombiner.utils.filesystem import write_atomically
from hypercombiner.utils.text import format_list

FORMAT_VERSION = 1
MAX_FILE_BYTES = 100_000
FAMILIES: dict[str, type[Rule]] = {cls.family: cls for cls in (LinearMixture, Stacking, DecisionTable)}
TEXT_KEYS = ("name", "note")


class RuleFileError(InputError):
    """A file does not have the structure of a rule file."""

    problem: Literal["encoding", "json", "version", "unknown key", "missing key", "duplicate key"]
    key: str | None = None


def save_rule(rule: ZonalRule | Rule, path: str | os.PathLike[str]) -> None:
    """Write a rule file atomically. A plain Rule is saved for both zones, with threshold 0.5."""
    document = serialize_rule(rule if isinstance(rule, ZonalRule) else ZonalRule.for_both_zones(rule))
    lines = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in document.items())
    with write_atomically(Path(path), create_parents=False) as temporary_path:
        temporary_path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def load_rule(path: str | os.PathLike[str]) -> ZonalRule:
    """Read a rule file, or raise an InputError that names the file and the cause."""
    with add_error_context(os.fspath(path)), Path(path).open("rb") as file:
        return deserialize_rule(_parse_json(file.read(MAX_FILE_BYTES + 1)))


def serialize_rule(rule: ZonalRule) -> dict[str, Any]:
    """Return the content of a rule file, as JSON values."""
    return {"format_version": FORMAT_VERSION} | rule.to_dict()


def deserialize_rule(document: Any) -> ZonalRule:
    """Validate the parsed content of a rule file, and return its rule."""
    if not isinstance(document, dict) or "format_version" not in document:
        reason = "not a rule file: it has no 'format_version'"
        raise RuleFileError(reason, problem="missing key", key="format_version")
    if type(version := document["format_version"]) is int and version > FORMAT_VERSION:
        raise RuleFileError(f"format_version {version} needs a newer HyperCombiner", problem="version")
    if version != FORMAT_VERSION or version is True:
        reason = f"'format_version' must be {FORMAT_VERSION}, not {version!r}"
        raise InvalidRuleError(reason, name="format_version")
    _validate_keys(document, ["format_version", "threshold", *ZONES.values()], optional=TEXT_KEYS)
    arguments = {key: document.get(key, "") for key in TEXT_KEYS}
    for key, value in arguments.items():
        if not isinstance(value, str):
            raise InvalidRuleError(f"{key!r} must be a string", name=key)
    for zone in ZONES.values():
        with add_error_context(f"{zone} zone"):
            arguments[zone] = _deserialize_zone(document[zone])
    return ZonalRule(threshold=document["threshold"], **arguments)


def _deserialize_zone(entry: Any) -> Rule:
    family = entry.get("family") if isinstance(entry, dict) else None
    if not isinstance(family, str) or family not in FAMILIES:
        reason = f"'family' must be {format_list(map(repr, FAMILIES), 'or')}, not {family!r}"
        raise InvalidRuleError(reason, name="family")
    keys = [field.name for field in fields(FAMILIES[family])]
    _validate_keys(entry, ["family", *keys])
    for key in keys:
        if not isinstance(entry[key], list):
            raise InvalidRuleError(f"{key!r} must be a list", name=key)
    names = [normalize_input_name(name) if isinstance(name, str) else name for name in entry["modalities"]]
    return FAMILIES[family](**{key: entry[key] for key in keys} | {"modalities": names})


def _parse_json(content: bytes) -> Any:
    if len(content) > MAX_FILE_BYTES:
        raise LimitExceededError(f"a rule file cannot exceed {MAX_FILE_BYTES:,} bytes", limit=MAX_FILE_BYTES)
    try:
        document = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
        json.dumps(document, ensure_ascii=False).encode()  # Rejects an escaped lone surrogate.
    except UnicodeError as error:
        raise RuleFileError("not UTF-8 text; save the rule file as UTF-8", problem="encoding") from error
    except (ValueError, RecursionError) as error:
        raise RuleFileError(f"not valid JSON: {error}", problem="json") from error
    return document


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise RuleFileError(f"the key {key!r} appears more than once", problem="duplicate key", key=key)
    return dict(pairs)


def _validate_keys(entry: dict[str, Any], required: Collection[str], optional: Collection[str] = ()) -> None:
    allowed = [*required, *optional]
    if unknown := [key for key in entry if key not in allowed]:
        reason = f"unknown key {format_list(map(repr, unknown))}; the keys are {format_list(allowed)}"
        raise RuleFileError(reason, problem="unknown key", key=unknown[0])
    if missing := [key for key in required if key not in entry]:
        reason = f"missing key {format_list(map(repr, missing))}"
        raise RuleFileError(reason, problem="missing key", key=missing[0])
