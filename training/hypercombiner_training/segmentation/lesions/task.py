"""The losses of the Combiner, the HyperCombiner and the early-fusion baseline."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from hypercombiner.data.volume import Array
from hypercombiner.networks.combiner import Combiner
from hypercombiner.rules import Rule, Stacking
from hypercombiner_training.reporting.overlays import render_overlays
from hypercombiner_training.segmentation.early_fusion import FusionNet
from hypercombiner_training.segmentation.recipe import LossConfig
from hypercombiner_training.segmentation.rule_sampling import RuleSampler
from hypercombiner_training.trainer.loop import Sampler, Task
from hypercombiner_training.trainer.losses import Teachers, compute_lesion_loss

# At the full learning rate the hypernetwork's tanh saturates, and all rules get the same weights.
HYPERNETWORK_LR_MULTIPLIER = 0.02


@dataclass(frozen=True, eq=False)
class LesionSample:
    inputs: dict[str, Array]
    """The network input of each available modality, (channel, slice, row, column)."""
    lesions: Array
    valid: dict[str, Array]
    """The mask of the voxels that contribute to the loss, by modality."""
    targets: dict[str, Array] = field(default_factory=dict)
    """The target of each modality that has outlines of its own. That of any other is `lesions`."""


type Batch = tuple[list[LesionSample], Rule]
type Maps = dict[LesionSample, Tensor]
"""Each sample's values, (level, voxel), with the finest level first."""


@dataclass(frozen=True)
class LesionBatchSampler:
    sample_patches: Sampler[list[LesionSample]]
    sample_rule: RuleSampler

    def __call__(self, size: int, rng: np.random.Generator) -> Batch:
        return self.sample_patches(size, rng), self.sample_rule(rng)


class LesionTask(Task[Batch]):
    def __init__(self, network: Combiner | FusionNet, loss: LossConfig, teachers: Teachers) -> None:
        super().__init__(network)
        self.loss, self.teachers, self.modalities = loss, teachers, network.config.modalities

    @override
    def forward(self, batch: Batch) -> Tensor:
        """Return the weighted sum of the losses of each modality's own map and of the combined map.

        Own maps are supervised under every rule, so that each remains valid evidence by itself. The combined
        map is then supervised only under monotone rules. If `loss.own` is 0, as in the paper, it is
        supervised under all rules, and own maps only for samples that lack one of the rule's inputs.
        """
        samples, rule = batch
        if isinstance(self.network, FusionNet):
            predict = partial(self._predict_logits, "", rule, samples)
            fused_targets = self._get_targets("", samples, predict)
            return self._compute_loss(predict(self.network), fused_targets, self.modalities)
        is_combined = self.loss.combined and not rule.is_constant and (rule.is_monotone or not self.loss.own)
        names = rule.used_inputs
        complete = [sample for sample in samples if is_combined and set(names) <= set(sample.inputs)]
        logits, targets, terms = {}, {}, []
        for name in self.modalities:
            present = [sample for sample in samples if name in sample.inputs]
            supervised = [sample for sample in present if self.loss.own or sample not in complete]
            predicted = present if name in names else supervised
            predict = partial(self._predict_logits, name, rule, predicted)
            logits[name], targets[name] = predict(self.network), self._get_targets(name, predicted, predict)
            if own := {sample: logits[name][sample] for sample in supervised}:
                terms.append((self.loss.own or 1) * self._compute_loss(own, targets[name], [name]))
        if complete:
            combined = {s: combine_logits(rule, {name: logits[name][s] for name in names}) for s in complete}
            target = {s: torch.stack([targets[name][s] for name in names]).mean(0) for s in complete}
            terms.append(self.loss.combined * self._compute_loss(combined, target, names))
        return torch.stack(terms).sum()

    @override
    def render_preview(self, batch: Batch) -> Array:
        """Render each modality's map for the sample with the most lesion voxels."""
        samples, rule = batch
        sample, panels = max(samples, key=lambda sample: sample.lesions.sum()), []
        for name, channels in sample.inputs.items():
            logits = self._predict_logits(name, rule, [sample], self.network)[sample]
            panels.append((channels[0], logits.sigmoid().cpu().numpy().reshape(sample.lesions.shape)))
        return render_overlays(panels, sample.lesions)

    @override
    def get_lr_multiplier(self, parameter_name: str) -> float:
        return HYPERNETWORK_LR_MULTIPLIER if ".coefficients." in parameter_name else 1

    def _predict_logits(self, name: str, rule: Rule, samples: list[LesionSample], network: nn.Module) -> Maps:
        """Run the branch of modality `name`, or a whole FusionNet, on one batch for each patch shape."""
        maps: Maps = {}
        for shape in dict.fromkeys(sample.lesions.shape for sample in samples):
            group = [sample for sample in samples if sample.lesions.shape == shape]
            if isinstance(network, FusionNet):
                logits = network(self.to_tensor(np.stack([network.stack_inputs(s.inputs) for s in group])))
            else:
                assert isinstance(network, Combiner)
                images = self.to_tensor(np.stack([sample.inputs[name] for sample in group]))
                corners = self.to_tensor(rule.corners(network.config.modalities)).float()
                logits = network.compute_logits(name, network.compute_features(name, images), corners)
            maps |= zip(group, logits.reshape(len(group), -1, math.prod(shape)), strict=True)
        return maps

    def _get_targets(
        self, name: str, samples: list[LesionSample], predict: Callable[[nn.Module], Maps]
    ) -> Maps:
        targets = {s: self.to_tensor(s.targets.get(name, s.lesions)).reshape(1, -1).float() for s in samples}
        if not (samples and self.teachers.networks):
            return targets
        softened = self.teachers.soften_target(
            torch.cat(list(targets.values()), 1),
            lambda teacher: torch.cat(list(map(predict(teacher).__getitem__, samples)), 1).sigmoid(),
        )
        return dict(zip(samples, softened.split([sample.lesions.size for sample in samples], 1), strict=True))

    def _compute_loss(self, logits: Maps, targets: Maps, modalities: Sequence[str]) -> Tensor:
        """Return the loss over the voxels that are valid in all of a sample's images among `modalities`."""
        masks = [np.all([s.valid[name] for name in modalities if name in s.valid], 0).ravel() for s in logits]
        indices = self.to_tensor(np.flatnonzero(np.concatenate(masks)))
        predicted = torch.cat(list(logits.values()), 1).index_select(1, indices)
        target = torch.cat([targets[sample] for sample in logits], 1).index_select(1, indices)
        return compute_lesion_loss(predicted, target, self.loss.entropy)


def combine_logits(rule: Rule, logits: dict[str, Tensor]) -> Tensor:
    """Return the logits of the combined map.

    A stacking rule's sigmoid is skipped, because a steep one would round to 0 and have no gradient.
    """
    evidence = {name: values.sigmoid() for name, values in logits.items()}
    if isinstance(rule, Stacking):
        weights = dict(zip(rule.modalities, rule.beta, strict=False))
        return torch.stack([weights[name] * evidence[name] for name in evidence]).sum(0) + rule.beta[-1]
    return (rule(evidence) * (1 - 2e-5) + 1e-5).logit()
