"""The prostate zones of a case: the user's, or segmented from a T2W image of any field of view."""

import numpy as np
import torch
from scipy import ndimage

from hypercombiner.data import checks
from hypercombiner.data.case import Case
from hypercombiner.data.modalities import MODALITIES, PERIPHERAL, TRANSITION
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import MissingInputError, add_error_context
from hypercombiner.models.network_models import AnatomyModel
from hypercombiner.preprocessing.network_input import compute_window_statistics, standardise_values

MAX_SEARCH_SIZE_MM = np.array([160, 260, 260])  # Around the centre of the image.
CONTEXT_MM = 18


def get_case_zones(case: Case, model: AnatomyModel) -> tuple[Volume, str | None]:
    """Return the zones on the case's canonical grid, and a note if that grid truncates the gland."""
    if not case.modalities:
        raise MissingInputError(f"a case needs an image named one of {', '.join(MODALITIES)}", name="images")
    reference = case.modalities[0]
    if case.zones is not None:
        given = case.zones.to_canonical()
        with add_error_context(case.describe_input("zones")):
            checks.require_valid_zones(given)
        # Results are on the first image's grid, so it must cover the gland even if the rule ignores it.
        with add_error_context(case.describe_input(reference)):
            coverage = case.grid.contains(given.grid.to_positions(np.argwhere(given.array))).mean()
            coverage_note = checks.check_coverage(reference, coverage)
        zones = given.resample_labels(case.grid.to_canonical())
        return zones, checks.check_gland_truncation(zones) or coverage_note
    if reference != "t2w":
        raise MissingInputError("a case without a T2W image needs a zone mask", name="zones", option="zones")
    t2w = case.images["t2w"].to_canonical()
    with add_error_context(case.describe_input("t2w")):
        checks.require_axial(t2w.grid)
        zones = segment_zones(t2w, model)
    return zones, checks.check_gland_truncation(zones)


def segment_zones(t2w: Volume, model: AnatomyModel) -> Volume:
    """Segment the zones on the grid of a canonical T2W.

    The first pass locates the gland. The second is normalised around the gland and averaged with its mirror
    image.
    """
    search_grid = t2w.grid.crop(t2w.grid.get_window(t2w.grid.centre, MAX_SEARCH_SIZE_MM))
    search_grid = search_grid.with_spacing(model.card.spacing)
    background = _predict_zones(t2w, search_grid, search_grid.centre, model, mirror=False)[0]
    located = _find_main_component(1 - background)
    if not located.any():
        raise checks.UnusableImageError("no prostate was detected", problem="no_gland")

    grid = search_grid.crop(Volume(located, search_grid).get_bounding_box(CONTEXT_MM))
    centre = search_grid.to_positions(np.argwhere(located).mean(axis=0))
    background, peripheral, transition = _predict_zones(t2w, grid, centre, model, mirror=True)
    coarse = _find_main_component(1 - background)
    (min_ml, max_ml), volume_ml = checks.GLAND_VOLUME_RANGE_ML, coarse.sum() * grid.voxel_ml
    confidence = 1 - background[coarse].mean() if volume_ml else 0
    if not min_ml < volume_ml < max_ml or confidence < model.card.least_confidence:
        raise checks.UnusableImageError(
            f"no prostate was detected: the best candidate measures {volume_ml:.1f} mL (expected {min_ml} to "
            f"{max_ml}), with confidence {confidence:.2f} (minimum {model.card.least_confidence:g})",
            problem="no_gland",
        )

    corners = grid.crop(Volume(coarse, grid).get_bounding_box()).corners
    fine_grid = t2w.grid.crop(t2w.grid.get_box_around(corners, 2))
    gland = _find_main_component(Volume(1 - background, grid).resample(fine_grid).array)
    # The transition zone is connected. An island of it is a dark peripheral-zone focus, often a tumour.
    transition = Volume(1 + transition - peripheral, grid).resample(fine_grid).array
    central = _find_main_component(gland * transition / 2)
    zones = np.where(central, np.uint8(TRANSITION), gland * np.uint8(PERIPHERAL))
    return Volume(zones, fine_grid).embed(t2w.grid)


@torch.inference_mode()
def _predict_zones(t2w: Volume, grid: Grid, centre: Array, model: AnatomyModel, mirror: bool) -> Array:
    """Return the background, peripheral and transition probabilities as (3, *grid.shape)."""
    statistics = compute_window_statistics(t2w, centre, model.card.window_mm)
    image = standardise_values(t2w.resample(grid, outside=np.nan).array, *statistics)
    batch = torch.from_numpy(image)[None, None].to(model.device)
    logits = model.network(batch)
    if mirror:
        logits = (logits + model.network(batch.flip(-1)).flip(-1)) / 2
    return np.asarray(logits[0].softmax(0).cpu().numpy())


def _find_main_component(probability: Array) -> Array:
    """Return the mask of the largest connected component above 0.5, weighting voxels by confidence."""
    labels, count = ndimage.label(probability > 0.5)
    mask = labels > 0
    if count > 1:
        mask = labels == np.bincount(labels[mask], (probability[mask] - 0.5) ** 2).argmax()
    return np.asarray(mask)
