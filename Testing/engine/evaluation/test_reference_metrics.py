"""Lesion matching and metrics, compared_count with picai_eval, MONAI and `label_lesions`."""

import numpy as np
import pytest
import torch
from picai_eval import evaluate
from scipy import ndimage

from hypercombiner.data.region import Region, grow_zones
from hypercombiner.data.volume import Volume
from hypercombiner.errors import LimitExceededError
from hypercombiner.evaluation.ground_truth import (
    MAX_LESION_COUNT,
    GroundTruth,
    LesionMaskError,
    read_lesion_mask,
)
from hypercombiner.evaluation.match_table import AREAS
from hypercombiner.evaluation.metrics import METRICS, RuleOutcome
from hypercombiner.evaluation.overlap import DetectionCounts, compute_dice
from hypercombiner.evaluation.plan import THRESHOLDS
from hypercombiner.io.images import read_image, write_image
from hypercombiner.networks.dynunet import import_monai
from hypercombiner.postprocessing.lesions import CONNECTIVITY, label_lesions
from support.geometry import make_axial_volume

MIN_VOLUME_ML = 0.01


def draw_smooth_noise(shape, sigma, rng):
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), sigma)
    return noise / noise.std()


def simulate_prediction(region, mask, rng):
    """Return a probability map of the mask that is shifted, fragmented and has false positives."""
    shifted = np.roll(mask.array, rng.integers(-3, 4, 2), (1, 2)).astype(float)
    logit = rng.uniform(1, 6) * ndimage.gaussian_filter(shifted, (0.3, 1, 1)) - 3.5
    logit += 1.6 * draw_smooth_noise(mask.grid.shape, (0.6, 2, 2), rng)
    return region.extract_values(Volume((1 / (1 + np.exp(-logit))).astype(np.float32), mask.grid))


def generate_case(seed):
    """Lesions can touch the image border or be outside the search region. Every fourth seed has none."""
    rng = np.random.default_rng(seed)
    shape = 7, 34, 30
    gland = draw_smooth_noise(shape, (2, 6, 6), rng) > -0.6
    zones = make_axial_volume(
        (gland * (1 + (draw_smooth_noise(shape, (2, 5, 5), rng) > 0))).astype(np.uint8), (3, 0.8, 0.6)
    )
    mask = Volume((draw_smooth_noise(shape, (0.8, 2.5, 2.5), rng) > 1.7) & bool(seed % 4), zones.grid)
    region = Region.from_zones(zones, 1.5)
    return region, mask, simulate_prediction(region, mask, rng)


@pytest.fixture(scope="module", params=["generated", "real"])
def cases(request):
    if request.param == "generated":
        return [generate_case(seed) for seed in range(16)]
    real_cases = []
    for seed, path in enumerate(
        sorted(request.getfixturevalue("real_data").glob("t2-crops/*_zones.nii.gz"))[:9]
    ):
        zones = read_image(path).to_canonical()
        mask = read_lesion_mask(path.with_name(path.name.replace("zones", "lesion")), zones.grid)
        region = Region.from_zones(zones, 4)
        real_cases.append((region, mask, simulate_prediction(region, mask, np.random.default_rng(seed))))
    return real_cases


def compute_outcome(cases, threshold):
    matches, distances = [], []
    for case, (region, mask, probability) in enumerate(cases):
        truth = GroundTruth.from_mask(region, mask, MIN_VOLUME_ML)
        matches.append(truth.match_lesions(probability, THRESHOLDS))
        matches[-1]["case"] = case
        distances.append(truth.compute_hd95(probability, threshold))
    threshold_indices = np.full(len(cases), THRESHOLDS.index(threshold))
    return RuleOutcome(np.concatenate(matches), threshold_indices, np.arange(len(cases)), np.array(distances))


def predict_labels(case, threshold):
    """Return the lesion labels that `segment` gives, on the mask's grid."""
    region, mask, probability = case
    return region.paint(label_lesions(region, probability, threshold, MIN_VOLUME_ML)).embed(mask.grid).array


def build_detection_map(case, threshold):
    labels, probability = predict_labels(case, threshold), case[0].paint(case[2]).embed(case[1].grid).array
    return np.float32([0, *ndimage.maximum(probability, labels, range(1, labels.max() + 1))])[labels]


@pytest.mark.parametrize("threshold", [0.2, 0.7])
def test_picai_metrics_equal_picai_eval(cases, threshold):
    reference = evaluate(
        [build_detection_map(case, threshold) for case in cases],
        [mask.array.astype(np.int32) for _, mask, _ in cases],
        num_parallel_calls=1,
    )
    outcome, weights = compute_outcome(cases, threshold), np.ones((1, len(cases)))
    assert 0 < reference.AP < 1
    assert outcome.compute_metric("ap", "gland", weights) == pytest.approx(reference.AP, abs=1e-12)
    assert outcome.compute_metric("auroc", "gland", weights) == pytest.approx(reference.auroc, abs=1e-12)
    hits, false_positives, lesion_count = outcome.counts["gland"].count_detections(weights)
    assert lesion_count == reference.num_lesions
    point_count = len(reference.lesion_TPR) - 1  # Its last point is only an extension to infinity.
    assert hits[0, 1 : point_count + 1] / lesion_count == pytest.approx(reference.lesion_TPR[:-1])
    assert false_positives[0, 1 : point_count + 1] / len(cases) == pytest.approx(reference.lesion_FPR[:-1])
    if hits[0, -1] < lesion_count:
        assert outcome.compute_metric("froc", "gland", weights) == pytest.approx(
            reference.lesion_TPR_at_FPR(1)
        )


