"""Export of the feature maps of an image file and a mask file, with shape.csv and report.json."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from skimage import measure

from hypercombiner.data.volume import Array, Volume
from hypercombiner.errors import InvalidValueError, LimitExceededError, add_error_context
from hypercombiner.io.cases import read_image_file
from hypercombiner.io.dicom.index import index_series
from hypercombiner.io.dicom.inputs import is_series_source
from hypercombiner.io.dicom.pet import filter_pet_series, select_pet
from hypercombiner.io.dicom.stack import stack_slices
from hypercombiner.io.dicom.suv import read_suv
from hypercombiner.io.images import read_stored, write_image, zero_non_finite
from hypercombiner.radiomics.binning import Binning
from hypercombiner.radiomics.errors import MaskError
from hypercombiner.radiomics.extract import align_mask, feature_values
from hypercombiner.radiomics.filters import NamedArrays
from hypercombiner.radiomics.parameters import FeatureMapParameters
from hypercombiner.radiomics.settings import Extraction
from hypercombiner.radiomics.shape import shape_features
from hypercombiner.utils.output_directory import require_inputs_preserved, stage_results, write_report
from hypercombiner.utils.tables import write_csv
from hypercombiner.utils.version import __version__

FORMAT_VERSION = 1
OUTPUT_KIND = "feature maps"
MAX_LESIONS = 5000


def export_feature_maps(
    image_path: Path, mask_path: Path, parameters: FeatureMapParameters, output_directory: Path
) -> dict[str, Any]:
    """Write one map per feature, on the grid of the image, and return the content of report.json."""
    require_inputs_preserved([image_path, mask_path], output_directory)
    settings = parameters.extraction
    image, description = _read_image(image_path)
    mask, undefined_count = zero_non_finite(read_stored(mask_path))
    with add_error_context(mask_path):
        labels = _select_labels(mask, parameters.label)
        inside = align_mask(labels, image.grid)
        shapes = _measure_shapes(labels)
    notes = _collect_notes(image, labels, inside, settings)
    if undefined_count:
        notes.insert(0, f"The mask has {undefined_count:,} NaN or infinite voxels, treated as background.")
    binnings: dict[str, Binning] = {}

    def compute_values() -> NamedArrays:
        with add_error_context(image_path):  # In a generator, so that write errors do not name the image.
            yield from feature_values(image, inside, settings.list_features(), settings, binnings=binnings)

    voxels, array = np.flatnonzero(inside), np.full(inside.shape, parameters.outside, float)
    with stage_results(output_directory, OUTPUT_KIND) as staging_directory:
        for name, values in compute_values():
            array.put(voxels, values)
            write_image(Volume(array, image.grid), staging_directory / f"{name}.nii.gz")
        write_csv(staging_directory / "shape.csv", shapes)
        report = {
            "format_version": FORMAT_VERSION,
            "kind": OUTPUT_KIND,
            "software": f"HyperCombiner {__version__}",
            "image": description,
            "mask": mask_path.name,
            "label": parameters.label,
            "voxels": len(voxels),
            "lesions": len(shapes),
            "outside": parameters.outside if np.isfinite(parameters.outside) else str(parameters.outside),
            "settings": settings.model_dump(mode="json"),
            "binning": {name: asdict(binning) for name, binning in binnings.items()},
            "notes": notes,
        }
        return write_report(staging_directory, report)


def _read_image(path: Path) -> tuple[Volume, str]:
    """Return the image (NaN preserved; DWI at its highest b-value; PET in SUV) and its description."""
    if not is_series_source(path):
        return read_image_file(path), path.name
    series = index_series(path)
    with add_error_context(path):
        if len(series) != 1:
            listing = "".join(f"\n  {item}" for item in series)
            reason = f"the directory contains {len(series)} series; give the directory of one{listing}"
            raise InvalidValueError(reason, name="image_path")
        if filter_pet_series(series):
            suv = read_suv(select_pet(series), {})
            return suv.volumes["pet"], suv.source
        stack = stack_slices(series[0], "dwi")
        return stack.read_volume(), str(stack)


def _select_labels(mask: Volume, label: int | None) -> Volume:
    """Return `mask` as integers, cropped to its bounding box. If `label` is given, other labels become 0."""
    if not mask.array.any():
        raise MaskError("the mask is empty", problem="empty")
    mask = mask.crop(mask.get_bounding_box())
    rounded = np.rint(mask.array, dtype=float)
    if (is_invalid := (np.abs(mask.array - rounded) > 1e-3) | (rounded < 0) | (rounded >= 2**31)).any():
        reason = f"mask labels must be non-negative integers, but one is {mask.array[is_invalid][0]:g}"
        raise MaskError(reason, problem="labels")
    labels = rounded.astype(np.int32)
    if label is not None:
        if label not in (present := np.unique(labels[labels > 0]).tolist()):
            listing = ", ".join(map(str, present[:10])) + ", ..." * (len(present) > 10)
            reason = f"the mask has no label {label}; its labels are {listing}"
            raise InvalidValueError(reason, name="label", option="label")
        labels[labels != label] = 0
    return Volume(labels, mask.grid)


def _measure_shapes(labels: Volume) -> list[dict[str, float]]:
    """Return one row per connected component of each label, with its centroid in LPS millimetres."""
    components, count = measure.label(labels.array, return_num=True, connectivity=3)
    if count > MAX_LESIONS:
        reason = f"the mask has {count:,} connected components (at most {MAX_LESIONS:,} are allowed)"
        raise LimitExceededError(f"{reason}; it may be swapped with the image", limit=MAX_LESIONS)
    regions = measure.regionprops(components, labels.array)
    rows = []
    for number, region in enumerate(sorted(regions, key=lambda item: (item.intensity_max, -item.area)), 1):
        centroid = labels.grid.to_positions(region.centroid).tolist()
        centre = {f"centre_{axis}_mm": round(mm, 3) for axis, mm in zip("lps", centroid, strict=True)}
        features = shape_features(Volume(region.image, labels.grid.crop(region.slice)))
        shape = {f"original_shape_{name}": value for name, value in features.items()}
        rows.append({"lesion": number, "label": int(region.intensity_max), **centre, **shape})
    return rows


def _collect_notes(image: Volume, labels: Volume, inside: Array, settings: Extraction) -> list[str]:
    notes = []
    is_outside = ~image.grid.contains(labels.grid.to_positions(np.argwhere(labels.array)))
    if is_outside.any():
        notes.append(f"{is_outside.sum():,} of the mask's {len(is_outside):,} voxels lie outside the image.")
    if (is_undefined := ~np.isfinite(image.array)).any():
        notes.append(
            f"The image has {is_undefined.sum():,} NaN or infinite voxels, {is_undefined[inside].sum():,} of "
            "them in the mask. They are excluded from all windows, and their own features are NaN."
        )
        if settings.list_images() != ["original"] or settings.spacing:
            notes.append("Filters and resampling used the nearest finite value for each of those voxels.")
    return notes
