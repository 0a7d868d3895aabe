"""A series of DICOM images, its geometry, and the classification of its MR sequence."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import override

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.io.dicom.files import SourceFile
from hypercombiner.io.dicom.header import SliceHeader
from hypercombiner.io.dicom.vendors import omits_zero_b

# Image Type values of images that are neither anatomical, diffusion-weighted nor ADC.
_OTHER_TYPES = {"EADC", "EXP", "FA", "COLFA", "TENSOR", "DIFFUSION_ANISO", "P", "PHASE", "T2 MAP", "T2_MAP"}
_OTHER_TYPES |= {"MIP", "PROJECTION IMAGE", "SCREEN SAVE", "LOCALIZER"}
_CALCULATED_TYPES = frozenset({"CALC_BVALUE", "CALC_BVAL", "SYNTHETIC"})
_MAX_SLICE_SPACING_MM = 6.5  # Wider spacing indicates a localiser or a pelvic overview.
_PLANES = ("sagittal", "coronal", "axial")


def classify_content(header: SliceHeader) -> str:
    """Return `image`, `adc` or `other`, to separate maps that a scanner stored inside their source series."""
    return "other" if header.image_type & _OTHER_TYPES else "adc" if "ADC" in header.image_type else "image"


def is_calculated(header: SliceHeader) -> bool:
    """Return whether the scanner extrapolated a diffusion image to its b-value."""
    return bool(
        header.image_type & _CALCULATED_TYPES
        or re.search(r"_b\d+_\d", header.sequence_name)
        # Siemens also names the acquired images after their protocol, as in `diff_calc1400_TRACEW`.
        or re.search(r"(calc|synth|computed|(?<![a-z])cdwi)(?!.*tracew)", header.description, re.IGNORECASE)
    )


@dataclass(frozen=True, eq=False)
class Series:
    """Images with the same series UID and the same result of `classify_content`."""

    headers: tuple[SliceHeader, ...]
    damaged_files: tuple[SourceFile, ...] = ()
    """Unreadable files that may belong to the series."""
    missing_instance_numbers: tuple[int, ...] = ()
    """Images that a DICOMDIR lists, but that have no file."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "headers", _normalise_b_values(self.headers))

    @override
    def __str__(self) -> str:
        """Omit the series description, which is free text and may name the patient."""
        return f"series {self.first_header.series_number}"

    @property
    def first_header(self) -> SliceHeader:
        return self.headers[0]

    @property
    def modality(self) -> str:
        return self.first_header.modality

    @property
    def content(self) -> str:
        return classify_content(self.first_header)

    @cached_property
    def normal(self) -> Array | None:
        """The slice normal, or None unless all images have geometry and are parallel."""
        if not all(header.has_geometry for header in self.headers):
            return None
        cosines = np.array([header.orientation for header in self.headers])
        return np.cross(cosines[0, :3], cosines[0, 3:]) if np.ptp(cosines, axis=0).max() < 1e-3 else None

    @cached_property
    def slice_positions(self) -> Array:
        """The distinct slice positions along the normal in mm, sorted."""
        if self.normal is None:
            return np.empty(0)
        positions = np.sort(np.array([header.position for header in self.headers]) @ self.normal)
        return np.asarray(positions[np.diff(positions, prepend=-np.inf) > 0.05])

    @property
    def slice_count(self) -> int:
        return len(self.slice_positions)

    @cached_property
    def slice_spacing(self) -> float:
        """The smallest distance between slices in mm, or 0 for a single slice."""
        return float(np.diff(self.slice_positions).min()) if self.slice_count > 1 else 0

    @cached_property
    def plane(self) -> str | None:
        """The plane of most images, so that one invalid image is reported and cannot hide its series."""
        cosines = np.reshape([h.orientation for h in self.headers if len(h.orientation) == 6], (-1, 6))
        counts = np.bincount(np.abs(np.cross(cosines[:, :3], cosines[:, 3:])).argmax(axis=1), minlength=3)
        return _PLANES[counts.argmax()] if counts.max() > 0.75 * len(cosines) else None

    @cached_property
    def b_values(self) -> list[float]:
        return sorted({header.b_value for header in self.headers if header.b_value is not None})

    @cached_property
    def acquisition_period(self) -> tuple[datetime, datetime] | None:
        """The acquisition times of the first and the last image."""
        times = [header.acquisition_time for header in self.headers if header.acquisition_time]
        return (min(times), max(times)) if times else None

    @property
    def order(self) -> tuple[datetime, int]:
        """A key that sorts series in the order of their acquisition."""
        return (self.acquisition_period or [datetime.min])[0], self.first_header.series_number

    @property
    def is_calculated(self) -> bool:
        """Whether the scanner extrapolated the image with the highest b-value."""
        return is_calculated(max(self.headers, key=lambda header: header.b_value or 0))

    @cached_property
    def sequence_type(self) -> str | None:
        """`t2w`, `dwi`, `adc` or `pd` for an axial series. The description decides where the tags do not."""
        header, content = self.first_header, self.content
        if header.modality != "MR" or header.is_colour or content == "other" or self.plane != "axial":
            return None
        if self._is_named(r"exponential|(?<![a-z])d?e_?adc|_exp$|_fa$"):
            return None
        is_weighted = header.image_type & {"TRACEW", *_CALCULATED_TYPES} or len(self.b_values) > 1
        if content == "adc" or (not is_weighted and self._is_named(r"(?<![a-ce-z])adc|apparent.diff")):
            return "adc"
        is_diffusion = "DIFFUSION" in header.image_type or self._is_named("dwi|diff")
        if self.b_values and self.b_values[-1] > 0:
            # GE's maps keep the b-value of their source, and differ only in their descriptions.
            is_dwi = is_weighted or is_diffusion or self.is_calculated or "PROCESSED" not in header.image_type
            return "dwi" if is_dwi else None
        if is_diffusion:
            return None if self.b_values else "dwi"
        is_localiser = self._is_named(r"locali[sz]|scout|survey|(?<![a-z])loc(?![a-z])")
        if is_localiser or self.slice_spacing > _MAX_SLICE_SPACING_MM:
            return None
        return "t2w" if self._is_t2_weighted() else "pd" if self._is_proton_density() else None

    def _is_t2_weighted(self) -> bool:
        first, technique = self.first_header, self.first_header.technique
        if not (first.echo_time and first.repetition_time):
            return "T2" in first.image_type or self._is_named(r"t2(?!\*|.?star|.?map)")
        is_single_echo = len({round(header.echo_time or first.echo_time) for header in self.headers}) == 1
        is_spin_echo = "EP" not in technique and ("SE" in technique or "GR" not in technique)
        return is_single_echo and is_spin_echo and first.echo_time >= 60 and first.repetition_time >= 1000

    def _is_proton_density(self) -> bool:
        """Require one volume with a short TE and a long TR. A low flip angle allows a shorter TR."""
        header = self.first_header
        if len(self.headers) > 1.5 * self.slice_count or header.technique & {"IR", "EP"}:
            return False
        if "PROTON_DENSITY" in header.image_type or self._is_named(r"(?<![a-z])pdw?(?![a-z])"):
            return True
        min_repetition_time = 500 if "GR" in header.technique and (header.flip_angle or 90) <= 20 else 1500
        return (header.echo_time or np.inf) <= 40 and (header.repetition_time or 0) >= min_repetition_time

    def _is_named(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.first_header.description, re.IGNORECASE))


def _normalise_b_values(headers: tuple[SliceHeader, ...]) -> tuple[SliceHeader, ...]:
    """Merge b-values that vary by direction, such as 995 and 1000. Give Canon's untagged images b = 0."""
    counts = Counter(header.b_value for header in headers if header.b_value is not None)
    if not counts:
        return headers
    by_frequency = sorted(counts, key=lambda b: (-counts[b], b % 50, b))
    nominal: dict[float | None, float | None] = {None: 0.0 if omits_zero_b(headers[0].manufacturer) else None}
    for b in counts:
        nominal[b] = next(other for other in by_frequency if abs(other - b) <= 0.02 * b)
    return tuple(h if (new := nominal[h.b_value]) == h.b_value else replace(h, b_value=new) for h in headers)
