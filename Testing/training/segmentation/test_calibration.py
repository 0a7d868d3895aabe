import numpy as np
import pytest
from scipy.special import expit

from hypercombiner.data.region import Region
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.evaluation.ground_truth import GroundTruth
from hypercombiner.evaluation.overlap import DetectionCounts
from hypercombiner.models.cards import LesionCard
from hypercombiner.networks.combiner import Combiner, CombinerConfig
from hypercombiner.networks.unet import UNetConfig
from hypercombiner_training.data.folds import NO_FOLD
from hypercombiner_training.segmentation.lesions.calibration import Calibration
from hypercombiner_training.segmentation.lesions.validation import CohortScore, ValidationCase

NETWORK = CombinerConfig(("dwi",), unet=UNetConfig((2,), (2, 2)))
CARD = LesionCard(name="", licence="", training_data="", limits="", spacing=(3, 1, 1), network=NETWORK)
LESION = np.array([False, True, False])
DICE = "DWI alone (real, 10 cases): lesion Dice"


def make_ground_truth(lesion):
    """Return the ground truth of a gland that is one row of voxels."""
    grid = Grid((1, 1, len(lesion)), np.eye(4))
    region = Region.from_zones(Volume(np.ones(grid.shape, np.uint8), grid), 0)
    return GroundTruth.from_mask(region, Volume(lesion[None, None], grid), 0)


def make_calibration(**levels_by_fold):
    """Each level is one case, whose logits are 0.5 above that level in the lesion and 0.5 below elsewhere."""
    networks = {fold: Combiner(NETWORK) for fold in levels_by_fold}

    def make_case(network, level):
        def predict_probability(rule):
            return expit(level + LESION - 0.5 + network.offsets.item()).astype(np.float32)

        return ValidationCase(("dwi",), make_ground_truth(LESION), predict_probability)

    datasets = {"real": lambda fold: [make_case(networks[fold], level) for level in levels_by_fold[fold]]}
    return Calibration(CARD, networks, datasets)


def test_the_smallest_offset_that_detects_the_lesions_is_selected():
    calibration = make_calibration(a=[-2.1] * 5, b=[-2.1] * 5)
    calibration.select_offsets()
    calibration.select_threshold()
    assert (calibration.offsets[NO_FOLD], calibration.thresholds[NO_FOLD]) == ((1.75,), 0.5)
    assert calibration.compute_metrics({})[DICE] == 1


def test_the_threshold_drops_below_the_probability_of_the_lesions():
    calibration = make_calibration(a=[-1] * 5, b=[-1] * 5)
    calibration.select_threshold()
    assert calibration.thresholds[NO_FOLD] == 0.35  # The lesions have a probability of 0.378.


def test_no_fold_is_evaluated_with_an_offset_that_it_helped_to_select():
    """Its own offset gives each fold Dice 1. With the other's, one predicts nothing and one everything."""
    calibration = make_calibration(a=[-2.1] * 5, b=[2.1] * 5)
    calibration.select_offsets()
    assert calibration.compute_metrics({})[DICE] == pytest.approx((0 + 0.5) / 2)


def test_too_few_positive_cases_keep_the_defaults():
    calibration = make_calibration(a=[-1] * 4)
    calibration.select_offsets()
    calibration.select_threshold()
    assert (calibration.offsets[NO_FOLD], calibration.thresholds[NO_FOLD]) == ((0,), 0.5)


@pytest.mark.parametrize(("overlap", "detected_count"), [(1, 0), (3, 1)])
def test_a_lesion_is_detected_only_above_the_overlap_that_evaluate_requires(overlap, detected_count):
    probability = (np.arange(30) < overlap).astype(np.float32)
    case = ValidationCase(("dwi",), make_ground_truth(np.arange(30) < 20), lambda rule: probability)
    (counts,) = case.sweep_thresholds(["dwi"], [0.5])
    assert counts.detected_count == detected_count


def test_the_selection_score_is_dice_plus_f1():
    score = CohortScore([DetectionCounts(2, 1, 0, 0.6), DetectionCounts(0, 0, 3, 0.0)])
    assert score.selection_score == pytest.approx(0.6 + 2 * (1 / 2) * (1 / 4) / (1 / 2 + 1 / 4))
    assert list(score.metrics.values()) == [0.6, 0.5, 1.5, 3]
