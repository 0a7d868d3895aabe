"""Load a validated `Case` from image files and DICOM."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import DCE, MODALITIES, MRI, PERIPHERAL, TRANSITION
from hypercombiner.data.volume import Volume
from hypercombiner.errors import MissingInputError, add_error_context
from hypercombiner.io.assembly import InputImage, assemble_case
from hypercombiner.io.dicom import PD
from hypercombiner.io.dicom.computed import ComputedStack
from hypercombiner.io.dicom.dce import has_dce, read_dce
from hypercombiner.io.dicom.header import is_dicom
from hypercombiner.io.dicom.inputs import DicomInputs
from hypercombiner.io.dicom.pet import filter_pet_series
from hypercombiner.io.dicom.stack import SliceStack
from hypercombiner.io.dicom.suv import read_suv
from hypercombiner.io.errors import SelectionError
from hypercombiner.io.images import get_image_suffix, read_stored
from hypercombiner.quantitative.errors import FrameOfReferenceError
from hypercombiner.quantitative.pet import check_frames_of_reference, get_pet_crop_box

UNUSED_PET_NOTE = "The study contains PET, which was not used because it was not given as the PET input."


@dataclass(frozen=True)
class CaseFiles:
    """The inputs of one case. Paths may be strings."""

    dicom: Path | None = None
    """A DICOM study: a directory, a DICOMDIR, a zip archive or a multi-frame file."""
    images: Mapping[str, Path] = field(default_factory=dict)
    """An image file or one DICOM series for each modality. These take precedence over the study."""
    zones: Path | tuple[Path, Path] | None = None
    """A label map, or a mask of the peripheral zone and one of the transition zone."""
    values: Mapping[str, float] = field(default_factory=dict)
    """Clinical values, by their names in `CLINICAL_VALUES`."""
    evidence: Mapping[str, Path] = field(default_factory=dict)
    """The user's own probability maps, by rule input name."""
    ct: Path | None = None
    """The CT of a PET/CT, used to register the PET."""
    series: Mapping[str, int] = field(default_factory=dict)
    """DICOM series numbers by input name, which override the automatic selection."""
    study: int | None = None
    """Selects one of several studies in `dicom`, counting from 1 for the oldest."""

    def __post_init__(self) -> None:
        for name in ("dicom", "zones", "ct"):
            if isinstance(path := getattr(self, name), tuple):
                object.__setattr__(self, name, tuple(map(Path, path)))
            elif path is not None:
                object.__setattr__(self, name, Path(path))
        for name in ("images", "evidence"):
            object.__setattr__(self, name, {key: Path(path) for key, path in getattr(self, name).items()})

    def list_paths(self) -> list[tuple[str, Path]]:
        """Return every input path, with the name of its input."""
        zones = self.zones if isinstance(self.zones, tuple) else [self.zones]
        named = {"dicom": self.dicom, "ct": self.ct, **self.images, **self.evidence}
        return [(name, path) for name, path in (*named.items(), *(("zones", path) for path in zones)) if path]


def load_case(
    files: CaseFiles,
    *,
    pet_registered: bool = False,
    required_images: Collection[str] = (),
    trust_kinds: bool = False,
) -> Case:
    """Read and validate a case. Images keep their grids and intensities, except that PET is converted to SUV.

    Args:
        files: The inputs.
        pet_registered: Assume that PET is aligned with the MRI, whatever their frames of reference. Any CT is
            then ignored.
        required_images: Images that a model needs. Proton density is read, and DCE maps that are not among
            `files` are computed, only if they are listed here.
        trust_kinds: Assume that each MR image has the sequence type that it is given as.
    """
    if pet_registered:
        files = replace(files, ct=None, series={name: n for name, n in files.series.items() if name != "ct"})
    input_paths = {name: path for name, path in files.images.items() if name != PD or PD in required_images}
    input_paths |= {"ct": files.ct} if files.ct else {}
    dicom = DicomInputs(files.dicom, input_paths, files.series, files.study)
    stacks, notes = dicom.select_mri()
    if PD in required_images:
        pd_stacks, pd_notes = dicom.select_proton_density()
        stacks, notes = stacks | pd_stacks, notes + pd_notes
    stacks |= dicom.select_pet_and_ct()
    paths = {name: path for name in {*input_paths, *stacks} if (path := dicom.get_path(name))}
    _check_required_inputs(files, paths)
    if "pet" in paths:
        with add_error_context(paths["pet"]):
            notes += filter(None, [_check_pet_frame(stacks, paths, pet_registered)])
    elif filter_pet_series(dicom.study):
        notes.append(UNUSED_PET_NOTE)

    inputs = {name: _read_input(name, paths[name], stacks.get(name)) for name in MRI if name in paths}
    zones = {"zones": _read_zones(files.zones)} if files.zones else {}
    grid, values = next(iter((inputs | zones).values())).volume.grid, dict(files.values)
    if pet := stacks.get("pet"):
        pet = pet if "ct" in paths else pet.crop_slices(get_pet_crop_box(pet.grid, grid)[0])
        with add_error_context(paths["pet"]):
            suv = read_suv(pet, values)
        inputs["pet"] = replace(_create_dicom_input(suv.volumes["pet"], paths["pet"], pet), source=suv.source)
        notes, values = [*notes, *pet.notes, *suv.notes], suv.clinical_values | values
    for name in ("pet", "ct", PD, *DCE):
        if name in paths and name not in inputs:
            inputs[name] = _read_input(name, paths[name], stacks.get(name))
    if (names := [n for n in DCE if n in required_images and n not in paths]) and has_dce(dicom.study):
        with add_error_context(str(files.dicom)):
            dce = read_dce(dicom.study, grid)
        label, notes = f"{files.dicom} ({dce.source})", [*notes, *dce.notes]
        inputs |= {name: InputImage(dce.volumes[name], dce.source, label, name) for name in names}
    inputs |= {name: _read_input(name, path) for name, path in files.evidence.items()}
    return replace(assemble_case(inputs | zones, notes), values=values, trust_kinds=trust_kinds)


