"""What every kind of model records about itself. This module imports no torch."""

import hashlib
from dataclasses import dataclass, field

from pydantic import Field

from hypercombiner.utils.settings import Millimetres, Settings

FORMAT_VERSION = 1


class BaseCard(Settings):
    """The fields that all model cards share. Each subclass adds a `kind`."""

    format_version: int = FORMAT_VERSION
    name: str
    licence: str
    training_data: str
    limits: str
    """How far the model has been validated, in a sentence or two. Every report shows it."""
    spacing: tuple[Millimetres, Millimetres, Millimetres]
    """The model's voxel spacing between slices, rows and columns."""
    training_patients: tuple[str, ...] = ()
    """Values of `hash_patient_id`, like `validation_patients`, because model files are shared."""
    validation_patients: tuple[str, ...] = ()
    figures: dict[str, float] = Field(default_factory=dict)
    """The metrics measured on the validation patients."""


@dataclass(frozen=True, eq=False)
class ModelMetadata[CardT: BaseCard]:
    """The base class of all models: a card, and the SHA-256 of the model file if there is one."""

    card: CardT
    sha256: str = field(default="", kw_only=True)

    @property
    def summary(self) -> dict[str, str]:
        """The fields that every report shows."""
        fields = self.card.model_dump(include={"name", "licence", "training_data", "limits"})
        return {"sha256": self.sha256, **fields}


def hash_patient_id(patient_id: str) -> str:
    """Return a hash that shows whether a known patient was in the training data, without showing the ID."""
    return hashlib.sha256(patient_id.encode()).hexdigest()[:16]
