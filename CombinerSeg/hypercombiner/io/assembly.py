"""Assemble a validated `Case` from images, whether they come from files or from a Slicer scene."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from hypercombiner.data.case import Acquisition, Case
from hypercombiner.data.modalities import IMAGES, MRI, ZONES, get_display_name
from hypercombiner.data.volume import Volume
from hypercombiner.errors import add_error_context
from hypercombiner.io.dicom import PD
from hypercombiner.io.dicom.header import SliceHeader
from hypercombiner.io.errors import GeometryError, SelectionError, VoxelValueError
from hypercombiner.io.images import zero_non_finite
from hypercombiner.io.validation import grids_overlap
from hypercombiner.quantitative.pet import get_pet_crop_box


@dataclass(frozen=True)
class InputImage:
    """An image and its provenance."""

    volume: Volume
    source: str
    """The description for reports. It omits directories, which are often named after the patient."""
    label: str
    """The path or node name, for error messages."""
    identity: Hashable
    """A value that is equal for two inputs if they are the same image."""
    headers: tuple[SliceHeader, ...] = ()
    """One per slice, if the image came from DICOM."""
    computed_b_value: float | None = None
    """Set only for a computed image: the b-value of a DWI, or the highest one used to fit an ADC."""


def assemble_case(inputs: Mapping[str, InputImage], notes: Iterable[str] = ()) -> Case:
    """Validate and combine images (in the order of `IMAGES`), probability maps, `zones` and `ct`.

    PET is cropped to the region around the other images, unless a CT is present to register it. Its values
    and coverage are checked later, during encoding, so that a bad PET stops only the rules that use it.
    """
    from hypercombiner.models.metadata import hash_patient_id  # Slicer starts without pydantic.

    _check_distinct(inputs)
    reference = next(inputs[name] for name in (*MRI, "zones", "pet") if name in inputs)
    volumes, undefined_masks, notes = {}, {}, list(notes)
    for name, image in inputs.items():
        stored = image.volume
        if name == "pet" and "ct" not in inputs:
            stored = stored.crop(get_pet_crop_box(stored.grid, reference.volume.grid))
            stored = Volume(stored.array.copy(), stored.grid)  # A view would keep the whole body in memory.
        volumes[name], count = zero_non_finite(stored)
        if count and name != "ct":
            undefined_masks[name] = Volume(~np.isfinite(stored.array), stored.grid)
            notes.append(f"{get_display_name(name)}: {count:,} NaN or infinite voxels count as missing data.")
        if name not in ("pet", "ct"):
            with add_error_context(image.label):
                volumes[name] = _validate_values(volumes[name], name)
                if not grids_overlap(reference.volume.grid, stored.grid):
                    reason = f"the image does not overlap {reference.label}; are they from the same study?"
                    raise GeometryError(reason, problem="overlap")
    zones, ct = volumes.pop("zones", None), volumes.pop("ct", None)
    patient_id = reference.headers[0].patient_id if reference.headers else ""
    return Case(
        images={name: volume for name, volume in volumes.items() if name in (*IMAGES, PD)},
        zones=zones,
        sources={name: image.source for name, image in inputs.items()},
        notes=tuple(notes),
        locations={name: image.label for name, image in inputs.items()},
        evidence={name: volume for name, volume in volumes.items() if name not in (*IMAGES, PD)},
        undefined=undefined_masks,
        ct=ct,
        acquisitions={name: _get_acquisition(name, image) for name, image in inputs.items() if image.headers},
        patient=patient_id and hash_patient_id(patient_id),
        headers=reference.headers,
    )


def _get_acquisition(name: str, image: InputImage) -> Acquisition:
    header = image.headers[0]
    return Acquisition(
        manufacturer=header.manufacturer,
        field_strength=header.field_strength,
        b_value=(image.computed_b_value or header.b_value) if name == "dwi" else None,
        frame_of_reference=header.frame_of_reference,
        computed=image.computed_b_value is not None,
    )


def _check_distinct(inputs: Mapping[str, InputImage]) -> None:
    names: dict[Hashable, str] = {}
    for name, image in inputs.items():
        if (other := names.setdefault(image.identity, name)) != name:
            reason = f"the image is given as both {get_display_name(other)} and {get_display_name(name)}"
            raise SelectionError(reason, problem="duplicate", sources=(image.label,))


def _validate_values(volume: Volume, name: str) -> Volume:
    """Return an image unchanged, zones as uint8 or a probability map as float32, if the values are valid."""
    if name == "zones":
        return _validate_zones(volume)
    low, high = volume.array.min(), volume.array.max()
    if name in (*IMAGES, PD):
        if low == high:
            reason = f"the {get_display_name(name)} image is blank: every voxel is {low:g} or undefined"
            raise VoxelValueError(reason, problem="constant")
        return volume
    if not -1e-6 <= low <= high <= 1 + 1e-6:
        raise VoxelValueError(f"evidence must lie between 0 and 1, not {low:g} and {high:g}", problem="range")
    return Volume(volume.array.astype(np.float32).clip(0, 1), volume.grid)


def _validate_zones(zones: Volume) -> Volume:
    labels = np.rint(zones.array) if zones.array.dtype.kind == "f" else zones.array
    invalid = zones.array[~np.isin(labels, [0, *ZONES]) | (np.abs(zones.array - labels) > 1e-3)]
    if invalid.size:
        reason = f"zone labels must be 0, 1 (peripheral) or 2 (transition), not {invalid[0]:g}"
        raise VoxelValueError(reason, problem="label")
    if not labels.any():
        raise VoxelValueError("the zones are empty: every voxel is 0", problem="no_labels")
    return Volume(labels.astype(np.uint8), zones.grid)