def read_image_file(path: Path) -> Volume:
    """Call `read_stored`, but explain a single DICOM file. Use it where a series is also a valid input."""
    if not get_image_suffix(path.name) and is_dicom(path):
        reason = "the path is a single DICOM file; give the directory of a series, or an image file"
        raise SelectionError(reason, problem="single_file", sources=(str(path),))
    return read_stored(path)


def _check_required_inputs(files: CaseFiles, names: Collection[str]) -> None:
    sources = (str(files.dicom),) if files.dicom else ()
    if not {*MODALITIES} & {*names}:
        reason = "the case has no axial T2W, DWI or ADC image; give at least one"
        raise MissingInputError(reason, name="t2w", option="t2w", sources=sources)
    if "t2w" not in names and not files.zones:
        reason = "the case has no axial T2W image to segment the gland on; give one, or a zone mask"
        raise MissingInputError(reason, name="t2w", option="zones", sources=sources)
    if "ct" in names and "pet" not in names:
        reason = "a CT is used only to register its PET, but no PET was given"
        raise MissingInputError(reason, name="pet", option="pet", sources=(str(files.ct or files.dicom),))


def _check_pet_frame(stacks: dict[str, SliceStack], names: Collection[str], registered: bool) -> str | None:
    """Require PET to share a frame of reference with any CT, or else with the MRI. Return any note."""
    frames = {name: stack.series.first_header.frame_of_reference for name, stack in stacks.items()}
    mri_name = next((name for name in MRI if name in names), "")
    pet_frame, ct_frame, mri_frame = (frames.get(name, "") for name in ("pet", "ct", mri_name))
    if "ct" not in names:
        return check_frames_of_reference(pet_frame, mri_frame, registered)
    if pet_frame and ct_frame and pet_frame != ct_frame:
        reason = "the PET and the CT have different frames of reference; give the CT of this PET/CT"
        raise FrameOfReferenceError(reason, option="ct")
    return None


def _read_zones(paths: Path | tuple[Path, Path]) -> InputImage:
    """Read a label map, or combine two masks on the grid of the first. The second wins where they overlap."""
    if isinstance(paths, Path):
        return _read_input("zones", paths)
    peripheral, transition = (_read_input("zones", path) for path in paths)
    grid = peripheral.volume.grid
    masks = [transition.volume.resample_labels(grid).array > 0, peripheral.volume.array > 0]
    return replace(
        peripheral, volume=Volume(np.select(masks, [TRANSITION, PERIPHERAL]).astype(np.uint8), grid)
    )


def _read_input(name: str, path: Path, stack: SliceStack | None = None) -> InputImage:
    if stack:
        with add_error_context(path):
            return _create_dicom_input(stack.read_volume(), path, stack)
    # Any other file name could identify the patient.
    source = path.name if path.name.lower() == name + get_image_suffix(path.name) else "an image file"
    return InputImage(read_image_file(path), source, str(path), path.resolve())


def _create_dicom_input(volume: Volume, path: Path, stack: SliceStack) -> InputImage:
    header, is_computed = stack.slices[0], isinstance(stack, ComputedStack)
    identity = header.series_uid, header.image_type, is_computed and str(stack)
    b_value = (stack.b_value or header.b_value) if is_computed else None
    return InputImage(volume, str(stack), f"{path} ({stack.series})", identity, stack.slices, b_value)
