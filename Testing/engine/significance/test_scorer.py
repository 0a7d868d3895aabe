from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import rankdata

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import MRI
from hypercombiner.data.phantom import LESIONS
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import InputError
from hypercombiner.inference.runner import Runner
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.images import read_image
from hypercombiner.models.files import WEIGHTS_DIRECTORY, ModelFileError
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import save_model
from hypercombiner.networks.classifiers import ClassifierConfig
from hypercombiner.rules import preset
from hypercombiner.significance import BUNDLED_CLASSIFIERS
from hypercombiner.significance.model import Ensemble, build_member, load_classifier
from hypercombiner.significance.patches import PatchExtractor
from hypercombiner.significance.ranks import compute_ranks
from hypercombiner.significance.scorer import OUTSIDE_GLAND_NOTE, OVERFLOW_NOTE, SignificanceScorer
from hypercombiner.significance.scores import find_scoring_points
from hypercombiner_training.significance.findings import read_patch_file
from support.cli import read_report, run_rejected, run_successfully
from support.geometry import LAYOUTS, reorder_axes
from support.model_fuzzing import with_edited_card
from support.tiny_cohort import make_case
from support.tiny_models import TINY_MODELS, TINY_SIGNIFICANCE

TUMOURS = [centre for centre, _ in LESIONS.values()]
HEALTHY = (-15, 12, 0)


@pytest.fixture(scope="module")
def network_classifier_path(tmp_path_factory):
    """Return the file of a small CRF-XmasNet with random weights."""
    torch.manual_seed(0)
    member = ClassifierConfig(architecture="CRF-XmasNet", width=0.125)
    update = {"name": "Random CRF-XmasNet", "members": (member,), "calibration": (1, 0)}
    card = load_classifier(TINY_SIGNIFICANCE).card.model_copy(update=update)
    path = tmp_path_factory.mktemp("classifier") / "network.safetensors"
    save_model(card, Ensemble([build_member(member, card.patches)], card.calibration), path)
    return path


@pytest.fixture(params=["contrast", "network"])
def classifier_path(request, network_classifier_path):
    return TINY_SIGNIFICANCE if request.param == "contrast" else network_classifier_path


@pytest.fixture(scope="module")
def region(phantom):
    return Region.from_zones(phantom.zones, 4)


@pytest.fixture(scope="module")
def score_points(phantom, region):
    """Return a function that scores points of the phantom, with images replaced, or removed by None."""

    def score_phantom(points, classifier=TINY_SIGNIFICANCE, **replacements):
        images = {name: image for name, image in {**phantom.case.images, **replacements}.items() if image}
        case = replace(phantom.case, images=images)
        return SignificanceScorer(load_classifier(classifier), case, region, {}).score_points(points)

    return score_phantom


def get_values(scores):
    return [score.value for score in scores]


def crop_and_resample(images, centre, side_mm, pixel_mm):
    crops = {n: v.crop(v.grid.get_window(centre, (60, side_mm, side_mm))) for n, v in images.items()}
    return {
        name: crop.resample(crop.grid.with_spacing((3, pixel_mm, pixel_mm))) for name, crop in crops.items()
    }


@given(st.lists(st.integers(0, 5), min_size=12, max_size=12))
def test_ranks_agree_with_scipy(numbers):
    ranks = compute_ranks(torch.tensor(numbers, dtype=torch.float32).view(3, 4), torch.ones(1))
    assert ranks.flatten().numpy() == pytest.approx((rankdata(numbers) - 0.5) / 12)


def test_tumours_score_higher_than_healthy_tissue(score_points):
    *tumours, healthy = get_values(score_points([*TUMOURS, HEALTHY]))
    assert min(tumours) > 0.4 > 0.1 > healthy


def test_units_and_axis_order_change_nothing(score_points, phantom, classifier_path):
    transforms = {"t2w": np.sqrt, "dwi": lambda array: array * 64.0, "adc": lambda array: array / 1024}
    images = {
        name: reorder_axes(Volume(transforms[name](image.array), image.grid), *LAYOUTS[37])
        for name, image in phantom.case.images.items()
    }
    points = [(15.2, 10.4, 0.3), (-8.3, -11.2, 3)]
    expected = get_values(score_points(points, classifier_path))
    assert get_values(score_points(points, classifier_path, **images)) == pytest.approx(expected, abs=1e-4)


