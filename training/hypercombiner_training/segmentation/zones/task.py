"""The loss of the gland and zone network."""

from typing import override

import torch
from torch import Tensor, nn

from hypercombiner.data.modalities import PERIPHERAL
from hypercombiner.data.volume import Array
from hypercombiner_training.reporting.overlays import render_overlays
from hypercombiner_training.segmentation.zones.sampler import IGNORE_LABEL
from hypercombiner_training.trainer.loop import Task
from hypercombiner_training.trainer.losses import Teachers, compute_soft_dice


class ZoneTask(Task[list[Array]]):
    """A batch holds the images and their labels, each (sample, slice, row, column)."""

    def __init__(self, network: nn.Module, teachers: Teachers) -> None:
        super().__init__(network)
        self.teachers = teachers

    @override
    def forward(self, batch: list[Array]) -> Tensor:
        """Return cross-entropy plus the soft Dice loss of the gland and each zone, over labelled voxels."""
        images, labels = map(self.to_tensor, batch)
        labelled = (labels != IGNORE_LABEL).flatten()

        def predict_log_softmax(network: nn.Module) -> Tensor:
            """Return (class, voxel). A softmax over three adjacent values would not be vectorised."""
            logits: Tensor = network(images[:, None])
            return logits.float().movedim(1, 0).reshape(3, -1).log_softmax(0)

        log_softmax = predict_log_softmax(self.network)
        one_hot = torch.stack([labels.flatten() == label for label in range(3)]).float()
        target = self.teachers.soften_target(one_hot, lambda net: predict_log_softmax(net).exp()) * labelled
        entropy = -(log_softmax * target).sum() / labelled.sum().clamp(min=1)
        dice = compute_soft_dice(_to_regions(log_softmax.exp() * labelled), _to_regions(target), smoothing=1)
        return entropy + 1 - dice.mean()

    @override
    def render_preview(self, batch: list[Array]) -> Array:
        """Render the peripheral zone of the sample that contains most of it."""
        images, labels = batch
        index = (labels == PERIPHERAL).sum(axis=(1, 2, 3)).argmax()
        zones = self.network(self.to_tensor(images[index])[None, None])[0].softmax(0).cpu().numpy()
        return render_overlays([(images[index], zones[PERIPHERAL])], labels[index] == PERIPHERAL)


def _to_regions(classes: Tensor) -> Tensor:
    """Replace the background class with the whole gland, which is the sum of both zones."""
    return torch.stack([classes[1] + classes[2], classes[1], classes[2]])
