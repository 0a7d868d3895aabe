"""Edge-aware smoothing of a probability map with a conditional random field."""

import numpy as np
import torch
from scipy.special import expit, logit

from hypercombiner.data.case import Case
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Volume
from hypercombiner.networks.crf import CRFConfig, CRFKernels
from hypercombiner.preprocessing.network_input import standardise_values
from hypercombiner.rules import ZonalRule

PIXEL_MM = 1.0
CRF_CONFIG = CRFConfig(alpha=2, beta=0.5)
KERNEL_WEIGHTS = (4.0, 0.0)  # Appearance and smoothness: the best of four settings on training patients.
PROBABILITY_RANGE = (1e-4, 1 - 1e-4)
SMOOTHING_NOTE = "The probability map was smoothed along the edges of the images that the rule uses."


class Smoother:
    """Smooths within slices, on 1 mm pixels. It caches the kernels for the most recent rule's images."""

    def __init__(self, case: Case, region: Region) -> None:
        self.case, self.region, zones = case, region, region.zones
        self.grid = zones.grid.with_spacing((zones.grid.spacing[0], PIXEL_MM, PIXEL_MM))
        self.gland = Volume(zones.array > 0, zones.grid).resample(self.grid).array > 0.5
        self._kernels: dict[tuple[str, ...], CRFKernels] = {}

    @torch.inference_mode()
    def __call__(self, probability: Array, rule: ZonalRule) -> Array:
        """Move each region voxel towards its similar neighbours' side of the threshold. 0 stays 0."""
        names = tuple(name for name in rule.used_inputs if name in self.case.images)
        if names not in self._kernels:
            guides = [self._build_guide(name) for name in names] or [np.zeros(self.grid.shape, np.float32)]
            self._kernels = {names: CRFKernels(torch.from_numpy(np.stack(guides, 1)), CRF_CONFIG)}
        coarse = self.region.paint(probability).resample(self.grid).array
        threshold_logit = np.float32(logit(np.clip(rule.threshold, *PROBABILITY_RANGE)))
        unary = torch.from_numpy(logit(coarse.clip(*PROBABILITY_RANGE)) - threshold_logit)
        change = self._kernels[names].run_mean_field(unary, *KERNEL_WEIGHTS) - unary
        fine = self.region.extract_values(Volume(change.numpy(), self.grid).resample(self.region.zones.grid))
        return np.asarray(expit(logit(probability) + fine))

    def _build_guide(self, name: str) -> Array:
        image = self.case.get_masked_image(name).to_canonical().resample(self.grid, outside=np.nan).array
        values = image[self.gland]
        return standardise_values(image, float(np.nanmedian(values)), float(np.nanstd(values)) or 1)
