"""Reading graded findings, and matching predictions to either of their outlines."""

import numpy as np
import pytest
from picai_eval import evaluate
from scipy import ndimage

from hypercombiner.data.region import Region
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.evaluation.findings import FindingMatcher, Findings
from hypercombiner.io.cohort_case import LesionFiles
from hypercombiner.io.images import write_image
from hypercombiner.postprocessing.lesions import label_lesions

GRID = Grid((6, 12, 40), np.array([[0, 0, 1, 0], [0, 1, 0, 0], [3, 0, 0, 0], [0, 0, 0, 1]], float))
ZONES = np.zeros(GRID.shape, np.uint8)
ZONES[1:5, 2:6, 2:34], ZONES[1:5, 6:10, 2:34] = 2, 1
REGION = Region.from_zones(Volume(ZONES, GRID), 0)


def draw_boxes(values):
    """Return an image with a box of 2 x 4 x 4 voxels for each item of `values`, keyed by its first column."""
    array = np.zeros(GRID.shape, np.float32)
    for column, value in values.items():
        array[2:4, 4:8, column : column + 4] = value
    return array


def create_matcher(t2w, adc, grades):
    labels = {"t2w": draw_boxes(t2w), "adc": draw_boxes(adc)}
    findings = Findings({name: Volume(a.astype(np.uint8), GRID) for name, a in labels.items()}, grades)
    return FindingMatcher(REGION, findings, 0)


def match_boxes(matcher, peaks, thresholds=(0.1,)):
    """Return the hit confidences, the false positives and Dice at each threshold."""
    matches = matcher.match_findings(REGION.extract_values(Volume(draw_boxes(peaks), GRID)), thresholds)
    return [(m.hit_confidences.tolist(), m.false_positives.tolist(), m.dice) for m in matches]


@pytest.mark.parametrize(
    ("column", "expected"), [(4, ([0.5], [], 1)), (10, ([0.5], [], 0)), (20, ([0], [0.5], 0))]
)
def test_a_lesion_hits_either_outline_and_dice_uses_the_t2w_outline(column, expected):
    assert match_boxes(create_matcher({4: 1}, {10: 1}, [2]), {column: 0.5}) == [expected]


def test_a_lesion_on_a_non_significant_finding_is_a_false_positive():
    matcher = create_matcher({4: 1, 12: 2, 20: 3}, {4: 1, 12: 2, 20: 3}, [0, 1, 4])
    assert match_boxes(matcher, {4: 0.25, 12: 0.5, 20: 0.75}) == [([0.75], [0.25, 0.5], 0.5)]


def test_one_lesion_hits_only_one_finding():
    ((hits, false_positives, _),) = match_boxes(
        create_matcher({4: 1, 12: 2}, {20: 1, 4: 2}, [2, 2]), {4: 0.5}
    )
    assert (sorted(hits), false_positives) == ([0, 0.5], [])


def test_predictions_keep_their_order_when_an_outline_extends_beyond_the_region():
    matcher = create_matcher({4: 1, 35: 2}, {12: 1, 28: 2}, [2, 3])
    assert match_boxes(matcher, {4: 0.25, 20: 0.5, 28: 0.75}, [0.1, 0.4, 0.6, 0.9]) == [
        ([0.25, 0.75], [0.5], 0.4),
        ([0, 0.75], [0.5], 0),
        ([0, 0.75], [], 0),
        ([0, 0], [], 0),
    ]


def test_a_finding_that_is_covered_on_one_image_is_hit_on_the_other():
    assert match_boxes(create_matcher({4: 1}, {4: 1, 20: 2}, [2, 2]), {20: 0.5}) == [([0, 0.5], [], 0)]


@pytest.mark.parametrize(("outlines", "grades"), [({}, []), ({4: 1}, [1])])
def test_a_case_without_significant_findings_has_only_false_positives(outlines, grades):
    low, high = match_boxes(create_matcher(outlines, outlines, grades), {4: 0.5}, [0.1, 0.9])
    assert (low, high[:2], np.isnan(high[2])) == (([], [0.5], 0), ([], []), True)