def test_weights_act_as_repeated_cases():
    cases = [generate_case(seed) for seed in range(8)]
    repeats = [2, 0, 1, 3, 1, 0, 2, 1]
    weighted, repeated = (
        compute_outcome(cases, 0.3),
        compute_outcome([cases[i] for i in np.repeat(range(8), repeats)], 0.3),
    )
    for metric in METRICS:
        for area in AREAS:
            expected = repeated.compute_metric(metric, area, np.ones(sum(repeats)))
            assert weighted.compute_metric(metric, area, np.array(repeats, float)) == pytest.approx(
                expected, nan_ok=True
            )


@pytest.mark.parametrize("area", AREAS)
def test_dice_and_hausdorff_distance_equal_monai(cases, area):
    monai_metrics = import_monai().metrics
    counts, compared_count = compute_outcome(cases, 0.4).counts[area], 0
    for index in np.flatnonzero(counts.has_lesion):
        region, mask, _ = cases[index]
        inside = np.isin(grow_zones(region.zones.embed(mask.grid), np.inf), AREAS[area])
        pair = [
            torch.from_numpy(m & inside)[None, None]
            for m in (predict_labels(cases[index], 0.4) > 0, mask.array)
        ]
        assert counts.dice[index] == pytest.approx(monai_metrics.compute_dice(*pair).item(), abs=1e-6)
        distance = monai_metrics.compute_hausdorff_distance(
            *pair, True, percentile=95, spacing=mask.grid.spacing.tolist()
        )
        assert counts.distances[index] == pytest.approx(distance.item(), rel=1e-5)
        compared_count += 1
    assert compared_count >= 2


def test_recall_precision_and_lesion_dice_match_their_definitions(cases):
    is_detected, is_correct, lesion_dice = [], [], []
    for case in cases:
        labels, mask = predict_labels(case, 0.5), case[1].array
        true, count = ndimage.label(mask, CONNECTIVITY)
        is_detected += [(labels[true == n] > 0).mean() > 0.1 for n in range(1, count + 1)]
        is_correct += [mask[labels == n].mean() > 0.1 for n in range(1, labels.max() + 1)]
        for lesion in (true == n for n in range(1, count + 1)):
            overlapping = np.isin(labels, labels[lesion]) & (labels > 0)
            lesion_dice.append(2 * (overlapping & lesion).sum() / (overlapping.sum() + lesion.sum()))
    outcome, weights = compute_outcome(cases, 0.5), np.ones(len(cases))
    assert outcome.compute_metric("recall", "gland", weights) == pytest.approx(np.mean(is_detected))
    assert outcome.compute_metric("precision", "gland", weights) == pytest.approx(np.mean(is_correct))
    assert outcome.compute_metric("false_positives", "gland", weights) == pytest.approx(
        is_correct.count(False) / len(cases)
    )
    by_size = [outcome.counts["gland"].compute_lesion_dice(large=large)[1] for large in (False, True)]
    assert sorted(np.concatenate(by_size)) == pytest.approx(sorted(lesion_dice))


@pytest.mark.parametrize("seed", range(6))
def test_every_threshold_gives_the_lesions_that_segment_gives(seed):
    region, mask, probability = generate_case(seed)
    if seed % 2:  # Speckle, with values exactly at the thresholds.
        probability = np.random.default_rng(seed).choice(
            np.float32([0, 0, 0, *THRESHOLDS[:: seed + 1], 1]), len(probability)
        )
    truth = GroundTruth.from_mask(region, mask, MIN_VOLUME_ML)
    matches = truth.match_lesions(probability, THRESHOLDS)
    for threshold_index, threshold in enumerate(THRESHOLDS):
        labels = label_lesions(region, probability, threshold, MIN_VOLUME_ML)
        predicted = matches[(matches["threshold_index"] == threshold_index) & ~matches["is_true"]]
        expected = [((labels == n).sum(), probability[labels == n].max()) for n in range(1, labels.max() + 1)]
        assert sorted(zip(predicted["size"].sum(1), predicted["confidence"], strict=True)) == sorted(expected)
        assert sorted(truth.find_predicted_voxels(probability, threshold)) == np.flatnonzero(labels).tolist()


def make_box_mask(*spans):
    array = np.zeros((1, 8, 60), bool)
    for start, stop in spans:
        array[:, 2:6, start:stop] = True
    return make_axial_volume(array)


