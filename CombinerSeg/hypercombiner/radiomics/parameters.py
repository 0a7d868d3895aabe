"""A reader for PyRadiomics parameter files, with PyRadiomics' semantics and defaults."""

import json
import reprlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, get_args, override

import yaml
from pydantic import Field, PositiveInt, ValidationError

from hypercombiner.errors import add_error_context
from hypercombiner.radiomics.errors import ParameterFileError
from hypercombiner.radiomics.families import FAMILIES, FEATURE_CLASSES, FEATURES
from hypercombiner.radiomics.settings import FILTERS, Extraction, Interpolator
from hypercombiner.utils.settings import Settings

type Section = dict[Any, Any]

_SECTIONS = ("setting", "voxelSetting", "imageType", "featureClass")
_IMAGE_TYPES = dict(zip(("Original", "Wavelet", "Gradient", "LoG", "LBP2D", "LBP3D"), FILTERS, strict=True))
# These map PyRadiomics' keys to the fields of Extraction and FeatureMapParameters.
_FILTER_FIELDS = {
    "Wavelet": {"wavelet": "wavelet"},
    "Gradient": {"gradientUseSpacing": "gradient_per_mm"},
    "LoG": {"sigma": "log_sigmas"},
    "LBP2D": {"lbp2DRadius": "lbp2d_radius", "lbp2DSamples": "lbp2d_samples", "lbp2DMethod": "lbp2d_method"},
    "LBP3D": {
        "lbp3DLevels": "lbp3d_levels",
        "lbp3DIcosphereRadius": "lbp3d_radius",
        "lbp3DIcosphereSubdivision": "lbp3d_subdivisions",
    },
}
_PER_IMAGE_FIELDS = {"binWidth": "bin_width", "binCount": "bin_count", "voxelArrayShift": "shift"}
_FIELDS = {
    "label": "label",
    "initValue": "outside",
    "kernelRadius": "kernel_radius",
    "maskedKernel": "masked_kernel",
    "force2D": "planar",
    "force2Ddimension": "slice_axis",
    "normalize": "normalise",
    "normalizeScale": "normalised_scale",
    "removeOutliers": "outlier_sigmas",
    "resampledPixelSpacing": "spacing",
    "interpolator": "interpolator",
    "preCrop": "crop",
    "padDistance": "padding",
    **_PER_IMAGE_FIELDS,
    **{key: field for fields in _FILTER_FIELDS.values() for key, field in fields.items()},
}
_DEFAULTS = {"binWidth": 25, "kernelRadius": 1, "label": 1}
_FIXED_VALUES = {
    "distances": [1],
    "symmetricalGLCM": True,
    "weightingNorm": None,
    "gldm_a": 0,
    "label_channel": 0,
    "level": 1,
    "start_level": 0,
    "resegmentRange": None,
}
_BOOLEAN_KEYS = {"maskedKernel", "force2D", "normalize", "preCrop", "gradientUseSpacing"}
_IGNORED_KEYS = {"additionalInfo", "correctMask", "geometryTolerance", "voxelBatch"}
_IGNORED_KEYS |= {"minimumROIDimensions", "minimumROISize", "resegmentMode", "resegmentShape"}


class FeatureMapParameters(Settings):
    extraction: Extraction
    label: PositiveInt | None = None
    """The mask label to map. None selects all nonzero labels."""
    outside: float = Field(default=0, allow_inf_nan=True)
    """The value of the maps outside the mask."""


def read_parameters(path: Path) -> FeatureMapParameters:
    """Read a YAML or JSON file. Raise ParameterFileError for any unsupported key that would affect values."""
    with add_error_context(path):
        document = _load_document(path)
        _require_known_keys(document, _SECTIONS, "section")
        setting, voxel_setting, types, classes = (_get_section(document, name) for name in _SECTIONS)
        general = _DEFAULTS | _validate_settings(setting | voxel_setting)
        if "interpolator" in setting and setting["interpolator"] is None:  # This disables resampling.
            general.pop("resampledPixelSpacing", None)
        if (number := general.get("interpolator", 0)) in range(1, len(get_args(Interpolator)) + 1):
            general["interpolator"] = get_args(Interpolator)[int(number) - 1]
        fields = _rename_keys(general) | _parse_image_types(types or {"Original": {}}, general)
        if "log" in fields["filters"] and not fields.get("log_sigmas"):
            raise ParameterFileError("LoG needs sigma, a list of millimetres", problem="value", key="sigma")
        fields["feature_names"] = _parse_feature_classes(classes)
        mask_fields = {name: fields.pop(name) for name in ("label", "outside") if name in fields}
        try:
            return FeatureMapParameters.model_validate({"extraction": fields, **mask_fields})
        except ValidationError as error:
            raise _translate_error(error) from None


