"""The lesion model's default rules and registration, so that the panel can show them before a run.

Only the safetensors header is parsed, because the engine's loader imports torch.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import hypercombiner
from hypercombiner.alignment import METHODS, NO_REGISTRATION
from hypercombiner.data.modalities import IMAGES
from hypercombiner.errors import InputError
from hypercombiner.rules import DEFAULT_RULE_NAME, ZonalRule, deserialize_rule

FILE_NAME = "lesions.safetensors"
BUNDLED_PATH = Path(hypercombiner.__file__).parent / "weights" / FILE_NAME
MAX_HEADER_BYTES = 10_000_000


@dataclass(frozen=True)
class ModelDefaults:
    registration: str = NO_REGISTRATION
    rules: Mapping[frozenset[str], ZonalRule] = field(default_factory=dict)
    """The default rule for each set of images."""

    def get_rule(self, available: Collection[str]) -> ZonalRule | None:
        return self.rules.get(frozenset(available).intersection(IMAGES))


def read_model_defaults(model: str | None) -> ModelDefaults:
    """Read the lesion model that `InferenceConfig.model` selects. An invalid file has no defaults."""
    # The worker reports an invalid file when it loads the models.
    with suppress(InputError, OSError, ValueError, KeyError, TypeError, RecursionError):
        path = Path(model or BUNDLED_PATH)
        if path.is_dir():
            path = path / FILE_NAME if (path / FILE_NAME).exists() else BUNDLED_PATH
        return _read_file_defaults(path, path.stat().st_mtime_ns) or read_model_defaults(None)
    return ModelDefaults()


@lru_cache(maxsize=4)
def _read_file_defaults(path: Path, _mtime_ns: int) -> ModelDefaults | None:
    """Return None if the file is an anatomy model. `_mtime_ns` is only a part of the cache key."""
    with path.open("rb") as file:
        header_size = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
        card: dict[str, Any] = json.loads(json.loads(file.read(header_size))["__metadata__"]["card"])
    if card["kind"] == "anatomy":
        return None
    rules = {
        frozenset(defaults["inputs"]): replace(deserialize_rule(defaults["rule"]), name=DEFAULT_RULE_NAME)
        for defaults in card.get("defaults", ())
    }
    method = card.get("registration", NO_REGISTRATION)
    return ModelDefaults(method if method in METHODS else NO_REGISTRATION, rules)