def test_the_score_is_left_right_symmetric(score_points, phantom):
    flip, images = np.diag([-1, 1, 1, 1]), phantom.case.images
    mirrored = {n: Volume(v.array, Grid(v.grid.shape, flip @ v.grid.affine)) for n, v in images.items()}
    (left,), (right,) = score_points([(15.2, 10.4, 0)]), score_points([(-15.2, 10.4, 0)], **mirrored)
    assert right.value == pytest.approx(left.value, abs=0.005)


@settings(max_examples=8)
@given(st.floats(72, 120), st.floats(0.5, 1.2))
def test_a_cropped_and_resampled_copy_scores_the_same(score_points, phantom, side_mm, pixel_mm):
    images, points = crop_and_resample(phantom.case.images, (0, 0, 0), side_mm, pixel_mm), [*TUMOURS, HEALTHY]
    expected = get_values(score_points(points))
    assert get_values(score_points(points, **images)) == pytest.approx(expected, abs=0.05)


def test_a_point_that_cannot_be_scored_has_the_reason_as_its_note(score_points, phantom, region):
    adc, dwi = phantom.case.images["adc"], phantom.case.images["dwi"]
    positions = dwi.grid.to_positions(np.moveaxis(np.indices(dwi.grid.shape), 0, -1))
    blank_at_point = np.where(np.linalg.norm(positions - TUMOURS[0], axis=-1) < 8, 0, dwi.array)
    config = load_classifier(TINY_SIGNIFICANCE).card.patches
    for source, problem, replacements in [
        ("DWI", "blank", {"dwi": Volume(0 * dwi.array, dwi.grid)}),
        ("DWI", "blank", {"dwi": Volume(blank_at_point, dwi.grid)}),
        ("ADC", "values", {"adc": dwi, "dwi": adc}),
        ("ADC", "coverage", {"adc": adc.crop(adc.grid.get_window((-20, 0, 0), (60, 60, 40)))}),
        ("ADC", "coverage", {"adc": adc.crop(adc.grid.get_window((-14, 0, 0), (60, 60, 60)))}),
    ]:
        with pytest.raises(InputError) as raised:
            PatchExtractor(Case({**phantom.case.images, **replacements}), region.zones, config)(TUMOURS[0])
        assert (raised.value.sources, raised.value.problem) == ((source,), problem)
        (score,) = score_points(TUMOURS[:1], **replacements)
        assert (score.value, score.note) == (None, f"{raised.value}.")
    (score,) = score_points(TUMOURS[:1], adc=None, dwi=None)
    assert (score.value, score.note) == (None, "The classifier needs ADC and DWI, which this case lacks.")


def test_scores_are_clamped_away_from_certainty(score_points):
    values = get_values(score_points([(x, y, 0) for x in range(-20, 21, 10) for y in range(-20, 31, 10)]))
    assert min(value for value in values if value is not None) == pytest.approx(0.01)


def test_points_are_scored_independently(score_points):
    tumour, distant, bladder = score_points([TUMOURS[0], (0, 0, 500), (0, -14, 30)])
    assert (tumour.value, tumour.note) == (pytest.approx(score_points(TUMOURS[:1])[0].value), None)
    assert (distant.value, distant.note) == (None, "T2W: the point is outside the image.")
    assert (bladder.value is not None, bladder.note) == (True, OUTSIDE_GLAND_NOTE)


def test_an_image_that_the_lesion_model_rejected_gives_no_score(phantom):
    dwi, runner = phantom.case.images["dwi"], Runner(TINY_MODELS, "cpu", significance=TINY_SIGNIFICANCE)
    images = {**phantom.case.images, "dwi": Volume(dwi.array - 100.0, dwi.grid)}
    error = runner.read(Case(images, phantom.zones)).unusable["dwi"]
    lesions = runner.scored(runner.under(preset("pirads", ("t2w", "adc"), 0.5))).lesions
    assert error.problem == "values"
    assert {(lesion.significance, lesion.significance_note) for lesion in lesions} == {
        (None, f"DWI: {error}.")
    }


def test_a_curved_lesion_is_scored_inside_itself(region):
    positions = region.zones.grid.to_positions(region.get_indices())
    ring = (np.abs(np.linalg.norm(positions[:, :2], axis=1) - 12) < 2) & (np.abs(positions[:, 2]) < 4)
    (point,) = find_scoring_points(region, ring.astype(np.uint16), np.zeros(len(ring)))
    assert ring[region.find_voxel(point)[1]]


