"""Align a case: diffusion images to the T2W, and PET to the T2W through its CT."""

import numpy as np

from hypercombiner.alignment import NO_REGISTRATION
from hypercombiner.alignment.record import AlignmentRecord, ImageTransformRecord
from hypercombiner.alignment.registration import NO_MATCH, Registration, register
from hypercombiner.alignment.translation_search import TranslationSearch
from hypercombiner.data.case import Case
from hypercombiner.data.modalities import MRI, get_display_name
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.utils.text import format_list

WARNING_OFFSET_MM = 3  # A 10 mm lesion then overlaps itself by little more than half.
MAX_OFFSET_MM = 10  # A 10 mm lesion then does not overlap itself.
LPS_DIRECTIONS = (("left", "right"), ("posterior", "anterior"), ("superior", "inferior"))

PELVIS_MARGIN_MM = 60
MAX_CT_EXTENT_MM = (2200, 820, 820)
CT_SPACING_MM = 2
CT_WINDOW_HU = (-200.0, 300.0)
WHOLE_BODY_SEARCH = TranslationSearch(step_mm=8, range_mm=np.inf, bin_edges=(-170, -60, -10, 90, 200))
"""The bins are air, fat, the borders of fat, soft tissue, marrow and bone."""


def align_case(
    case: Case, zones: Volume, method: str | None = None, *, is_default: bool = False
) -> tuple[AlignmentRecord | None, list[str]]:
    """Return the alignment record, and the notes that a report must show.

    The offset of diffusion is always measured, and is corrected unless `method` is None or "none". If
    `is_default`, the user did not request `method`, so only a large or unknown offset gets a note. PET is
    always registered if it has a CT.
    """
    method = None if method == NO_REGISTRATION else method
    is_requested = bool(method) and not is_default
    record = AlignmentRecord(offset_mm=None, offset_lps_mm=None, matters=False, moved={}, lost={}, words=[])
    groups, notes = _group_diffusion_images(case), []
    if is_requested and not groups:
        notes.append("Nothing was registered: registration requires a T2W, and DWI or ADC.")
    for names in groups:
        result = _register_to_t2w(case, names[-1], zones, method)
        description, is_far = _describe_offset(names, result), result.offset_mm >= WARNING_OFFSET_MM
        if result.offsets is not None and result.offset_mm >= (record["offset_mm"] or 0):
            record["offset_mm"] = round(result.offset_mm, 2)
            record["offset_lps_mm"] = result.offsets.mean(axis=0).round(2).tolist()
        if method:
            description += f" {_describe_outcome(result)}"
        if method and result.method:
            record["moved"] |= dict.fromkeys(names, _record_transform(result, names[-1]))
            if result.offset_mm >= MAX_OFFSET_MM:
                record["lost"] |= _find_overcorrected_images(case, zones, names[:-1], result)
        elif is_far:
            record["matters"] = True
            if result.offset_mm >= MAX_OFFSET_MM:
                record["lost"] |= _find_unusable_images(case, zones, names, result.offset_mm)
            advice = "" if method else ": consider registration"
            description += f" This offset can displace or split a small lesion{advice}."
        record["words"].append(description)
        if is_requested or is_far or result.offsets is None:
            notes.append(description)
    if case.ct and "pet" in case.images:
        record["words"].append(description := _align_pet(case, case.ct, zones, record))
        if "pet" not in record["lost"]:  # Inference adds its own note for an unusable image.
            notes.append(description)
    return record if record["words"] else None, notes


def _register_to_t2w(case: Case, name: str, zones: Volume, method: str | None = None) -> Registration:
    return register(case.get_masked_image("t2w"), case.get_masked_image(name), zones, method or "rigid")


def _group_diffusion_images(case: Case) -> list[list[str]]:
    """Group images that share a grid, and so an acquisition. The last, ADC, shows the most anatomy."""
    names = [name for name in ("dwi", "adc") if name in case.images and "t2w" in case.images]
    is_one_acquisition = len(names) == 2 and _have_same_extent(case.images["dwi"], case.images["adc"])
    return [names] if is_one_acquisition else [[name] for name in names]


def _find_unusable_images(case: Case, zones: Volume, names: list[str], offset_mm: float) -> dict[str, str]:
    """Return the reason for each image of a displaced group, unless its own offset proves to be small."""
    reason = f"is {offset_mm:.0f} mm from the T2W, so its lesions would be misplaced without registration"
    reasons = dict.fromkeys(names, reason)
    for name in names[:-1]:
        result = _register_to_t2w(case, name, zones)
        if result.offsets is not None and result.offset_mm < MAX_OFFSET_MM:
            del reasons[name]
    return reasons


