"""Findings that a radiologist marked, with their image patches and biopsy results."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
from zipfile import BadZipFile

import numpy as np
from tqdm import tqdm

from hypercombiner.data.volume import Array
from hypercombiner.errors import InputError, InvalidValueError, MissingInputError, add_error_context
from hypercombiner.inference.anatomy import segment_zones
from hypercombiner.io.cases import load_case
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.manifest import read_table
from hypercombiner.significance.card import PatchConfig
from hypercombiner.significance.patches import PatchExtractor
from hypercombiner_training.data.folds import TEST_FOLD, Folds
from hypercombiner_training.data.subjects import get_bundled_anatomy
from hypercombiner_training.significance.recipe import SignificanceRecipe

CHANNELS = {"t2w": ("t2", 0.5), "adc": ("adc", 2.0), "dwi": ("bval", 2.0)}
"""Each modality's channel name and pixel size in mm in a patch file."""
EXAMPLE_HEADER = "ProxID,fid,pos,zone,ClinSig"
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}

logger = logging.getLogger(__name__)


class Finding(NamedTuple):
    position: tuple[float, ...]
    """LPS mm."""
    zone: str
    significant: bool


@dataclass(frozen=True, eq=False)
class FindingDataset:
    """Arrays with one entry per finding. `patches` is (finding, channel, row, column)."""

    patients: Array
    positions: Array
    zones: Array
    significant: Array
    patches: Array

    def __len__(self) -> int:
        return len(self.patients)

    def __getitem__(self, selection: Array) -> Self:
        return type(self)(*(array[selection] for array in vars(self).values()))

    def describe_size(self) -> str:
        patient_count = len(set(self.patients))
        return f"{len(self)} findings of {patient_count} patients, {self.significant.sum()} significant"


def require_both_classes(significant: Array, set_name: str) -> None:
    if significant.all() or not significant.any():
        raise MissingInputError(f"{set_name} needs both significant and other findings", name=set_name)


def load_findings(recipe: SignificanceRecipe, cohort_path: Path) -> tuple[FindingDataset, Array]:
    """Return the findings of all patients outside the test fold, and the fold of each finding."""
    path = (cohort_path.parent if cohort_path.is_file() else cohort_path) / recipe.findings
    folds = Folds(recipe.split)
    if path.suffix.lower() == ".npz":
        findings = read_patch_file(path, recipe.model.patches)
    else:
        findings = _extract_patches(cohort_path, path, recipe.model.patches, folds)
    finding_folds = np.array([folds.get_fold(patient) for patient in findings.patients], str)
    return findings[finding_folds != TEST_FOLD], finding_folds[finding_folds != TEST_FOLD]


def read_patch_file(path: Path, config: PatchConfig) -> FindingDataset:
    with add_error_context(path):
        if any(CHANNELS.get(name, ("", 0))[1] != mm for name, mm in config.pixel_mm.items()):
            reason = "model.patches.pixel_mm must match the file: t2w at 0.5 mm, and adc and dwi at 2 mm"
            raise InvalidValueError(reason, name="model.patches")
        if config.registered or not config.ranks:
            reason = "model.patches must match the file: ranks = true and registered = false"
            raise InvalidValueError(reason, name="model.patches")
        try:
            with np.load(path, allow_pickle=False) as file:
                channels = [list(file["channels"]).index(CHANNELS[name][0]) for name in config.pixel_mm]
                patches, significant = file["x"][:, channels].astype(np.float32), file["clinsig"].astype(bool)
                findings = FindingDataset(file["proxid"], file["pos"], file["zone"], significant, patches)
        except (ValueError, KeyError, IndexError, TypeError, EOFError, BadZipFile) as error:
            raise InputError(f"the file does not contain finding patches: {error}") from error
        if patches.shape[2:] != (config.size,) * 2 or not np.isfinite(patches).all():
            raise InputError(f"each patch must have {config.size} x {config.size} finite values")
        if any(len(array) != len(findings) for array in vars(findings).values()):
            raise InputError("proxid, pos, zone and clinsig must each have one entry per patch")
    return findings


def read_findings_table(path: Path) -> dict[str, list[Finding]]:
    """Read the PROSTATEx table of findings, grouped by ProxID."""
    findings = defaultdict(list)
    with add_error_context(path):
        columns, records, _ = read_table(path, "proxid", example_header=EXAMPLE_HEADER)
        if missing := [name for name in ("pos", "ClinSig") if name.lower() not in columns]:
            reason = f"the column {missing[0]} is missing; the header should be like {EXAMPLE_HEADER}"
            raise MissingInputError(reason, name=missing[0])
        for line, cells in records:
            row = defaultdict(str, zip(columns, cells, strict=False))
            if row["proxid"].lower() != "proxid":  # Concatenated tables repeat the header.
                with add_error_context(f"line {line}"):
                    findings[row["proxid"]].append(_parse_finding(row))
    return dict(findings)


def _parse_finding(row: dict[str, str]) -> Finding:
    try:
        position = tuple(map(float, row["pos"].split()))
    except ValueError:
        position = ()
    if len(position) != 3 or not np.isfinite(position).all():
        raise InvalidValueError(f"pos must be three numbers in LPS mm, not '{row['pos']}'", name="pos")
    if (significant := BOOLEANS.get(row["clinsig"].lower())) is None:
        raise InvalidValueError(f"ClinSig must be TRUE or FALSE, not '{row['clinsig']}'", name="ClinSig")
    if not row["proxid"]:
        raise InvalidValueError("ProxID is empty", name="ProxID")
    return Finding(position, row["zone"], significant)


def _extract_patches(cohort: Path, table_path: Path, config: PatchConfig, folds: Folds) -> FindingDataset:
    """Extract each finding from the case that its ProxID names. Findings that fail are logged and skipped."""
    table, entries = read_findings_table(table_path), {entry.name: entry for entry in read_cohort(cohort)}
    rows = []
    for name in tqdm(table, "Extracting patches", unit="case", mininterval=5):
        if name not in entries:
            logger.warning("Skipped %s: the cohort has no such case", name)
        elif folds.get_fold(patient := entries[name].patient) != TEST_FOLD:
            try:
                case = load_case(entries[name].files, required_images=config.pixel_mm)
                zones = case.zones or segment_zones(case.images["t2w"].to_canonical(), get_bundled_anatomy())
                extract_patch = PatchExtractor(case, zones, config)
            except InputError as error:
                logger.warning("Skipped %s: %s", name, error)
                continue
            for finding in table[name]:
                try:
                    rows.append((patient, *finding, extract_patch(np.array(finding.position))))
                except InputError as error:
                    logger.warning("Skipped %s at %s: %s", name, finding.position, error)
    if not rows:
        raise InputError(f"no finding in {table_path} could be extracted from {cohort}")
    return FindingDataset(*map(np.array, zip(*rows, strict=True)))