@pytest.mark.bundled_weights
@pytest.mark.parametrize("name", BUNDLED_CLASSIFIERS)
def test_a_bundled_classifier_matches_its_card_and_excludes_the_test_patients(score_points, name):
    model, card_path = (
        load_classifier(name),
        (WEIGHTS_DIRECTORY / BUNDLED_CLASSIFIERS[name]).with_suffix(".md"),
    )
    assert model.sha256 in card_path.read_text(encoding="utf-8")
    assert not {hash_patient_id(f"ProstateX-000{digit}") for digit in "045"} & {*model.card.training_patients}
    assert set(model.card.patches.pixel_mm) == set(MRI)
    assert all(0 < value < 1 for value in get_values(score_points(TUMOURS, name)))


def test_other_files_are_rejected(tmp_path):
    (tmp_path / "significance.safetensors").write_bytes(TINY_SIGNIFICANCE.read_bytes()[:-9])
    problems = {
        tmp_path: "damaged",
        tmp_path / "absent": "missing",
        TINY_MODELS / "lesions.safetensors": "kind",
    }
    for path, problem in problems.items():
        with pytest.raises(ModelFileError) as raised:
            load_classifier(str(path))
        assert raised.value.problem == problem


def test_a_card_with_any_wrong_value_is_rejected_or_gives_a_probability(tmp_path, classifier_path):
    images, scores = make_case(0), []
    case, region = Case({name: images[name] for name in MRI}), Region.from_zones(images["zones"], 4)

    @settings(max_examples=80)
    @given(with_edited_card(classifier_path))
    def check_content(content):
        (path := tmp_path / "edited").write_bytes(content)
        with suppress(ModelFileError):
            (score,) = SignificanceScorer(load_classifier(path), case, region, {}).score_points([(0, 0, 0)])
            assert score.note if score.value is None else 0.0099 < score.value < 0.9901
            scores.append(score)

    check_content()
    assert 0 < len(scores) < 50


def test_weights_that_overflow_give_no_score(phantom, region):
    model = load_classifier(TINY_SIGNIFICANCE)
    for member, sign in zip(model.network.members, (1, -1), strict=False):
        member.linear.weight.fill_(sign * 3e38)
    (score,) = SignificanceScorer(model, phantom.case, region, {}).score_points(TUMOURS[:1])
    assert (score.value, score.note) == (None, OVERFLOW_NOTE)


def test_the_reports_contain_scores_and_reasons(phantom_files, network_classifier_path, tmp_path):
    def run_segment(names, *options):
        inputs = [f"--{name}={phantom_files / name}.nii.gz" for name in (*names, "zones")]
        stdout = run_successfully("segment", *inputs, *options, "--out", tmp_path).stdout
        return read_report(tmp_path), (tmp_path / "report.html").read_text(encoding="utf-8"), stdout

    report, page, _ = run_segment(("t2w", "adc"))
    assert {lesion["significance"] for lesion in report["lesions"]} == {None}
    assert "The classifier needs DWI" in report["lesions"][0]["significance_note"]
    assert "The classifier needs DWI" in page

    report, page, stdout = run_segment(MRI, "--point", -8, -11, 3, "--significance", network_classifier_path)
    assert report["models"]["significance"]["name"] == "Random CRF-XmasNet"
    assert report["points"][0]["lps_mm"] == [-8, -11, 3]
    labels = read_image(tmp_path / "lesions.nii.gz")
    for lesion in report["lesions"]:
        assert labels.sample_nearest(np.array([lesion["significance_lps_mm"]])) == [lesion["label"]]
        assert any(f"<td>{lesion['significance'] + error:.2f}</td>" in page for error in (-5e-4, 5e-4))
    assert "-8, -11, 3: significance 0." in stdout
    assert run_rejected("demo", "--point", "nan", 0, 0, "--out", tmp_path).name == "point"


def test_a_real_finding_scores_the_same_as_its_stored_patch(real_data, study, classifier_path):
    model, case = load_classifier(classifier_path), load_case(CaseFiles(dicom=study("0000")))
    findings = read_patch_file(real_data / "finding-patches.npz", model.card.patches)
    findings = findings[findings.patients == "ProstateX-0000"]
    region = Region.from_zones(read_image(real_data / "studies/labels/ProstateX-0000_zones.nii.gz"), 4)
    expected = model.network(torch.from_numpy(findings.patches)).sigmoid().item()
    resampled = crop_and_resample(case.images, region.zones.grid.centre, 80, 0.8)
    for images, tolerance in ((case.images, 1e-3), (resampled, 0.05)):
        scorer = SignificanceScorer(model, replace(case, images=images), region, {})
        assert get_values(scorer.score_points(findings.positions)) == pytest.approx([expected], abs=tolerance)