def test_metrics_match_a_worked_example():
    """Half of a 20 mm lesion and one false positive are predicted. A 4 mm lesion is outside the region."""
    zones = make_axial_volume(np.pad(np.ones((1, 8, 50), np.uint8), [(0, 0), (0, 0), (0, 10)]))
    region = Region.from_zones(zones, 0)
    probability = region.extract_values(
        Volume(0.9 * make_box_mask((0, 10)).array + 0.45 * make_box_mask((30, 35)).array, zones.grid)
    )
    cases = [
        (region, make_box_mask((0, 20), (54, 58)), np.float32(probability)),
        (region, make_box_mask(), np.float32(probability)),
    ]
    outcome = compute_outcome(cases, 0.4)
    expected_metrics = {
        "dice": 2 * 10 / (24 + 15),
        "recall": 1 / 2,
        "precision": 1 / 4,
        "false_positives": 3 / 2,
    }
    expected_metrics |= {
        "dice_large": 2 / 3,
        "dice_small": 0,
        "auc": 1 / 2 * 1 / 2,
        "ap": 1 / 2 * 1 / 2,
        "auroc": 1 / 2,
    }
    for metric, expected in expected_metrics.items():
        assert outcome.compute_metric(metric, "gland", np.ones(2)) == pytest.approx(expected), metric
    assert np.isnan(outcome.compute_metric("dice", "transition", np.ones(2)))
    assert np.isnan(compute_outcome(cases, 0.95).distances).all()


def test_a_patient_with_two_studies_counts_once_in_dice():
    outcome = compute_outcome([generate_case(seed) for seed in (1, 2, 3)], 0.3)
    first, second, third = outcome.counts["gland"].dice
    grouped = RuleOutcome(outcome.matches, outcome.threshold_indices, np.array([0, 0, 1]), outcome.distances)
    assert grouped.compute_metric("dice", "gland", np.ones(3)) == pytest.approx(
        ((first + second) / 2 + third) / 2
    )


def test_detection_counts_match_the_cohort_metrics(cases):
    counts = compute_outcome(cases, 0.5).counts["gland"]
    for index, (region, mask, probability) in enumerate(cases):
        result = GroundTruth.from_mask(region, mask, MIN_VOLUME_ML).count_detections(probability, 0.5)
        assert result.true_count == ndimage.label(mask.array, CONNECTIVITY)[1]
        assert result.false_positive_count == counts.false_positives[index]
        expected_dice = compute_dice(predict_labels(cases[index], 0.5), mask.array)
        assert result.dice == pytest.approx(expected_dice, nan_ok=True)


@pytest.mark.parametrize(
    ("predicted_span", "is_hit"), [((19, 39), False), ((18, 38), False), ((17, 37), True)]
)
def test_a_hit_needs_more_than_ten_percent_overlap(predicted_span, is_hit):
    region = Region.from_zones(make_axial_volume(np.ones((1, 8, 60), np.uint8)), 0)
    probability = region.extract_values(make_box_mask(predicted_span)).astype(np.float32)
    counts = GroundTruth.from_mask(region, make_box_mask((0, 20)), 0).count_detections(probability, 0.5)
    dice = pytest.approx((20 - predicted_span[0]) / 20)
    assert counts == DetectionCounts(1, int(is_hit), int(not is_hit), dice)


def test_dice_treats_labels_as_one_mask_and_is_undefined_for_empty_masks():
    assert compute_dice(np.array([1, 2, 3, 0]), np.array([1, 0, 0, 1])) == 0.4
    assert np.isnan(compute_dice(np.zeros(3), np.zeros(3)))


@pytest.mark.parametrize(("value", "problem"), [(0.4, "fractions"), (np.nan, "nan"), (1, "too large")])
def test_an_image_that_is_not_a_lesion_mask_is_rejected(tmp_path, value, problem):
    image = make_axial_volume(np.full((3, 8, 8), value, np.float32))
    write_image(image, path := tmp_path / "mask.nrrd")
    with pytest.raises(LesionMaskError) as error:
        read_lesion_mask(path, image.grid)
    assert (error.value.problem, error.value.sources) == (problem, (str(path),))


def test_a_lesion_entirely_outside_the_images_is_rejected(tmp_path):
    mask = np.zeros((3, 8, 20), np.uint8)
    mask[1, 2:4, 2:4] = mask[1, 5:7, 8:12] = 1
    image_grid = make_axial_volume(mask).grid.crop(np.s_[0:3, 0:8, 0:10])
    write_image(make_axial_volume(mask), tmp_path / "partial.nrrd")
    assert read_lesion_mask(tmp_path / "partial.nrrd", image_grid).array.sum() == 8
    mask[1, 2:4, 15:17] = 1
    write_image(make_axial_volume(mask), tmp_path / "outside.nrrd")
    with pytest.raises(LesionMaskError) as error:
        read_lesion_mask(tmp_path / "outside.nrrd", image_grid)
    assert error.value.problem == "outside"


def test_a_mask_with_too_many_components_is_rejected():
    region, mask, _ = generate_case(1)
    mask.array[:] = False
    mask.array[::2, ::2, ::2] = True
    with pytest.raises(LimitExceededError) as error:
        GroundTruth.from_mask(region, mask, 0)
    assert error.value.limit == MAX_LESION_COUNT
