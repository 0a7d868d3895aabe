"""Reading TOML recipes, with inheritance, overrides and a starting model's card."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from hypercombiner.errors import InputError, InvalidValueError, MissingInputError, add_error_context
from hypercombiner.models.cards import LesionCard
from hypercombiner.models.files import WEIGHTS_DIRECTORY
from hypercombiner.models.network_models import MODEL_KINDS, load_model
from hypercombiner.utils.settings import Settings, format_validation_error
from hypercombiner_training.radiomics.settings import RadiomicsRecipe
from hypercombiner_training.segmentation.recipe import SegmentationRecipe
from hypercombiner_training.significance.recipe import SignificanceRecipe

MAX_EXTENDS_DEPTH = 10
FIXED_FIELDS = {"spacing", "network", "window_mm", "adc_reference"}
"""The card fields that a fine-tuned model must share with its starting model."""
MEASURED_FIELDS = {"training_patients", "validation_patients", "figures", "method", "defaults", "members"}
ACQUISITION_FIELDS = {"vendors", "b_values", "gland_adc"}
"""These are not inherited unchanged, or a model would warn about the scans that it was fine-tuned on."""

type Tables = dict[str, Any]


class RecipeError(InputError):
    """A recipe is not valid TOML, or has invalid keys or values."""

    keys: tuple[str, ...] = ()
    """The dotted path of each invalid key or table. It is empty for a conflict between top-level tables."""


def read_recipe(
    path: Path, changes: Tables | None = None
) -> SegmentationRecipe | RadiomicsRecipe | SignificanceRecipe:
    """Read the recipe at `path`. Values in `changes` override those in the file."""
    tables = merge_tables(read_tables(path), changes or {})
    if isinstance(model := tables.get("model"), dict):
        if model.get("kind") == "radiomics":
            return validate_tables(RadiomicsRecipe, tables, path)
        if model.get("kind") == "significance":
            return validate_tables(SignificanceRecipe, tables, path)
        tables.setdefault("choose_threshold", "threshold" not in model)
        network = model.get("network")
        tables.setdefault(
            "adapt_modalities", isinstance(network, dict) and not {"modalities", "unets"} & set(network)
        )
        if model.get("kind") in MODEL_KINDS and isinstance(tables.get("start"), str):
            tables |= _inherit_card(tables["start"], model)
    return validate_tables(SegmentationRecipe, tables, path)


def read_tables(path: Path, depth: int = 0) -> Tables:
    """Read a TOML file, merged over the one that it `extends`. Paths are relative to the file naming them."""
    with add_error_context(path):
        try:
            tables: Tables = _resolve_paths(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
        except (ValueError, RecursionError) as error:
            raise RecipeError(f"the file is not valid UTF-8 TOML: {error}") from error
        if (base := tables.pop("extends", None)) is None:
            return tables
        if not isinstance(base, str) or depth == MAX_EXTENDS_DEPTH:
            raise RecipeError("extends must name one other recipe, without a cycle", keys=("extends",))
    return merge_tables(read_tables(Path(base), depth + 1), tables)


def parse_changes(assignments: Sequence[str]) -> Tables:
    """Parse lines of TOML, such as `schedule.steps=100`."""
    changes: Tables = {}
    for assignment in assignments:
        try:
            changes = merge_tables(changes, _resolve_paths(tomllib.loads(assignment), Path()))
        except ValueError as error:
            reason = f"{assignment} is not a TOML assignment; give KEY=VALUE, with text in quotes ({error})"
            raise RecipeError(reason, option="set") from error
    return changes


def merge_tables(base: Tables, changes: Tables) -> Tables:
    nested = [key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)]
    return base | changes | {key: merge_tables(base[key], changes[key]) for key in nested}


def validate_tables[T: Settings](schema: type[T], tables: Tables, path: Path) -> T:
    with add_error_context(path):
        try:
            return schema.model_validate(tables)
        except ValidationError as error:
            keys = tuple(".".join(map(str, problem["loc"])) for problem in error.errors())
            raise RecipeError(format_validation_error(error), keys=keys) from error


def _resolve_paths(item: Any, directory: Path, key: str = "") -> Any:
    if isinstance(item, dict):
        return {name: _resolve_paths(value, directory, name) for name, value in item.items()}
    if isinstance(item, list):
        return [_resolve_paths(value, directory, key) for value in item]
    is_path = key in ("extends", "folds", "teachers", "recipe") or (key == "start" and item != "bundled")
    return str(directory / item.replace("\\", "/")) if is_path and isinstance(item, str) else item


def _inherit_card(start: str, fields: Tables) -> Tables:
    """Return `start` as a file, and the `model` table completed from its card, licence and data included."""
    kind, path = fields["kind"], WEIGHTS_DIRECTORY if start == "bundled" else Path(start)
    path = path / f"{kind}.safetensors" if path.is_dir() else path
    card = load_model(path, torch.device("cpu")).card
    if card.kind != kind:
        raise InvalidValueError(f"{path} has the kind {card.kind}, but model.kind is {kind}", name="start")
    match fields:
        case {"network": {"modalities": list(modalities)}} if isinstance(card, LesionCard):
            if missing := [name for name in modalities if name not in card.network.modalities]:
                reason = f"{path} has no branch for {missing[0]}, and fine-tuning cannot add one"
                raise MissingInputError(reason, name=missing[0])
    inherited = card.model_dump(exclude=MEASURED_FIELDS | ACQUISITION_FIELDS)
    model = inherited | fields | card.model_dump(include=FIXED_FIELDS)
    if model["licence"] != card.licence:
        model["licence"] = f"{model['licence']}; the starting weights: {card.licence}"
    training_data = f"{fields.get('training_data', '')} Data of the starting model: {card.training_data}"
    return {"start": path, "model": model | {"training_data": training_data.strip()}}