def test_lesions_are_classified_in_label_order():
    matcher = create_matcher({4: 1, 12: 2}, {4: 1, 28: 2}, [1, 2])
    probability = REGION.extract_values(Volume(draw_boxes({4: 0.6, 12: 0.5, 20: 0.8, 28: 0.9}), GRID))
    assert matcher.classify_lesions(label_lesions(REGION, probability, 0.4, 0)) == [True, False, False, True]
    assert matcher.classify_lesions(label_lesions(REGION, probability, 0.95, 0)) == []


@pytest.mark.parametrize("seed", range(5))
def test_matches_to_identical_outlines_equal_picai_eval(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, *GRID.shape)), (0, 1, 1, 1))
    noise = noise / noise.std() * (ZONES > 0)
    labels, finding_count = ndimage.label(noise[0] > 0.9, np.ones((3, 3, 3)))
    probability = REGION.extract_values(Volume(((noise.sum(0) + 10) / 20).astype(np.float32), GRID))
    findings = Findings(dict.fromkeys(("t2w", "adc"), Volume(labels, GRID)), [2] * finding_count)
    (matches,) = FindingMatcher(REGION, findings, 0).match_findings(probability, [0.56])

    lesions = label_lesions(REGION, probability, 0.56, 0)
    peaks = np.array([0, *ndimage.maximum(probability, lesions, range(1, lesions.max() + 1))], np.float32)
    detections = REGION.paint(peaks[lesions]).embed(GRID).array
    expected = evaluate([detections], [(labels > 0).astype(int)], num_parallel_calls=1, verbose=0)
    actual = [(1, peak) for peak in matches.hit_confidences] + [(0, peak) for peak in matches.false_positives]
    np.testing.assert_allclose(sorted(actual), sorted(row[:2] for row in expected.lesion_results_flat))


@pytest.fixture
def write_mask(tmp_path):
    def write(*columns):
        path = tmp_path / f"mask{'-'.join(map(str, columns))}.nii"
        write_image(Volume(draw_boxes(dict.fromkeys(columns, 1)).astype(np.uint8), GRID), path)
        return path

    return write


def assert_labels(findings, t2w, adc):
    np.testing.assert_array_equal(findings.get_labels("t2w").array, draw_boxes(t2w))
    np.testing.assert_array_equal(findings.get_labels("dwi").array, draw_boxes(adc))


def test_findings_are_sorted_by_grade_and_a_single_outline_applies_to_both_images(write_mask):
    lesions = [
        LesionFiles({"t2w": write_mask(4), "adc": write_mask(6)}, 4),
        LesionFiles({"adc": write_mask(12)}),
        LesionFiles({"t2w": write_mask(20), "adc": write_mask()}, 0),
    ]
    findings = Findings.from_files(lesions, GRID)
    assert (findings.grades, findings.significant_count) == ([0, 2, 4], 2)
    assert_labels(findings, {20: 1, 12: 2, 4: 3}, {20: 1, 12: 2, 6: 3})


def test_each_component_of_a_mask_is_a_finding_with_the_nearest_adc_outline(write_mask):
    masks = {"t2w": write_mask(4, 16, 28), "adc": write_mask(8, 26)}
    assert_labels(Findings.from_files([LesionFiles(masks)], GRID), {4: 1, 16: 2, 28: 3}, {8: 1, 16: 2, 26: 3})
    assert Findings.from_files([LesionFiles(masks, is_single_finding=True)], GRID).grades == [2]


def test_an_empty_or_fully_covered_mask_is_not_a_finding(write_mask):
    lesions = [
        LesionFiles({"t2w": write_mask(*columns)}, grade)
        for columns, grade in [((), 2), ((4,), 2), ((4,), 3)]
    ]
    findings = Findings.from_files(lesions, GRID)
    assert findings.grades == [3]
    assert_labels(findings, {4: 1}, {4: 1})
    assert Findings.from_files([], GRID).grades == []
