"""Convert parsed arguments to the engine's configuration objects, before any case or model is loaded."""

import re
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from hypercombiner.batch.config import CohortConfig
from hypercombiner.cli.output import make_argument_error
from hypercombiner.data.modalities import CLINICAL_VALUES, IMAGES, validate_clinical_value
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.io.cases import CaseFiles
from hypercombiner.io.dicom import PD, SERIES_INPUTS


def parse_inference_config(args: Namespace) -> InferenceConfig:
    if not args.significance:  # An unset shell variable must not select the bundled classifier.
        raise make_argument_error("significance", "''", "expected a bundled model, a file or a directory")
    return InferenceConfig(**{field.name: getattr(args, field.name) for field in fields(InferenceConfig)})


def parse_cohort_config(args: Namespace) -> CohortConfig:
    overrides = parse_case_files(args)
    return CohortConfig(args.cohort, overrides, args.pet_registered, args.trust_kinds, args.scheduler)


def parse_case_files(args: Namespace) -> CaseFiles:
    """Use whichever input options the command has."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    return CaseFiles(
        images={name: given[name] for name in IMAGES if name in given},
        values={n: validate_clinical_value(n, given[n]) for n in CLINICAL_VALUES if n in given},
        evidence=_parse_evidence(given.get("evidence", [])),
        series=_parse_series(given.get("series", [])),
        **{name: given[name] for name in ("dicom", "zones", "ct", "study") if name in given},
    )


def _parse_series(items: list[str]) -> dict[str, int]:
    numbers: dict[str, int] = {}
    for item in ",".join(items).split(",") if items else ():
        name, _, number = item.lower().replace(" ", "").partition("=")
        if name not in SERIES_INPUTS or not re.fullmatch(r"[0-9]{1,10}", number):
            reason = f"expected NAME=NUMBER, where NAME is one of {', '.join(SERIES_INPUTS)}"
            raise make_argument_error("series", item, reason)
        if numbers.setdefault(name, int(number)) != int(number):
            raise make_argument_error("series", item, f"{name} is already series {numbers[name]}")
    return numbers


def _parse_evidence(items: list[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for item in items:
        name, _, path = item.partition("=")
        if not (path and re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name)):  # It becomes part of a file name.
            reason = "expected NAME=FILE, where NAME has only lowercase letters, digits and underscores"
            raise make_argument_error("evidence", item, reason)
        if name in (*IMAGES, PD, "ct", "zones", "bias", *paths):
            raise make_argument_error("evidence", item, f"the name {name} is already in use")
        paths[name] = Path(path)
    return paths