def _find_overcorrected_images(
    case: Case, zones: Volume, names: list[str], applied: Registration
) -> dict[str, str]:
    """Return the reason for each image that is still displaced after the transform fitted to another one."""
    assert applied.offsets is not None
    reasons = {}
    for name in names:
        if (offsets := _register_to_t2w(case, name, zones).offsets) is not None:
            remaining_mm = np.linalg.norm(offsets - applied.offsets, axis=1).mean()
            if remaining_mm >= MAX_OFFSET_MM:
                reasons[name] = f"is {remaining_mm:.0f} mm from the T2W after registration"
    return reasons


def _have_same_extent(first: Volume, second: Volume) -> bool:
    first_corners, second_corners = first.grid.to_canonical().corners, second.grid.to_canonical().corners
    return np.allclose(first_corners, second_corners, rtol=0, atol=0.1)


def _align_pet(case: Case, ct: Volume, zones: Volume, record: AlignmentRecord) -> str:
    """Register the CT, enter PET in `record` as moved or lost, and return a description."""
    pet, mri = case.images["pet"], [case.images[name] for name in MRI if name in case.images]
    if any(_have_same_extent(pet, image) for image in mri) and not _have_same_extent(pet, ct):
        return (
            "PET was not moved: it has been resampled onto the MRI without its CT, so the CT no longer gives "
            "its position. Check the overlay."
        )
    extent, result = (grid := ct.grid.to_canonical()).spacing * grid.shape, Registration()
    if "t2w" not in case.images:
        cause = "there is no T2W"
    elif (extent > MAX_CT_EXTENT_MM).any():
        cause = f"it spans {' x '.join(f'{length:.0f}' for length in extent[::-1])} mm"
    else:
        t2w, cause = case.get_masked_image("t2w"), NO_MATCH
        result = register(t2w, _prepare_ct(ct), zones, margin_mm=PELVIS_MARGIN_MM, search=WHOLE_BODY_SEARCH)
    if not result.is_matched:
        record["lost"]["pet"] = f"has no known position: its CT could not be registered to the T2W ({cause})"
        return f"PET {record['lost']['pet']}."
    if not result.method:
        return f"PET and its CT were not moved. {_describe_outcome(result)}"
    record["moved"]["pet"] = _record_transform(result, "ct")
    return (
        f"PET was moved by {result.offset_mm:.1f} mm and {result.transform.rotation_degrees:.1f} degrees, by "
        f"rigid registration of its CT ({case.sources.get('ct', 'as given')}) to the T2W. This is tested "
        "only on simulated CT, and does not correct motion of the gland within the pelvis: check the overlay."
    )


def _prepare_ct(ct: Volume) -> Volume:
    """Subsample a CT, since a whole body has some hundred million voxels, and clip it to soft tissue."""
    steps = np.maximum(CT_SPACING_MM // ct.grid.spacing, 1).astype(int)
    subsampled = ct.array[tuple(slice(None, None, step) for step in steps)]
    values = np.clip(subsampled, *CT_WINDOW_HU, out=np.empty(subsampled.shape, np.int16), casting="unsafe")
    return Volume(values, Grid(values.shape, ct.grid.affine @ np.diag([*steps, 1])))


def _record_transform(result: Registration, moving_name: str) -> ImageTransformRecord:
    assert result.method
    return {"method": result.method, "by": ["t2w", moving_name], "transform": result.transform.to_json()}


def _describe_offset(names: list[str], result: Registration) -> str:
    subject = f"The offset of {format_list(map(get_display_name, names))} from the T2W"
    if result.offsets is None:
        return f"{subject} could not be measured: check the alignment visually."
    components = ", ".join(
        f"{abs(offset):.1f} mm {directions[int(offset < 0)]}"
        for offset, directions in zip(result.offsets.mean(axis=0), LPS_DIRECTIONS, strict=True)
        if abs(offset) >= 0.5
    )
    return f"{subject} is {result.offset_mm:.1f} mm{components and f' ({components})'}."


def _describe_outcome(result: Registration) -> str:
    sentences = [f"It was corrected by {result.method} registration."] if result.method else []
    for method, reason in result.rejected.items():
        sentences.append(f"{method.capitalize()} registration was rejected: {reason}.")
    return " ".join(sentences)
