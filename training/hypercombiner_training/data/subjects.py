"""One case of a training cohort, with its ground truth."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch

from hypercombiner.alignment.case_alignment import align_case
from hypercombiner.alignment.record import apply_alignment
from hypercombiner.data.case import Case
from hypercombiner.data.checks import require_axial, require_valid_zones
from hypercombiner.data.modalities import MRI
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import InputError, add_error_context
from hypercombiner.evaluation.findings import OUTLINED_IMAGES, Findings
from hypercombiner.inference.anatomy import segment_zones
from hypercombiner.io.cases import load_case
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import AnatomyModel, load_bundled_anatomy
from hypercombiner.utils.digest import compute_digest
from hypercombiner_training.data.cache import CaseCache, Volumes

SIMULATED_PREFIX = "simulated"


@dataclass(frozen=True, eq=False)
class Subject:
    """A case in canonical orientation, with its zones and its lesion mask (if known) on `case.grid`."""

    patient: str
    case: Case
    lesion: Volume | None
    """The significant findings, as outlined on the first image."""
    name: str = ""
    grade: int | None = None
    key: str = ""
    """The digest of the source files and of the options that they were loaded with."""
    findings: Findings | None = None
    """All findings, if the case has masks."""

    @property
    def zones(self) -> Volume:
        assert self.case.zones is not None
        return self.case.zones

    @cached_property
    def gland_centre(self) -> Array:
        return self.zones.grid.to_positions(np.argwhere(self.zones.array).mean(axis=0))

    @cached_property
    def has_lesion(self) -> bool:
        return self.lesion is not None and bool(self.lesion.array.any())

    @property
    def is_simulated(self) -> bool:
        return self.name.lower().startswith(SIMULATED_PREFIX)

    def resample_target(self, modality: str, grid: Grid, grade_targets: Sequence[float]) -> Array:
        """Return an image's own outlines on `grid`. Grades 0 and 1 get `grade_targets`, and the others 1."""
        if not self.findings:
            return self.resample_lesions(grid).astype(np.float32)
        targets = np.array(
            [0, *((*grade_targets, 1)[min(grade, 2)] for grade in self.findings.grades)], np.float32
        )
        labels = self.findings.get_labels(modality)
        return Volume(targets[labels.array], labels.grid).resample(grid).array

    def resample_lesions(self, grid: Grid) -> Array:
        """Return the lesion mask on `grid`. It is empty if the subject has no mask."""
        return self.lesion.resample(grid).array > 0.5 if self.lesion else np.zeros(grid.shape, bool)


def hash_patients(subjects: Iterable[Subject]) -> tuple[str, ...]:
    return tuple(sorted({hash_patient_id(subject.patient) for subject in subjects}))


def select_with_images(subjects: Iterable[Subject], names: Collection[str]) -> list[Subject]:
    return [subject for subject in subjects if set(names) <= set(subject.case.images)]


@cache
def get_bundled_anatomy() -> AnatomyModel:
    return load_bundled_anatomy(torch.device("cpu"))


def ensure_zones(subject: Subject, anatomy: AnatomyModel | None = None) -> Subject:
    """Return `subject` with zones. Missing ones are predicted by `anatomy`, or else by the bundled model."""
    if subject.case.zones is not None:
        return subject
    with add_error_context(subject.case.describe_input("t2w")):
        zones = segment_zones(subject.case.images["t2w"], anatomy or get_bundled_anatomy())
    return replace(subject, case=replace(subject.case, zones=zones))


def load_subject(entry: CohortCase, modalities: Collection[str] = MRI) -> Subject:
    """Load a case's MRI, and those of its other images that are in `modalities`.

    A case of grade 0 needs no lesion mask. PET that has a CT is registered through it, as in `segment`.
    """
    files, names = entry.files, {*MRI, *modalities, *(["ct"] if "pet" in modalities else [])}
    images = {name: path for name, path in files.images.items() if name in names}
    series = {name: number for name, number in files.series.items() if name in names}
    files = replace(files, images=images, series=series, ct=files.ct if "ct" in names else None)
    case = load_case(files, required_images=modalities)
    grid = case.grid.to_canonical()
    volumes = {name: image.to_canonical() for name, image in case.images.items()}
    case = replace(case, images=volumes, zones=case.zones and case.zones.resample_labels(grid))
    findings = Findings.from_files(entry.lesions, grid) if entry.lesions or entry.grade == 0 else None
    lesion = findings.get_significant_mask(case.modalities[0]) if findings else None
    subject = Subject(entry.patient, case, lesion, entry.name, entry.grade, findings=findings)
    if not case.ct:
        return subject
    subject = ensure_zones(subject)
    alignment, _ = align_case(subject.case, subject.zones)
    if alignment and "pet" in alignment["lost"]:
        raise InputError(alignment["lost"]["pet"], sources=(case.describe_input("pet"),))
    return replace(subject, case=apply_alignment(subject.case, alignment))


def load_cached_subject(
    entry: CohortCase, cache: CaseCache, modalities: list[str], margin_mm: float | None, *, masked: bool
) -> Subject:
    """Load and check a case through `cache`, with zones. `modalities` lists the images to load besides MRI.

    With `margin_mm`, the images are cropped to that margin around the gland and the lesions. With `masked`,
    voxels without a measurement are NaN.
    """
    zone_model = entry.files.zones is None and get_bundled_anatomy().sha256
    key = compute_digest(entry.files, entry.lesions or entry.grade == 0, modalities, margin_mm, zone_model)

    def read_volumes() -> tuple[Volumes, object]:
        subject = load_subject(entry, modalities)
        metadata = {"patient": subject.case.patient, "acquisitions": subject.case.acquisitions}
        return _crop_volumes(subject, margin_mm, masked), [
            metadata,
            subject.findings and subject.findings.grades,
        ]

    volumes, (metadata, grades) = cache.get_volumes(f"{key} {masked=}", read_volumes)
    zones, lesion, findings = volumes.pop("zones"), volumes.pop("lesion", None), None
    if grades is not None:
        findings = Findings({name: volumes.pop(f"{name} findings") for name in OUTLINED_IMAGES}, grades)
    case = Case(volumes, zones, **metadata)
    return Subject(entry.patient, case, lesion, entry.name, entry.grade, key, findings)


def _crop_volumes(subject: Subject, margin_mm: float | None, masked: bool) -> Volumes:
    case, masks = subject.case, {"lesion": subject.lesion} if subject.lesion else {}
    if subject.findings:
        masks |= {f"{name} findings": labels for name, labels in subject.findings.labels.items()}
    if "t2w" in case.images:
        with add_error_context(case.describe_input("t2w")):
            require_axial(case.images["t2w"].grid)
    zones = ensure_zones(subject).zones
    with add_error_context(case.describe_input("zones")):
        require_valid_zones(zones)
    grid = zones.grid
    if margin_mm:
        foreground = Volume(np.any([mask.array for mask in (zones, *masks.values())], axis=0), grid)
        grid = grid.crop(foreground.get_bounding_box(margin_mm))
    volumes = {name: mask.embed(grid) for name, mask in {"zones": zones, **masks}.items()}
    for name in case.images:
        volumes[name] = image = case.get_masked_image(name) if masked else case.images[name]
        if name == case.modalities[0] != "pet":
            volumes[name] = image.embed(grid)
        elif margin_mm and name != "pet":
            volumes[name] = image.crop(image.grid.get_box_around(grid.corners))
    return volumes
