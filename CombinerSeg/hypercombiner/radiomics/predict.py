"""Prediction of tumour and grade maps for a case, and maps of single features as a model computes them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import IMAGES
from hypercombiner.data.volume import Array, Volume
from hypercombiner.errors import InvalidValueError
from hypercombiner.radiomics.card import SCALAR_FEATURES, get_source_images
from hypercombiner.radiomics.classifiers import Classifier
from hypercombiner.radiomics.context import POSITION_FEATURES
from hypercombiner.radiomics.model import RadiomicsModel
from hypercombiner.radiomics.prepared_case import PreparedCase

SIMULATED_NOTE = "The radiomics model was trained on simulated data. It is not fit for use on patients."
_UNIT_STRIDE = (1, 1, 1)


@dataclass(frozen=True, eq=False)
class RadiomicsPrediction:
    """Maps on the grid of the zones. They are 0 outside the gland."""

    tumour: Volume
    """0.5 is the model's operating point. NaN means that an image has no data there, not "no tumour"."""
    grade: Volume | None
    """The score for grade group 3 or higher, given that the voxel is tumour."""
    notes: tuple[str, ...]


def predict_radiomics(
    model: RadiomicsModel, case: Case, zones: Volume, progress: Callable[[str, float], None] = lambda *_: None
) -> RadiomicsPrediction:
    """Apply `model` to `case`. `progress` receives each step's name and the completed fraction."""
    card, grade = model.card, None
    progress("Preparing the images for radiomics", 0)
    prepared = PreparedCase.from_case(card, case, zones, card.features)
    table = prepared.compute_table(
        card.features,
        prepared.gland.get_lattice(card.stride),
        progress=lambda fraction: progress("Computing radiomic features", 0.1 + 0.8 * fraction),
    )
    progress("Classifying voxels", 0.9)
    scores = compute_score_map(model.tumour_classifier, table, prepared, fill=np.nan)
    tumour = Volume(_rescale_odds(scores.array, card.operating_point), scores.grid).embed(zones.grid)
    if model.grade_classifier:
        grade = compute_score_map(model.grade_classifier, table, prepared).embed(zones.grid)
    return RadiomicsPrediction(tumour, grade, (SIMULATED_NOTE,) * card.simulated + prepared.notes)


def compute_feature_map(model: RadiomicsModel, case: Case, zones: Volume, name: str) -> Volume:
    """Map any feature with the settings of `model`, but at every voxel. The map is NaN outside the gland."""
    if not (get_source_images([name]) or name in (*POSITION_FEATURES, *SCALAR_FEATURES)):
        reason = f"{name} is not a feature name, such as t2w_original_glcm_Contrast"
        raise InvalidValueError(f"{reason}; it must start with one of {', '.join(IMAGES)}", name=name)
    card = model.card.model_copy(update={"extraction": model.card.extraction.with_all_filters()})
    prepared = PreparedCase.from_case(card, case, zones, [name])
    values = prepared.compute_table([name], prepared.gland.get_lattice(_UNIT_STRIDE))[:, 0]
    cropped = _fill_missing(prepared.gland.interpolate_lattice(values, _UNIT_STRIDE), prepared, np.nan)
    return Volume(np.where(zones.array > 0, cropped.embed(zones.grid).array, np.float32(np.nan)), zones.grid)


def compute_score_map(classifier: Classifier, table: Array, case: PreparedCase, fill: float = 0) -> Volume:
    """Score the lattice features `table` and interpolate them to the grid of `case.gland.zones`."""
    return _fill_missing(case.gland.interpolate_lattice(classifier(table), case.card.stride), case, fill)


def _rescale_odds(scores: Array, operating_point: float) -> Array:
    """Scale the odds of `scores` so that `operating_point` maps to 0.5."""
    positive = scores.clip(0, 1) * (1 - operating_point)
    return np.asarray(positive / (positive + (1 - scores.clip(0, 1)) * operating_point))


def _fill_missing(image: Volume, case: PreparedCase, fill: float) -> Volume:
    """Set `image` to `fill` wherever one of the input images has no data."""
    if not case.missing_mask.any():
        return image
    is_missing = case.gland.interpolate_lattice(case.missing_mask[case.gland.mask], _UNIT_STRIDE).array > 0.5
    return Volume(np.where(is_missing, np.float32(fill), image.array), image.grid)