class _UniqueKeyLoader(yaml.SafeLoader):
    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Section:
        _reject_duplicates((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


def _reject_duplicates(pairs: Iterable[tuple[str, Any]]) -> Section:
    section: Section = {}
    for key, value in pairs:
        if key in section:
            raise ParameterFileError(f"the key {key} occurs twice", problem="duplicate", key=key)
        section[key] = value
    return section


def _load_document(path: Path) -> Section:
    try:
        if path.suffix.lower() == ".json":
            document = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicates)
        else:
            with path.open("rb") as stream:
                document = yaml.load(stream, _UniqueKeyLoader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        reason = f"the file is not valid YAML or JSON: {' '.join(str(error).split())}"
        raise ParameterFileError(reason, problem="syntax") from None
    if not (document and isinstance(document, dict)):
        reason = f"the file has none of the sections {', '.join(_SECTIONS)}"
        raise ParameterFileError(reason, problem="syntax")
    return document


def _get_section(parent: Section, key: str) -> Section:
    if not isinstance(section := parent.get(key), dict | None):
        raise ParameterFileError(f"{key} must contain 'name: value' entries", problem="value", key=key)
    return section or {}


def _require_known_keys(keys: Iterable[Any], known: Collection[str], description: str) -> None:
    if unknown := [key for key in keys if key not in known]:
        reason = f"the {description} {unknown[0]} is not supported; use one of {', '.join(known)}"
        raise ParameterFileError(reason, problem="unknown", key=unknown[0])


def _validate_settings(section: Section) -> Section:
    """Check the keys of `section`, and return the entries that have both a value and an effect."""
    for key, value in section.items():
        if key in _FIXED_VALUES:
            if value not in (None, default := _FIXED_VALUES[key]):
                expected = "empty" if default is None else default
                reason = f"{key} is {reprlib.repr(value)}, but must be {expected}"
                raise ParameterFileError(reason, problem="unsupported", key=key)
        elif key not in _FIELDS and key not in _IGNORED_KEYS:
            raise ParameterFileError(f"the setting {key} is not supported", problem="unknown", key=key)
        elif isinstance(value, bool) and key not in _BOOLEAN_KEYS | _IGNORED_KEYS:
            reason = f"{key} must be a number or a name, not {value}"
            raise ParameterFileError(reason, problem="value", key=key)
    return {key: value for key, value in section.items() if key in _FIELDS and value is not None}


def _rename_keys(settings: Section) -> Section:
    """Replace PyRadiomics' keys by field names. binCount takes precedence over binWidth."""
    overridden = "binWidth" if "binCount" in settings else None
    return {_FIELDS[key]: value for key, value in settings.items() if key != overridden}


def _parse_image_types(types: Section, general: Section) -> Section:
    """Return the Extraction fields for the imageType section. `general` holds the file's global settings."""
    _require_known_keys(types, _IMAGE_TYPES, "image type")
    fields: Section = {"filters": [], "bin_widths": {}, "bin_counts": {}, "shifts": {}}
    for name in types:
        overrides = _validate_settings(section := _get_section(types, name))
        allowed = _PER_IMAGE_FIELDS | _FILTER_FIELDS.get(name, {})
        if invalid := [key for key in overrides if key not in allowed and overrides[key] != general.get(key)]:
            reason = f"{invalid[0]} cannot be set for {name} alone; move it to the setting section"
            raise ParameterFileError(reason, problem="unsupported", key=invalid[0])
        if "binCount" in general and "binCount" not in section:
            overrides.pop("binWidth", None)
        elif "binCount" in general:  # An empty binCount restores the width.
            overrides.setdefault("binWidth", general["binWidth"])
        fields["filters"].append(_IMAGE_TYPES[name])
        overrides = {key: value for key, value in overrides.items() if key in allowed}
        for field, value in _rename_keys(overrides).items():
            if field in _PER_IMAGE_FIELDS.values():
                fields[f"{field}s"][_IMAGE_TYPES[name]] = value
            else:
                fields[field] = value
    return fields


def _parse_feature_classes(classes: Section) -> Sequence[str]:
    _require_known_keys(classes, FEATURE_CLASSES, "feature class")
    features: list[str] = []
    for family, names in classes.items():
        if not isinstance(names := names or [], list) or not all(isinstance(name, str) for name in names):
            reason = f"{family} must be a list of features, or empty for all of them"
            raise ParameterFileError(reason, problem="value", key=family)
        _require_known_keys(names, FEATURE_CLASSES[family], f"{family} feature")
        if family in FAMILIES:
            features += [f"{family}_{name}" for name in names or FAMILIES[family]]
    if classes and not features:
        reason = f"featureClass selects no voxel-wise feature; add one of {', '.join(FAMILIES)}"
        raise ParameterFileError(reason, problem="value", key="featureClass")
    return features or FEATURES


def _translate_error(error: ValidationError) -> ParameterFileError:
    """Describe the first validation error with the keys that the parameter file uses."""
    details = error.errors()[0]
    keys = {field: key for key, field in (_FIELDS | _IMAGE_TYPES).items()}
    keys |= {f"{field}s": key for key, field in _PER_IMAGE_FIELDS.items()}
    key = " of ".join(keys[part] for part in details["loc"] if part in keys)
    reason = f"{key} is {reprlib.repr(details['input'])}: {details['msg']}"
    return ParameterFileError(reason, problem="value", key=key)
