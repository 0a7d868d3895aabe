from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from hypercombiner.alignment.transform import Transform
from hypercombiner.data.case import Case
from hypercombiner.data.volume import Volume
from hypercombiner.postprocessing.intensities import measure_adc, measure_suv
from hypercombiner.reporting.json_report import build_report
from hypercombiner.reporting.results import write_results
from support.dicom_export import SHAPE, SPACING, make_synthetic_result
from support.geometry import LAYOUTS, make_axial_volume, move_volume, reorder_axes

T2W = move_volume(make_axial_volume(np.ones(SHAPE), SPACING), (10, 0, 4))
RESULT = make_synthetic_result(T2W.grid, names=("t2w", "adc", "pet"))


def make_coarse_image(low, high):
    """Return uniform noise from `low` to `high` on a coarse grid that differs from the T2W's."""
    values = np.random.default_rng(2).uniform(low, high, (16, 40, 40)).astype(np.float32)
    return move_volume(make_axial_volume(values, (3.5, 2, 2)), (3, 2, 0), (-15, -15, -8))


def make_case(**images):
    return Case({"t2w": T2W, **images})


def sample_with_simpleitk(image, label):
    labels = RESULT.region.paint(RESULT.labels).to_sitk()
    values = sitk.Resample(image.to_sitk(), labels, interpolator=sitk.sitkNearestNeighbor)
    return sitk.GetArrayFromImage(values)[sitk.GetArrayFromImage(labels) == label]


@pytest.mark.parametrize(("unit", "layout"), [(1, 0), (1e-3, 13), (1e-6, 37)])
def test_statistics_use_uninterpolated_voxels_in_fixed_units(unit, layout):
    adc, pet = make_coarse_image(600, 1800), make_coarse_image(0.5, 20)
    stored = {"adc": Volume(adc.array * unit, adc.grid), "pet": pet}
    case = make_case(**{name: reorder_axes(image, *LAYOUTS[layout]) for name, image in stored.items()})
    for lesion in build_report(case, RESULT)["lesions"]:
        adc_values, suv_values = (
            sample_with_simpleitk(adc, lesion["label"]),
            sample_with_simpleitk(pet, lesion["label"]),
        )
        expected = {
            "mean": adc_values.mean(),
            "median": np.median(adc_values),
            "p10": np.quantile(adc_values, 0.1),
            "min": adc_values.min(),
        }
        assert lesion["adc"] == pytest.approx(expected, abs=0.01)
        assert lesion["suv"] == pytest.approx(
            {"max": suv_values.max(), "mean": suv_values.mean(), "median": np.median(suv_values)}, abs=1e-3
        )


def test_missing_data_never_count_as_low_values():
    adc = np.full(SHAPE, 1200.0)
    adc[:, 20:30, 10:22] = 0  # A scanner's noise mask covers all of lesion 2.
    adc[5, 44, 40] = 0  # One voxel whose fit failed.
    undefined = np.zeros(SHAPE, bool)
    undefined[3, 40, 36:43], adc[3, 40, 36:43] = True, 0
    cropped = Volume(adc, T2W.grid).crop(np.s_[2:9, 0:61, 0:53])  # This excludes the slice of lesion 3.
    case = replace(make_case(adc=cropped), undefined={"adc": Volume(undefined, T2W.grid)})
    assert {label: statistics["min"] for label, statistics in measure_adc(case, RESULT).items()} == {
        1: 1200,
        4: 1200,
    }


def test_an_image_that_is_absent_unusable_or_in_an_unknown_unit_gives_no_statistics():
    t2w_only = make_synthetic_result(T2W.grid)
    assert not measure_suv(make_case(pet=make_coarse_image(1e3, 1e4)), t2w_only)
    assert not measure_adc(make_case(adc=make_coarse_image(600, 1800)), t2w_only)
    assert not measure_adc(make_case(adc=make_coarse_image(20, 40)), RESULT)
    report = build_report(make_case(), t2w_only)
    assert report["psa_ng_ml"] is report["psa_density_ng_ml2"] is report["lesions"][0]["adc"] is None


@pytest.mark.parametrize("psa", [0, 7.3])
def test_psa_density_is_psa_over_the_gland_volume(psa):
    report = build_report(replace(make_case(), values={"psa": psa}), RESULT)
    gland_ml = np.count_nonzero(RESULT.region.zones.array) * np.prod(SPACING) / 1000
    assert report["psa_density_ng_ml2"] == pytest.approx(psa / gland_ml, abs=5e-4)


def test_a_registered_image_is_measured_at_its_registered_position(tmp_path):
    adc = make_coarse_image(600, 1800)
    note = "The offset is 6 mm. It was corrected."
    move = {
        "method": "rigid",
        "by": ["t2w", "adc"],
        "transform": Transform.from_translation([6, 0, 0]).to_json(),
    }
    alignment = {"offset_mm": 6, "matters": False, "moved": {"adc": move}, "lost": {}, "words": [note]}
    result = replace(RESULT, provenance=replace(RESULT.provenance, alignment=alignment, notes=(note,)))
    report = write_results(make_case(adc=move_volume(adc, shift=(6, 0, 0))), result, tmp_path)
    assert report["lesions"][0]["adc"]["mean"] == pytest.approx(
        sample_with_simpleitk(adc, 1).mean(), abs=0.01
    )
    assert report["alignment"] == alignment
    assert (tmp_path / "report.html").read_text("utf-8").count(note) == 1
