"""Scoring of positions in one case."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.region import Region
from hypercombiner.errors import InputError
from hypercombiner.significance.model import SignificanceModel
from hypercombiner.significance.patches import PatchExtractor
from hypercombiner.significance.scores import Point, Score

BATCH_SIZE = 32
OUTSIDE_GLAND_NOTE = "This point is outside the gland, where the classifier was not trained."
OVERFLOW_NOTE = "The classifier's output is not a number. Its model file may be damaged."


class SignificanceScorer:
    """Scores points on demand. No point is scored if an image of the classifier is in `image_errors`."""

    def __init__(
        self, model: SignificanceModel, case: Case, region: Region, image_errors: Mapping[str, InputError]
    ) -> None:
        self.model, self.region = model, region
        self._extractor = PatchExtractor(case, region.zones, model.card.patches)
        names = [name for name in model.card.patches.pixel_mm if name in image_errors]
        self._error_note = " ".join(f"{get_display_name(name)}: {image_errors[name]}." for name in names)

    @torch.inference_mode()
    def score_points(self, points: Sequence[Point]) -> list[Score]:
        """Return one score per point. If a point cannot be scored, its note gives the reason."""
        if self._error_note:
            return [Score(point, None, self._error_note) for point in points]
        scores, patches = {}, {}
        for index, point in enumerate(points):
            try:
                patches[index] = self._extractor(np.array(point))
            except InputError as error:
                scores[index] = Score(point, None, f"{error}.")
        if patches:
            batches = torch.from_numpy(np.stack(list(patches.values()))).split(BATCH_SIZE)
            values = torch.cat([self.model.network(batch) for batch in batches]).sigmoid().tolist()
            for index, value in zip(patches, values, strict=True):
                scores[index] = self._create_score(points[index], value)
        return [scores[index] for index in range(len(points))]

    def _create_score(self, point: Point, value: float) -> Score:
        if math.isnan(value):
            return Score(point, None, OVERFLOW_NOTE)
        return Score(point, value, None if self.region.find_voxel(point) else OUTSIDE_GLAND_NOTE)
