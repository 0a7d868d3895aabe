"""Every rule on one case, compared with the user's annotations."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from hypercombiner.data.volume import Volume
from hypercombiner.evaluation.exploration import AnnotationOverlapError, explore_rules
from hypercombiner.inference.evidence import Evidence
from hypercombiner.rules import preset
from support.fake_source import FakeEvidenceSource
from support.geometry import reorder_axes

ANY_INPUT = preset("any", ["dwi", "adc"])


@pytest.fixture(scope="module")
def annotations(phantom):
    """Return the phantom's first lesion, and its second as a false positive."""
    labels, _ = ndimage.label(phantom.lesions.array)
    return [Volume(labels == number, phantom.lesions.grid) for number in (1, 2)]


@pytest.fixture(scope="module")
def evidence(phantom, models, annotations):
    """DWI shows both annotations, and ADC only the lesion."""
    lesion, grid = annotations[0].array, phantom.lesions.grid
    sources = [
        FakeEvidenceSource(name, Volume(np.where(mask, 0.95, 0.01), grid))
        for name, mask in (("dwi", phantom.lesions.array), ("adc", lesion))
    ]
    return Evidence.gather(replace(phantom.case, zones=phantom.zones), models, sources=sources)


def test_each_rule_is_scored_against_annotations_in_any_axis_order(evidence, annotations):
    masks = [reorder_axes(mask, (2, 0, 1), (True, False, True)) for mask in annotations]
    exploration = explore_rules(evidence, ANY_INPUT, *masks, {"table 5": 0.4})
    agreement = {
        label: (*metrics.detects_lesion, *metrics.rejects_false_positive)
        for label, metrics in exploration.rule_metrics.items()
    }
    assert agreement["table 1"] == agreement["table 5"] == (True, True)  # DWI and ADC; ADC.
    assert agreement["table 3"] == agreement["given rule"] == (True, False)  # DWI; DWI or ADC.
    assert agreement["table 0"] == (False, True)
    assert agreement["table 15"] == (False, False)
    default_threshold = evidence.models.lesions.card.threshold
    for score in exploration.report.rules:
        assert score.rule.threshold == (0.4 if score.label == "table 5" else default_threshold)
    for score in exploration.report.rules[:6]:
        assert exploration.rule_metrics[score.label].lesion_count == evidence.under(score.rule).labels.max()


def test_overlapping_annotations_are_rejected(phantom, evidence):
    with pytest.raises(AnnotationOverlapError):
        explore_rules(evidence, ANY_INPUT, phantom.lesions, phantom.lesions)
