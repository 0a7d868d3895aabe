"""Voxel-wise radiomics: image filters, feature maps, and the classifiers that use them."""

from pathlib import Path

BUNDLED_RADIOMICS_MODELS: tuple[str, ...] = ("t2w",)
"""The names of the bundled models. The first is the default."""


def get_required_images(model: str | Path | None) -> tuple[str, ...]:
    """Return the images that `model` reads, so that DCE maps are computed only when it needs them."""
    if not model:
        return ()
    from hypercombiner.radiomics.model import load_radiomics_model

    return load_radiomics_model(model).required_images
