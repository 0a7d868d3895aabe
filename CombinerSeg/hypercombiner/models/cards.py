"""The cards of the anatomy and lesion models. Training and inference both take their settings from them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from hypercombiner.data.volume import Array
from hypercombiner.models.defaults import InputDefaults
from hypercombiner.models.metadata import BaseCard
from hypercombiner.networks.combiner import CombinerConfig
from hypercombiner.networks.unet import UNetConfig
from hypercombiner.utils.settings import Settings

MAX_MEMBER_COUNT = 20


class NetworkCard(BaseCard):
    method: str = ""
    """How the validation metrics were measured."""


class AnatomyCard(NetworkCard):
    kind: Literal["anatomy"] = "anatomy"
    modalities: tuple[Literal["t2w"]] = ("t2w",)
    window_mm: float = Field(64, ge=16, le=256)
    """The side of the square window whose mean and standard deviation normalise the image."""
    least_confidence: float = Field(0.94, ge=0, lt=1)
    """The minimum mean probability within a segmented gland."""
    network: UNetConfig


class MemberCard(Settings):
    """One network of an ensemble, with the values that were selected without its held-out patients."""

    held_out_patients: tuple[str, ...]
    threshold: float = Field(gt=0, lt=1)
    defaults: tuple[InputDefaults, ...]


class LesionCard(NetworkCard):
    kind: Literal["lesions"] = "lesions"
    margin_mm: float = Field(4, ge=0, le=20)
    """The margin around the gland that is searched for lesions."""
    context_mm: float = Field(12, ge=0, le=50)
    """The further margin that the network's input covers."""
    adc_reference: float = Field(1250, gt=0)
    """The constant, in 10^-6 mm^2/s, that normalises ADC, which therefore stays quantitative."""
    threshold: float = Field(0.5, gt=0, lt=1)
    smallest_lesion_ml: float = Field(0.027, ge=0)
    cautions: dict[str, Annotated[float, Field(ge=0, le=10)]] = Field(default_factory=dict)
    """The logit penalty of each modality under a rule where it suffices alone, as do the others together.
    Such a rule keeps all of the modality's false positives, but needs few of its true positives."""
    vendors: tuple[str, ...] = ()
    """The scanner manufacturers of the training data, if known."""
    b_values: tuple[float, float] | None = None
    """The range of the high b-value in the training data, if known."""
    gland_adc: tuple[float, float] | None = None
    """The range of the gland's median ADC in the training data, if known."""
    network: CombinerConfig
    registration: Literal["none", "rigid"] = "none"
    """How diffusion images are registered to the T2W, unless the user chooses a method."""
    defaults: tuple[InputDefaults, ...] = ()
    """A case whose images have no entry gets the default preset. If no subset of them has one either, a
    patch classifier gives its significance."""
    members: tuple[MemberCard, ...] = Field(default=(), max_length=MAX_MEMBER_COUNT)
    """If there are any, the model is their ensemble."""

    @model_validator(mode="after")
    def _validate_penalties(self) -> Self:
        if unknown := self.cautions.keys() - set(self.network.modalities):
            raise ValueError(f"cautions: {min(unknown)!r} is not one of the network's modalities")
        return self

    @model_validator(mode="after")
    def _validate_defaults(self) -> Self:
        for defaults in (self.defaults, *(member.defaults for member in self.members)):
            input_sets = {frozenset(entry.inputs) for entry in defaults}
            if len(input_sets) < len(defaults):
                raise ValueError("defaults: two entries have the same inputs")
            if unknown := {name for names in input_sets for name in names} - set(self.network.modalities):
                raise ValueError(f"defaults: {min(unknown)!r} is not one of the network's modalities")
        return self

    def compute_logit_penalty(self, modality: str, conditioning: Array) -> Array:
        """Return the penalty (...) for the rules with conditioning vectors (..., 2^N)."""
        names = self.network.modalities
        alone = 2 ** (len(names) - 1 - names.index(modality))  # The corner where only `modality` is positive.
        penalty: Array = self.cautions.get(modality, 0) * conditioning[..., alone] * conditioning[..., ~alone]
        for other in {2**bit for bit in range(len(names))} - {alone}:
            penalty *= 1 - conditioning[..., other]  # The "any" rule must miss no modality's lesion.
        return penalty
