"""An image that is given as the wrong sequence type is rejected, whatever its units."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from hypercombiner.data.case import Case
from hypercombiner.data.checks import SequenceTypeError, UnusableImageError
from hypercombiner.data.modalities import MRI
from hypercombiner.data.volume import Volume
from hypercombiner.inference.evidence import Evidence
from hypercombiner.inference.sources.radiomics import RadiomicsSource
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.images import read_image, write_image
from hypercombiner.quality.sequence_check import SequenceCheck
from hypercombiner.radiomics.model import load_radiomics_model
from hypercombiner.rules import preset
from support.cli import read_report, run_cli, run_successfully
from support.geometry import LAYOUTS, reorder_axes
from support.tiny_models import TINY_RADIOMICS


def scale_image(image, factor):
    return Volume(image.array * np.float32(factor), image.grid)


def list_accepted_types(image, zones):
    check, accepted = SequenceCheck(zones.to_canonical()), []
    for modality in MRI:
        with suppress(SequenceTypeError):
            check.require_sequence_type(modality, image)
            accepted.append(modality)
    return accepted


@pytest.fixture
def load_study(study, real_data):
    """Return a function from a study's number to its images and zones."""
    return lambda number: (
        load_case(CaseFiles(study(number))).images,
        read_image(real_data / f"studies/labels/ProstateX-{number}_zones.nii.gz"),
    )


@pytest.mark.parametrize("name", MRI)
@pytest.mark.parametrize("factor", [1e-6, 100])
def test_a_simulated_image_is_accepted_only_as_its_own_type(phantom, name, factor):
    image = reorder_axes(scale_image(phantom.case.images[name], factor), *LAYOUTS[31])
    assert list_accepted_types(image, phantom.zones) == [name]


@pytest.mark.parametrize("number", ["0003", "0008"])
def test_an_image_that_set_the_thresholds_is_accepted_only_as_its_own_type(load_study, number):
    images, zones = load_study(number)
    assert [list_accepted_types(images[name], zones) for name in MRI] == [[name] for name in MRI]


@pytest.mark.parametrize("number", ["0000", "0004", "0005"])
def test_a_held_out_study_is_accepted_but_not_with_dwi_and_adc_swapped(load_study, number):
    images, zones = load_study(number)
    accepted = {name: list_accepted_types(images[name], zones) for name in MRI}
    assert all(name in accepted[name] for name in MRI)
    assert "dwi" not in accepted["adc"]


@pytest.mark.parametrize("name", MRI)
def test_an_image_that_is_masked_to_the_gland_is_accepted(phantom, name):
    image = phantom.case.images[name]
    gland = phantom.zones.resample(image.grid).array > 0
    for background in (0, np.nan):
        masked = Volume(np.where(gland, image.array, background), image.grid)
        assert name in list_accepted_types(masked, phantom.zones)


def test_adc_is_accepted_with_diffuse_tumour_and_an_empty_bladder(load_study):
    images, zones = load_study("0008")
    adc = images["adc"]
    gland, without_urine = zones.resample(adc.grid).array > 0.5, np.where(adc.array > 1800, 1300, adc.array)
    image = Volume(np.where(gland, 0.6 * adc.array, without_urine), adc.grid)
    assert "adc" in list_accepted_types(image, zones)


def test_padding_is_not_mistaken_for_dark_fat(phantom):
    t2w = phantom.case.images["t2w"]
    zones = phantom.zones.resample_labels(t2w.grid)
    clipped = np.minimum(t2w.array, 1.2 * np.median(t2w.array[zones.array > 0]))
    cropped = Volume(clipped, t2w.grid).crop(zones.get_bounding_box(6))
    assert "t2w" in list_accepted_types(cropped, zones)
    assert "t2w" in list_accepted_types(cropped.embed(t2w.grid), zones)


def test_a_homogeneous_segmentation_is_not_a_gland(phantom):
    check, t2w = SequenceCheck(phantom.zones), phantom.case.images["t2w"]
    check.require_gland(t2w)
    with pytest.raises(UnusableImageError) as raised:
        check.require_gland(Volume(np.where(phantom.zones.array, 400, t2w.array), t2w.grid))
    assert raised.value.problem == "no_gland"


@pytest.mark.parametrize("command", ["segment", "batch"])
def test_trust_kinds_turns_the_error_into_a_note(phantom, tmp_path, command):
    (case_directory := tmp_path / "cohort/one").mkdir(parents=True)
    write_image(phantom.case.images["adc"], dwi_path := case_directory / "dwi.nii")
    write_image(phantom.zones, zones_path := case_directory / "zones.nii")
    inputs = ["--dwi", dwi_path, "--zones", zones_path] if command == "segment" else [case_directory.parent]
    arguments = [command, *inputs, "--out", tmp_path / "out"]
    rejected = run_cli(*arguments)
    assert rejected.status != 0
    assert "--trust-kinds" in rejected.stdout + rejected.stderr
    run_successfully(*arguments, "--trust-kinds")
    (report_path,) = (tmp_path / "out").rglob("report.json")
    assert any(
        "user confirmed" in note and "high-b DWI" in note for note in read_report(report_path.parent)["notes"]
    )


def test_trust_kinds_also_applies_to_the_t2w_that_is_segmented(phantom, models, monkeypatch):
    monkeypatch.setattr("hypercombiner.quality.sequence_check.DARK_PELVIS", np.inf)
    case = Case({"t2w": phantom.case.images["t2w"]})
    with pytest.raises(SequenceTypeError) as raised:
        Evidence.gather(case, models)
    assert (raised.value.modality, raised.value.option) == ("t2w", "trust_kinds")
    notes = Evidence.gather(replace(case, trust_kinds=True), models).provenance.notes
    assert sum("user confirmed" in note for note in notes) == 1


@pytest.mark.parametrize(
    ("stated", "actual", "factor"),
    [("dwi", "adc", 1), ("dwi", "adc", 1e-6), ("dwi", "t2w", 1), ("adc", "dwi", 100), ("adc", "t2w", 5)],
)
def test_a_single_wrong_image_rejects_the_rules_that_use_it(phantom, models, stated, actual, factor):
    evidence = Evidence.gather(
        Case({stated: scale_image(phantom.case.images[actual], factor)}, phantom.zones), models
    )
    with pytest.raises(SequenceTypeError) as raised:
        evidence.under(preset("pirads", [stated]))
    assert (raised.value.modality, raised.value.sources) == (stated, (stated.upper(),))


def test_a_wrong_image_rejects_radiomics_but_not_a_rule_that_ignores_it(phantom, models):
    adc = phantom.case.images["adc"]
    evidence = Evidence.gather(Case({"t2w": adc, "adc": adc}, phantom.zones), models)
    assert evidence.under(preset("pirads", ["adc"])).lesions
    with pytest.raises(SequenceTypeError) as raised:
        evidence.with_source(RadiomicsSource(load_radiomics_model(TINY_RADIOMICS)))
    assert raised.value.modality == "t2w"
