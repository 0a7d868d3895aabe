"""The model card of a radiomics model, and the names of the features that such a model can use."""

from collections.abc import Collection, Iterable
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from hypercombiner.data.modalities import CLINICAL_VALUES, IMAGES
from hypercombiner.models.metadata import BaseCard
from hypercombiner.radiomics.context import CONTEXT_FEATURES, POSITION_FEATURES
from hypercombiner.radiomics.settings import Extraction
from hypercombiner.utils.settings import Millimetres

PET_FEATURES = ("pet_SUVmax", "pet_SUVmean")
SCALAR_FEATURES = (*CLINICAL_VALUES, *PET_FEATURES)
"""The features that have one value per case."""
MAX_FEATURES = 1000

type Step = Annotated[int, Field(ge=1, le=16)]


class RadiomicsCard(BaseCard):
    """The fields up to `simulated` come from the recipe. Training fills in the others."""

    kind: Literal["radiomics"] = "radiomics"
    spacing: tuple[Millimetres, Millimetres, Millimetres] = (0.8, 0.8, 0.8)
    stride: tuple[Step, Step, Step] = (4, 2, 2)
    """The slice, row and column step at which features are computed. Scores are interpolated in between."""
    extraction: Extraction
    simulated: bool = False
    """Whether any training data was simulated."""

    patients_with_tumour: int = 0
    classifier: Literal["forest", "svc"] = "forest"
    tuned: dict[str, float] = Field(default_factory=dict)
    """The hyperparameters that the search selected for the tumour classifier."""
    features: tuple[str, ...] = Field((), max_length=MAX_FEATURES)
    """The input columns of both classifiers."""
    importance: tuple[Annotated[float, Field(ge=0, le=1)], ...] = ()
    operating_point: float = Field(0.5, ge=0.001, le=0.999)
    """The tumour classifier's score that is reported as 0.5."""

    @model_validator(mode="after")
    def _validate_features(self) -> Self:
        known = {*POSITION_FEATURES, *SCALAR_FEATURES}
        known.update(prefix_features(IMAGES, [*self.extraction.list_features(), *CONTEXT_FEATURES]))
        if unknown := [name for name in self.features if name not in known]:
            raise ValueError(f"{unknown[0]} is not a feature that the card's extraction settings produce")
        if not len(self.features) == len(set(self.features)) == len(self.importance):
            raise ValueError("each feature must be listed once, with its importance")
        return self


def prefix_features(images: Iterable[str], names: Collection[str]) -> list[str]:
    """Return `<image>_<name>` for each image and each texture or context feature name."""
    return [f"{image}_{name}" for image in images for name in names]


def get_source_images(features: Iterable[str]) -> tuple[str, ...]:
    """Return the images from which `features` are computed."""
    prefixes = {name.partition("_")[0] for name in features}
    return tuple(image for image in IMAGES if image in prefixes)
