"""`hypercombiner radiomics features`."""

import difflib
from argparse import Namespace

from pydantic import ValidationError

from hypercombiner.cli.output import make_argument_error
from hypercombiner.radiomics.families import FAMILIES, FEATURES
from hypercombiner.radiomics.parameters import FeatureMapParameters, read_parameters
from hypercombiner.radiomics.settings import Extraction
from hypercombiner.utils.text import format_count


def run_features(args: Namespace) -> int:
    parameters = _parse_parameters(args)
    from hypercombiner.reporting.feature_maps import export_feature_maps  # Imports numba, which is slow.

    report = export_feature_maps(args.image, args.mask, parameters, args.out)
    for note in report["notes"]:
        print(f"Note: {note}")
    maps = format_count(len(parameters.extraction.list_features()), "feature map")
    print(f"Wrote {maps} of {report['voxels']:,} voxels to {args.out}")
    return 0


def _parse_parameters(args: Namespace) -> FeatureMapParameters:
    base = read_parameters(args.params) if args.params else FeatureMapParameters(extraction=Extraction())
    names = ("kernel_radius", "bin_width", "bin_count", "filters", "log_sigmas")
    overrides = {name: value for name in names if (value := getattr(args, name)) is not None}
    if overrides.keys() & {"bin_width", "bin_count"}:
        overrides = {"bin_width": None, "bin_count": None, "bin_widths": {}, "bin_counts": {}} | overrides
    if args.features:
        overrides["feature_names"] = [feature for name in args.features for feature in _expand_features(name)]
    label = base.label if args.label is None else args.label
    try:
        extraction = Extraction(**dict(base.extraction) | overrides)
        parameters = FeatureMapParameters(extraction=extraction, label=label, outside=base.outside)
    except ValidationError as error:
        detail = error.errors()[0]
        raise make_argument_error(str(detail["loc"][0]), detail["input"], detail["msg"]) from None
    if args.log_sigmas and "log" not in extraction.filters:
        raise make_argument_error("log_sigmas", args.log_sigmas, "this option requires --filters log")
    return parameters


def _expand_features(name: str) -> list[str]:
    """Return the features that a feature name or a family name selects."""
    if features := [feature for feature in FEATURES if name in (feature, feature.partition("_")[0])]:
        return features
    (closest,) = difflib.get_close_matches(name, [*FAMILIES, *FEATURES], n=1, cutoff=0)
    raise make_argument_error("features", name, f"unknown feature or family; the closest match is {closest}")
