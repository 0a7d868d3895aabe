"""A case's alignment as report.json and scenes store it, and its application to the case."""

from dataclasses import fields, replace
from typing import Any, TypedDict

import numpy as np

from hypercombiner.alignment.transform import Transform
from hypercombiner.data.case import Case
from hypercombiner.data.volume import Volume
from hypercombiner.quantitative.pet import get_pet_crop_box


class ImageTransformRecord(TypedDict):
    method: str
    by: list[str]
    """The fixed and moving images of the registration."""
    transform: dict[str, Any]


class AlignmentRecord(TypedDict):
    offset_mm: float | None
    """The mean distance over the gland from the T2W to diffusion, before any registration."""
    offset_lps_mm: list[float] | None
    matters: bool
    """Whether the offset is large and was not corrected."""
    moved: dict[str, ImageTransformRecord]
    lost: dict[str, str]
    """For each image whose position is unusable, the reason, worded to follow the image's name."""
    words: list[str]
    """A description of each measurement and registration."""


class AlignedCase(Case):
    """A case whose images have been moved, and so must not be moved again."""


def apply_alignment(case: Case, alignment: AlignmentRecord | None) -> Case:
    """Return `case` with the recorded transforms applied. A lost image becomes undefined throughout."""
    if not alignment or isinstance(case, AlignedCase) or not (alignment["moved"] or case.ct):
        return case
    images, undefined = dict(case.images), dict(case.undefined)
    for name in case.images.keys() & {*alignment["moved"], *alignment["lost"], "pet"}:
        image = case.get_masked_image(name)
        if name in alignment["moved"]:
            image = Transform.from_json(alignment["moved"][name]["transform"]).move(image, case.grid)
        if name in alignment["lost"]:
            coarse_grid = case.grid.with_spacing(case.grid.spacing.max())
            image = Volume(np.full(coarse_grid.shape, np.nan, np.float32), coarse_grid)
        elif name == "pet":
            image = image.crop(get_pet_crop_box(image.grid, case.grid))
        images[name] = Volume(np.nan_to_num(image.array), image.grid)
        undefined.pop(name, None)
        if (is_missing := np.isnan(image.array)).any():
            undefined[name] = Volume(is_missing, image.grid)
    aligned = AlignedCase(**{field.name: getattr(case, field.name) for field in fields(case)})
    return replace(aligned, images=images, undefined=undefined, ct=None)
