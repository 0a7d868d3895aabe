"""The model card of a significance classifier, including the geometry of its patches."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from hypercombiner.models.metadata import BaseCard
from hypercombiner.networks.classifiers import SIZE_STEP, ClassifierConfig
from hypercombiner.significance.contrast import CHANNELS, ContrastConfig
from hypercombiner.utils.settings import Millimetres, Settings

MemberConfig = Annotated[ContrastConfig | ClassifierConfig, Field(discriminator="architecture")]
MAX_MEMBERS = 8


class PatchConfig(Settings):
    """The geometry of a patch: one square slice of each image, centred on a point."""

    pixel_mm: dict[Literal["t2w", "dwi", "adc", "pd"], Millimetres] = Field(min_length=1)
    """The pixel spacing of each image, in channel order."""
    size: int = Field(ge=SIZE_STEP, le=128, multiple_of=SIZE_STEP)
    registered: bool = False
    """Whether the images are registered to the T2W and resampled along its axes, instead of their own."""
    ranks: bool = True
    """Whether a network's input is the ranks of a patch's values, instead of their z-scores."""

    @model_validator(mode="after")
    def _validate_channels(self) -> Self:
        if self.registered and "t2w" not in self.pixel_mm:
            raise ValueError("pixel_mm must include t2w when registered is true")
        return self

    def require_compatible(self, member: MemberConfig) -> None:
        if isinstance(member, ContrastConfig) and tuple(self.pixel_mm) != CHANNELS:
            raise ValueError(f"a contrast classifier needs pixel_mm to list {', '.join(CHANNELS)}, in order")


class SignificanceCard(BaseCard):
    kind: Literal["significance"] = "significance"
    patches: PatchConfig
    members: tuple[MemberConfig, ...] = Field(default=(), max_length=MAX_MEMBERS)
    """The networks whose logits are averaged. Training chooses them."""
    calibration: tuple[float, float] = (1, 0)
    """The slope and intercept that calibrate the mean logit."""

    @model_validator(mode="after")
    def _validate_channels(self) -> Self:
        for member in self.members:
            self.patches.require_compatible(member)
        return self
