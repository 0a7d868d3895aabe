"""The model file format: safetensors, with the card as JSON in its metadata. This module imports no torch."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from hypercombiner.data.volume import Array
from hypercombiner.errors import InputError, add_error_context
from hypercombiner.models.metadata import FORMAT_VERSION, BaseCard, ModelMetadata
from hypercombiner.utils.settings import format_validation_error

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"


class ModelFileError(InputError):
    """A model file is absent or cannot be used."""

    problem: Literal["missing", "size", "damaged", "version", "kind", "card", "weights", "checksum"]


def resolve_model_path(choice: str | Path, bundled: Mapping[str, str], file_name: str) -> Path:
    """Return the file for a key of `bundled` (name to file name), a file, or a directory with `file_name`."""
    if isinstance(choice, str) and choice in bundled:
        return WEIGHTS_DIRECTORY / bundled[choice]
    with add_error_context(path := Path(choice)):
        if not path.exists():
            reason = f"no such model file or directory; the bundled models are: {', '.join(bundled)}"
            raise ModelFileError(reason, problem="missing")
        return path / file_name if path.is_dir() else path


def read_model_file[CardT: BaseCard, ModelT: ModelMetadata[Any]](
    path: Path,
    card_types: Sequence[type[CardT]],
    build: Callable[[CardT, dict[str, Array]], ModelT],
    *,
    max_bytes: int | None = None,
) -> ModelT:
    """Validate a model file, and return `build(card, arrays)` with the file's SHA-256 set.

    The card's `kind` must be that of one of `card_types`. Every error names the file, including `build`'s.
    """
    with add_error_context(path):
        if not path.is_file():
            raise ModelFileError("no such model file or directory", problem="missing")
        if max_bytes and path.stat().st_size > max_bytes:
            raise ModelFileError(f"the file exceeds the limit of {max_bytes / 1e6:g} MB", problem="size")
        try:
            with safe_open(path, "np") as file:
                fields = json.loads(file.metadata()["card"])
                checksum = fields.pop("checksum", None)
                card = _parse_card(fields, card_types)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            model = build(card, arrays)
        except ValidationError as error:
            reason = f"the model card is invalid: {format_validation_error(error)}"
            raise ModelFileError(reason, problem="card") from error
        except (SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            reason = f"the file is damaged or is not a HyperCombiner model ({error})"
            raise ModelFileError(reason, problem="damaged") from error
        if checksum not in (None, _compute_checksum(fields, arrays)):
            raise ModelFileError("the file is damaged: its checksum does not match", problem="checksum")
        return replace(model, sha256=hashlib.sha256(path.read_bytes()).hexdigest())


def write_model_file(path: Path, card: BaseCard, arrays: Mapping[str, Array]) -> None:
    """Write a model with a checksum, since safetensors has none and a damaged weight still gives a result."""
    fields = card.model_dump(mode="json")
    fields["checksum"] = _compute_checksum(fields, arrays)
    contiguous = {name: array.copy("C") for name, array in arrays.items()}
    path.write_bytes(save(contiguous, {"card": json.dumps(fields)}))


def _parse_card[CardT: BaseCard](fields: dict[str, Any], card_types: Sequence[type[CardT]]) -> CardT:
    # The version comes first, because another format may have other keys.
    if (version := fields["format_version"]) != FORMAT_VERSION:
        reason = f"the model has format {version!r}, but this release reads only format {FORMAT_VERSION}"
        raise ModelFileError(reason, problem="version")
    by_kind = {card_type.model_fields["kind"].default: card_type for card_type in card_types}
    if (kind := fields["kind"]) not in by_kind:
        reason = f"the model's kind is {kind!r}, but must be {' or '.join(map(repr, by_kind))}"
        raise ModelFileError(reason, problem="kind")
    return by_kind[kind].model_validate(fields)


def _compute_checksum(fields: dict[str, Any], arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
