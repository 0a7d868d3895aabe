"""Exports of a simulated study with edge cases, read back by dcmqi, plastimatch, DCMTK and dicom3tools."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from hypercombiner.data.volume import Volume
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.reporting.export import EXPORT_FORMATS, require_exportable
from hypercombiner.reporting.export.source import ExportSourceError
from hypercombiner.reporting.results import write_results
from support.dicom_export import (
    DROPPED_IDENTIFIERS,
    INHERITED_IDENTIFIERS,
    SHAPE,
    SPACING,
    UID_ROOT,
    list_validation_errors,
    make_synthetic_result,
    run_program,
    write_series,
)
from support.geometry import make_axial_volume, move_volume, reorder_axes

LAYOUTS = {  # The axis order, the axis flips, and the number of frames per file.
    "oblique": ((0, 1, 2), (False, False, False), 0),
    "mirrored and transposed": ((0, 2, 1), (True, True, False), 0),
    "enhanced, in three files": ((0, 1, 2), (True, False, False), 3),
}
EXPECTED_FILES = {
    "zones.seg.dcm": "seg",
    "lesions.seg.dcm": "seg",
    "measurements.sr.dcm": "sr",
    "contours.rtstruct.dcm": "rtstruct",
    "probability.pmap.dcm": "pmap",
}


def make_oblique_volume(array):
    return move_volume(make_axial_volume(array, SPACING), (14, -6, 9), (-70, 20, 35))


def load_dicom_case(directory, layout="oblique", edit=None):
    order, flips, frames = LAYOUTS[layout]
    image = reorder_axes(make_oblique_volume(np.random.default_rng(1).integers(50, 500, SHAPE)), order, flips)
    write_series(directory, image, frames=frames, edit=edit)
    return load_case(CaseFiles(images={"t2w": directory}, values={"psa": 6.5}))


def export_result(directory, case, result):
    report = write_results(case, result, directory / "out", EXPORT_FORMATS)
    labels, zones = (
        make_oblique_volume(v.embed(case.grid.to_canonical()).array) for v in get_label_maps(result)
    )
    return SimpleNamespace(
        directory=directory,
        out=directory / "out",
        case=case,
        result=result,
        report=report,
        labels=labels,
        zones=zones,
    )


def expect_source_error(problem, keyword=None):
    return pytest.raises(ExportSourceError, check=lambda e: (e.problem, e.keyword) == (problem, keyword))


def get_label_maps(result):
    return result.region.paint(result.labels), result.region.zones


@pytest.fixture(scope="module", params=LAYOUTS)
def export(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    case = load_dicom_case(directory / "in", request.param)
    pet = make_oblique_volume(np.linspace(1, 9, np.prod(SHAPE), dtype=np.float32).reshape(SHAPE))
    case = replace(
        case, images={**case.images, "adc": make_oblique_volume(1000 + 50 * pet.array), "pet": pet}
    )
    return export_result(directory, case, make_synthetic_result(case.grid, names=("t2w", "adc", "pet")))


def read_on_grid(path, expected):
    """Read an image and resample it to the grid of `expected`, using only SimpleITK."""
    image, target = sitk.ReadImage(path), expected.to_sitk()
    centre = image.TransformPhysicalPointToContinuousIndex(target.GetOrigin())
    assert centre == pytest.approx(np.rint(centre), abs=0.01)
    return sitk.GetArrayFromImage(sitk.Resample(image, target, interpolator=sitk.sitkNearestNeighbor))


def get_expected_masks(export):
    zones, labels = export.zones.array, export.labels.array
    anatomy = {"Prostate": zones > 0, "Peripheral zone": zones == 1, "Transition zone": zones == 2}
    return anatomy, {f"Lesion {label}": labels == label for label in range(1, labels.max() + 1)}


def assert_segmentations_round_trip(export, directory):
    for name, masks in zip(["zones", "lesions"], get_expected_masks(export), strict=True):
        arguments = [
            "--inputDICOM",
            export.out / f"{name}.seg.dcm",
            "--outputDirectory",
            directory,
            "-p",
            name,
        ]
        run_program("segimage2itkimage", *arguments)
        segments = json.loads((directory / f"{name}-meta.json").read_text())["segmentAttributes"]
        assert [segment["SegmentLabel"] for (segment,) in segments] == list(masks)
        for number, mask in enumerate(masks.values(), start=1):
            assert np.array_equal(read_on_grid(directory / f"{name}-{number}.nrrd", export.zones) > 0, mask)


def assert_contours_round_trip(export, directory, *options):
    # plastimatch rasterises the contours on the grid of the --fixed image.
    sitk.WriteImage(export.case.images["t2w"].to_sitk(), directory / "t2w.nrrd")
    arguments = ["--input", export.out / "contours.rtstruct.dcm", "--fixed", directory / "t2w.nrrd"]
    run_program("plastimatch", "convert", *arguments, "--output-prefix", directory / "rt", *options)
    anatomy, lesions = get_expected_masks(export)
    paths = {path.stem.replace("_", " "): path for path in (directory / "rt").iterdir()}
    assert paths.keys() == (anatomy | lesions).keys()
    for name, mask in (anatomy | lesions).items():
        assert np.array_equal(read_on_grid(paths[name], export.zones) > 0, mask), name


def test_the_study_has_the_intended_edge_cases(export):
    assert np.bincount(export.labels.array.ravel())[1:].tolist() == [3 * 63 - 9, 4, 1, 1]
    assert export.report["exports"] == EXPECTED_FILES
    assert EXPECTED_FILES.keys() <= export.report["files"].keys()


def test_dciodvfy_reports_no_errors(export):
    assert {name: list_validation_errors(export.out / name) for name in EXPECTED_FILES} == {
        name: [] for name in EXPECTED_FILES
    }


def test_segmentations_round_trip_exactly(export, tmp_path):
    assert_segmentations_round_trip(export, tmp_path)


@pytest.mark.parametrize("options", [[], ["--xor-contours"]], ids=["contours add", "contours cancel"])
def test_contours_round_trip_exactly(export, tmp_path, options):
    assert_contours_round_trip(export, tmp_path, *options)


def test_the_parametric_map_round_trips_exactly(export, tmp_path):
    run_program(
        "paramap2itkimage", "--inputDICOM", export.out / "probability.pmap.dcm", "--outputDirectory", tmp_path
    )
    expected = make_oblique_volume(
        export.result.region.paint(export.result.probability).embed(export.case.grid.to_canonical()).array
    )
    assert np.array_equal(read_on_grid(tmp_path / "pmap.nrrd", expected), expected.array)
    pytest.importorskip("highdicom", "0.28", reason="highdicom reads float pixels from 0.28")
    # dcmqi uses the order of the frames, and highdicom their positions.
    volume = highdicom.imread(export.out / "probability.pmap.dcm").get_volume(dtype=np.float32)
    positions = volume.map_indices_to_reference(np.argwhere(np.ones(volume.shape)))
    assert np.array_equal(
        volume.array.ravel(), expected.array[tuple(expected.grid.to_indices(positions).round().astype(int).T)]
    )


def test_measurements_round_trip_and_reference_their_segments(export, tmp_path):
    arguments = ["--inputDICOM", export.out / "measurements.sr.dcm", "--outputMetadata", tmp_path / "sr.json"]
    run_program("tid1500reader", *arguments)
    groups = {
        g["TrackingIdentifier"]: g for g in json.loads((tmp_path / "sr.json").read_text())["Measurements"]
    }

    def get_measurements(name):
        return {
            (
                item["quantity"]["CodeValue"],
                item.get("derivationModifier", {}).get("CodeMeaning"),
                item["units"]["CodeValue"],
            ): float(item["value"])
            for item in groups[name]["measurementItems"]
        }

    voxel_ml = np.prod(SPACING) / 1000
    for file, masks in zip(["zones", "lesions"], get_expected_masks(export), strict=True):
        segmentation = pydicom.dcmread(export.out / f"{file}.seg.dcm")
        for segment, (name, mask) in zip(segmentation.SegmentSequence, masks.items(), strict=True):
            assert groups[name]["segmentationSOPInstanceUID"] == segmentation.SOPInstanceUID
            assert groups[name]["ReferencedSegment"] == segment.SegmentNumber
            assert groups[name]["TrackingUniqueIdentifier"] == segment.TrackingUID
            assert get_measurements(name)["118565006", None, "mL"] == pytest.approx(
                mask.sum() * voxel_ml, abs=5e-4
            )
    density = 6.5 / (np.count_nonzero(export.zones.array) * voxel_ml)
    assert get_measurements("Prostate")["15325-4", None, "ng/mL2"] == pytest.approx(density, abs=5e-4)
    suv = export.case.images["pet"].array[export.labels.array == 1]
    assert get_measurements("Lesion 1")["126401", "Maximum", "g/ml{SUVbw}"] == pytest.approx(
        suv.max(), abs=1e-3
    )
    assert get_measurements("Lesion 1")["113041", "Mean", "um2/s"] == pytest.approx(
        1000 + 50 * suv.mean(), abs=0.01
    )
    assert re.match("Left postero.* middle peripheral", groups["Lesion 1"]["FindingSite"]["CodeMeaning"])


def test_dcmtk_accepts_the_reports_structure_and_text(export):
    text = run_program("dsrdump", "+Pl", "+Pt", export.out / "measurements.sr.dcm")
    assert not [line for line in text.splitlines() if re.match("[EWF]: ", line) and "VR checker" not in line]
    for expected in ["TID 1500", "UNVERIFIED", "not a medical device", "5° and 2 µm", "Zqxé"]:
        assert expected in text


def test_each_object_is_labelled_as_research_and_belongs_to_the_source_study(export):
    objects = {name: pydicom.dcmread(export.out / name) for name in EXPECTED_FILES}
    for name, dataset in objects.items():
        assert dataset.SeriesDescription.startswith("RESEARCH, NOT FOR DIAGNOSIS")
        assert dataset.ContentQualification == "RESEARCH"
        assert {keyword: dataset.get(keyword) for keyword in INHERITED_IDENTIFIERS} == INHERITED_IDENTIFIERS
        assert dataset.StudyInstanceUID == f"{UID_ROOT}.100"
        assert dataset.get("FrameOfReferenceUID") == (
            None if EXPECTED_FILES[name] == "sr" else f"{UID_ROOT}.101"
        )
        assert all("jjy" in value.lower() for value in DROPPED_IDENTIFIERS.values())
        assert b"jjy" not in (export.out / name).read_bytes().lower()
    assert len({dataset.SeriesInstanceUID for dataset in objects.values()}) == len(EXPECTED_FILES)
    assert objects["contours.rtstruct.dcm"].ApprovalStatus == "UNAPPROVED"


def test_each_frame_and_contour_references_its_source_slice(export):
    sources = {d.SOPInstanceUID: d for d in map(pydicom.dcmread, (export.directory / "in").iterdir())}
    normal = export.zones.grid.affine[:3, 0] / SPACING[0]

    def get_position(referenced):
        source = sources[referenced.ReferencedSOPInstanceUID]
        assert referenced.ReferencedSOPClassUID == source.SOPClassUID
        if "PerFrameFunctionalGroupsSequence" in source:
            (source,) = source.PerFrameFunctionalGroupsSequence[referenced.ReferencedFrameNumber - 1][
                0x00209113
            ]
        return source.ImagePositionPatient

    objects = {name: pydicom.dcmread(export.out / name) for name in EXPECTED_FILES}
    known = {*sources, f"{UID_ROOT}.100", *(dataset.SOPInstanceUID for dataset in objects.values())}
    for dataset in objects.values():
        referenced = {item.value for item in dataset.iterall() if item.keyword == "ReferencedSOPInstanceUID"}
        assert sources.keys() <= referenced <= known
        for frame in dataset.get("PerFrameFunctionalGroupsSequence", []):
            (image,) = frame.DerivationImageSequence[0].SourceImageSequence
            assert frame.PlanePositionSequence[0].ImagePositionPatient == get_position(image)
        for contour in (
            item for roi in dataset.get("ROIContourSequence", []) for item in roi.ContourSequence
        ):
            points = np.reshape(contour.ContourData, (-1, 3)) - get_position(contour.ContourImageSequence[0])
            assert points @ normal == pytest.approx(0, abs=1e-4)


def test_a_negative_result_is_reported_and_the_anatomy_is_still_exported(tmp_path):
    case = load_dicom_case(tmp_path / "in")
    export_result(tmp_path, case, make_synthetic_result(case.grid))
    export = export_result(tmp_path, case, make_synthetic_result(case.grid, threshold=0.99))
    names = {path.name for path in export.out.glob("*.dcm")}
    assert names == EXPECTED_FILES.keys() - {"lesions.seg.dcm"}  # The previous run's file was deleted.
    assert not [error for name in names for error in list_validation_errors(export.out / name)]
    assert "Lesions: none detected" in run_program("dsrdump", "+Pl", export.out / "measurements.sr.dcm")
    assert_contours_round_trip(export, tmp_path)


def test_edited_contours_are_exported_and_labelled_as_edited(tmp_path):
    case = load_dicom_case(tmp_path / "in", "mirrored and transposed")
    drawn = np.zeros(SHAPE, np.uint8)
    drawn[4, 20:24, 20:24], drawn[4, 20:24, 24:26] = 1, 2  # They touch.
    drawn[0, :3, :2] = drawn[-1, -1, -1] = 1  # In the image's corners.
    export = export_result(
        tmp_path,
        case,
        make_synthetic_result(case.grid).with_outlines(Volume(drawn, case.grid.to_canonical())),
    )
    assert np.array_equal(export.labels.array > 0, drawn > 0)
    assert_segmentations_round_trip(export, tmp_path)
    assert_contours_round_trip(export, tmp_path)
    assert not [error for name in EXPECTED_FILES for error in list_validation_errors(export.out / name)]
    lesions, zones = (pydicom.dcmread(export.out / f"{name}.seg.dcm") for name in ("lesions", "zones"))
    assert [segment.SegmentAlgorithmType for segment in lesions.SegmentSequence] == ["SEMIAUTOMATIC"] * 4
    assert zones.SegmentSequence[0].SegmentAlgorithmType == "AUTOMATIC"
    assert "edited manually" in run_program("dsrdump", "+Pl", export.out / "measurements.sr.dcm")


def test_nonstandard_source_attributes_are_inherited_without_warnings(tmp_path, recwarn):
    def edit_dataset(dataset, index):
        del dataset.StudyID, dataset.AccessionNumber, dataset.ReferringPhysicianName, dataset.SliceThickness
        dataset.SpecificCharacterSet = ["", "ISO 2022 IR 87"]
        dataset.PatientName, dataset.PatientSex = "Yamada^Tarou=山田^太郎", "U"
        dataset.PatientBirthDate = "00000000"
        dataset.ImageOrientationPatient[0] = round(dataset.ImageOrientationPatient[0] + 1e-7 * index, 8)

    case = load_dicom_case(tmp_path / "in", edit=edit_dataset)
    recwarn.clear()
    export = export_result(tmp_path, case, make_synthetic_result(case.grid))
    # highdicom leaves an SQLite connection for the garbage collector, which reports a ResourceWarning.
    assert not [str(warning.message) for warning in recwarn if warning.category is not ResourceWarning]
    for dataset in (pydicom.dcmread(export.out / name) for name in EXPECTED_FILES):
        assert (dataset.PatientName, dataset.AccessionNumber) == ("Yamada^Tarou=山田^太郎", "")
    assert_segmentations_round_trip(export, tmp_path)


@pytest.mark.parametrize(
    ("edit", "problem", "keyword"),
    [
        (lambda dataset, _: delattr(dataset, "FrameOfReferenceUID"), "missing_uid", "FrameOfReferenceUID"),
        (
            lambda dataset, _: setattr(dataset, "SOPInstanceUID", "1.2.3"),
            "inconsistent_uid",
            "SOPInstanceUID",
        ),
        (
            lambda dataset, k: setattr(dataset, "FrameOfReferenceUID", f"1.{k}"),
            "inconsistent_uid",
            "FrameOfReferenceUID",
        ),
    ],
)
def test_files_with_invalid_uids_are_rejected(tmp_path, edit, problem, keyword):
    case = load_dicom_case(tmp_path / "in", edit=edit)
    require_exportable(case, [])
    with expect_source_error(problem, keyword):
        require_exportable(case, ["seg"])
    with expect_source_error(problem, keyword):
        write_results(case, make_synthetic_result(case.grid), tmp_path / "out", ["rtstruct"])
    assert not (tmp_path / "out").exists()


def test_a_moved_or_cropped_image_is_rejected_but_a_reordered_one_is_not(tmp_path):
    case = load_dicom_case(tmp_path / "in")
    t2w = case.images["t2w"]
    one_slice, cropped = t2w.grid.affine[:3, 0], t2w.crop(np.s_[0:9, 0:60, 0:53])
    for image in [
        move_volume(t2w, shift=(0.3, 0, 0)),
        move_volume(t2w, shift=one_slice),
        move_volume(t2w, (0, 0, 1)),
        cropped,
    ]:
        with expect_source_error("resampled"):
            require_exportable(replace(case, images={"t2w": image}), ["seg"])
    case = replace(
        case, images={"t2w": reorder_axes(t2w, (0, 1, 2), (True, True, False))}, headers=case.headers[::-1]
    )
    assert_segmentations_round_trip(export_result(tmp_path, case, make_synthetic_result(case.grid)), tmp_path)


def test_files_that_were_replaced_after_loading_are_rejected(tmp_path):
    case = load_dicom_case(tmp_path / "in")
    other = load_dicom_case(
        tmp_path / "in", edit=lambda dataset, _: setattr(dataset, "SeriesInstanceUID", "1.2.3")
    )
    with expect_source_error("changed"):
        require_exportable(case, ["seg"])
    (tmp_path / "in" / "03.dcm").write_bytes(b"no longer DICOM")
    with expect_source_error("changed"):
        require_exportable(other, ["seg"])
