"""Evidence from one branch of the lesion network."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import override

import numpy as np
import torch
from torch import Tensor

from hypercombiner.data.case import Case
from hypercombiner.data.checks import UnusableImageError, check_coverage
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Volume, compute_linear_weights
from hypercombiner.inference.sources.base import Encoding, EvidenceSource
from hypercombiner.inference.sources.suv_curve import encode_suv
from hypercombiner.models.network_models import LesionModel
from hypercombiner.networks.combiner import CombinerEnsemble
from hypercombiner.networks.device import autocast_if_supported
from hypercombiner.networks.ensemble_head import EnsembleHead
from hypercombiner.preprocessing import network_input
from hypercombiner.rules import Rule


class RegionSampler:
    """The lesion network's grid for one case, and linear interpolation from it to the region's voxels."""

    def __init__(self, model: LesionModel, zones: Volume, region: Region) -> None:
        self.grid = network_input.build_lesion_grid(zones, model.card)
        self.zone_masks = network_input.compute_zone_masks(zones, self.grid)
        self._voxels = torch.from_numpy(region.voxels).to(model.device)
        axis_indices = self.grid.get_axis_indices(region.zones.grid)
        weights = map(compute_linear_weights, axis_indices, self.grid.shape)
        self._weights = [torch.tensor(matrix, dtype=torch.float32, device=model.device) for matrix in weights]
        # The axis that grows least goes first, which keeps the intermediate tensors small.
        growth = (self.grid.spacing / region.zones.grid.spacing).round(3)
        self._axes = np.argsort(growth, kind="stable").tolist()

    def sample_maps(self, maps: Tensor, span: slice = slice(None)) -> Tensor:
        """Interpolate (channel, slice, row, column) maps to (channel, voxel) for `span` of the region."""
        for axis in self._axes:
            if axis == 2:
                maps = maps @ self._weights[2].T
            else:
                maps = (self._weights[axis] @ maps.flatten(axis + 2)).unflatten(-1, maps.shape[axis + 2 :])
        return maps.flatten(1).index_select(1, self._voxels[span])


class NetworkSource(EvidenceSource):
    """Provides one modality's lesion probability, conditioned on the rule.

    Under `full` conditioning the encoded features are the network's input. Otherwise they are the trunk's
    (channel, voxel) output, and a batch of rules costs one matrix product.
    """

    def __init__(self, name: str, model: LesionModel, sampler: RegionSampler) -> None:
        self.name, self.required_images, self.sampler = name, (name,), sampler
        self.metadata = self.model = model
        self.needs_forward_pass = model.card.network.conditioning == "full"

    @override
    @torch.inference_mode()
    def encode_case(self, case: Case, region: Region) -> Encoding:
        if self.name not in self.model.card.network.modalities:
            raise UnusableImageError("the model has no branch for this modality", problem="unsupported")
        if self.name == "pet":
            image, suv = encode_suv(case, region)
            return replace(suv, features=self._encode_image(image)[0])
        features, missing_mask = self._encode_image(case.get_masked_image(self.name))
        note = check_coverage(self.name, 1 - missing_mask[self.sampler.zone_masks.sum(axis=0) > 0.5].mean())
        missing_fraction = Volume(missing_mask, self.sampler.grid).resample(region.zones.grid)
        return Encoding(features, np.flatnonzero(region.extract_values(missing_fraction) > 0.6), (note,))

    @override
    @torch.inference_mode()
    def predict_evidence(self, encoding: Encoding, rules: Sequence[Rule], span: slice = slice(None)) -> Array:
        network, features = self.model.network, encoding.features
        vectors = np.array([_get_conditioning_vector(rule, network.config.modalities) for rule in rules])
        conditioning = torch.from_numpy(vectors).to(features.device)
        if self.needs_forward_pass:
            with autocast_if_supported(features.device):
                maps = [network.compute_logits(self.name, features, vector) for vector in conditioning]
            logits = self.sampler.sample_maps(torch.cat(maps), span)
        elif self._ensemble_head:
            logits = self._ensemble_head.compute_logits(features[:, span], conditioning)
        else:
            logits = network.compute_logits(self.name, features[:, span].T, conditioning.squeeze(0))
        logits = logits.expand(len(rules), -1).contiguous()  # An unconditioned head gives only one map.
        if (penalty := self.model.card.compute_logit_penalty(self.name, vectors)).any():
            logits -= torch.from_numpy(penalty[:, None]).to(logits)
        return logits.sigmoid_().cpu().numpy()

    @cached_property
    def _ensemble_head(self) -> EnsembleHead | None:
        network = self.model.network
        return EnsembleHead(network, self.name) if isinstance(network, CombinerEnsemble) else None

    def _encode_image(self, image: Volume) -> tuple[Tensor, Array]:
        """Return the features, and the missing-data mask on the network's grid."""
        card, grid, zone_masks = self.model.card, self.sampler.grid, self.sampler.zone_masks
        values, missing_mask = network_input.preprocess_image(self.name, image, grid, zone_masks, card)
        channels = torch.from_numpy(network_input.stack_input_channels(values, zone_masks, card))
        features = self.model.network.compute_features(self.name, channels[None].to(self.model.device))
        return features if self.needs_forward_pass else self.sampler.sample_maps(features[0]), missing_mask


@lru_cache(1024)
def _get_conditioning_vector(rule: Rule, modalities: tuple[str, ...]) -> Array:
    return rule.corners(modalities).astype(np.float32)
