"""One patient's imaging study."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from hypercombiner.data.modalities import MODALITIES, get_display_name
from hypercombiner.data.volume import Grid, Volume


class Acquisition(TypedDict):
    """The acquisition parameters of a DICOM image. A value that its files lack is empty or None."""

    manufacturer: str
    field_strength: float | None
    """In tesla."""
    b_value: float | None
    frame_of_reference: str
    computed: bool
    """Whether HyperCombiner computed the image from diffusion images, instead of the scanner."""


@dataclass(frozen=True, eq=False)
class Case:
    """Images by modality, each on its own grid, and optionally zones (1 peripheral, 2 transition)."""

    images: Mapping[str, Volume]
    zones: Volume | None = None
    sources: Mapping[str, str] = field(default_factory=dict)
    """The origin of each image and of `zones`. Like `notes`, it never holds a name or birth date."""
    notes: tuple[str, ...] = ()
    """Remarks on the inputs, for the report."""
    locations: Mapping[str, str] = field(default_factory=dict)
    """The path of each input. Only errors show it, because directories are often named after the patient."""
    values: Mapping[str, float] = field(default_factory=dict)
    """Clinical values, by their key in `CLINICAL_VALUES`."""
    evidence: Mapping[str, Volume] = field(default_factory=dict)
    """The user's own probability maps, which a rule can use directly."""
    undefined: Mapping[str, Volume] = field(default_factory=dict)
    """Masks of the voxels that were not finite in their file. `images` and `evidence` hold 0 there."""
    ct: Volume | None = None
    """The CT of a PET/CT, which is used to align the PET."""
    acquisitions: Mapping[str, Acquisition] = field(default_factory=dict)
    """An entry for each image that came from DICOM, including `ct`."""
    patient: str = field(default="", repr=False)
    """The hash of the DICOM patient ID, to detect a model's training patients. No output contains it."""
    headers: tuple[Any, ...] = field(default=(), repr=False)
    """The `io.dicom` header of each slice of `grid`, in order, if that image came from DICOM."""
    trust_kinds: bool = False
    """Whether the user confirms each MR image's sequence type, which turns a failed check into a note."""

    @property
    def modalities(self) -> tuple[str, ...]:
        return tuple(name for name in MODALITIES if name in self.images)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The rule inputs that the case itself provides."""
        return (*self.modalities, *self.evidence)

    @property
    def grid(self) -> Grid:
        """The grid of the results: the T2W's, or else the first image's. With only PET, it is the zones'."""
        if self.modalities == ("pet",) and self.zones:
            return self.zones.grid
        return self.images[self.modalities[0]].grid

    def get_masked_image(self, name: str) -> Volume:
        """Return an image or evidence map with NaN where it is undefined, since 0 would resemble tissue."""
        image = self.images.get(name) or self.evidence[name]
        if name not in self.undefined:
            return image
        undefined = self.undefined[name].resample_labels(image.grid).array
        return Volume(np.where(undefined, np.float32(np.nan), image.array), image.grid)

    def describe_input(self, name: str) -> str:
        """Return an input's display name and path, for error messages."""
        return f"{get_display_name(name)} {self.locations.get(name, '')}".rstrip()
