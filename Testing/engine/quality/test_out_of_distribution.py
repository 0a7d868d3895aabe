from dataclasses import replace

import numpy as np
import pytest

from hypercombiner.data.modalities import MRI
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Volume
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.images import read_image
from hypercombiner.quality.out_of_distribution import check_distribution

TRAINING_RANGES = {"vendors": ("Siemens",), "b_values": (1000, 1400), "gland_adc": (1000, 1600)}


def simulate_low_b(images):
    """Return the DWI array at b = 50, from the DWI at b = 1400 and the ADC map."""
    return images["dwi"].array * np.exp((1400 - 50) * 1e-6 * images["adc"].array)


@pytest.fixture
def get_warnings(phantom, models):
    region = Region.from_zones(phantom.zones, 0)

    def check_phantom(manufacturer="SIEMENS", b_value=1400, ranges=TRAINING_RANGES, inputs=MRI, **arrays):
        images = phantom.case.images
        images = {name: Volume(arrays.get(name, image.array), image.grid) for name, image in images.items()}
        acquisitions = {name: {"manufacturer": manufacturer, "b_value": b_value} for name in MRI}
        case = replace(phantom.case, images=images, acquisitions=acquisitions)
        return check_distribution(case, models.lesions.card.model_copy(update=ranges), region, inputs)

    return check_phantom


@pytest.mark.parametrize("manufacturer", ["SIEMENS", "Siemens Healthineers", ""])
@pytest.mark.parametrize("b_value", [1000, 1400, None])
def test_a_case_within_the_training_ranges_gets_no_warning(get_warnings, manufacturer, b_value):
    assert get_warnings(manufacturer, b_value) == []


@pytest.mark.parametrize("manufacturer", ["GE MEDICAL SYSTEMS", "Philips Medical Systems"])
def test_another_vendor_is_named_once(get_warnings, manufacturer):
    (warning,) = get_warnings(manufacturer)
    assert warning.count(manufacturer) == 1
    assert "Siemens" in warning


@pytest.mark.parametrize(("b_value", "risk"), [(0, "missed"), (800, "missed"), (2500, "Benign")])
def test_a_b_value_out_of_range_is_named_with_its_risk(get_warnings, b_value, risk):
    (warning,) = get_warnings(b_value=b_value)
    assert f"b = {b_value}," in warning
    assert risk in warning


def test_an_unstated_low_b_value_is_detected_from_the_contrast(get_warnings, phantom):
    (warning,) = get_warnings(b_value=None, dwi=simulate_low_b(phantom.case.images))
    assert "low b-value" in warning


@pytest.mark.parametrize("unit", [1, 1e-3, 1e-6])
def test_an_adc_out_of_range_is_detected_in_any_unit(get_warnings, phantom, unit):
    adc = phantom.case.images["adc"].array * unit
    assert get_warnings(adc=adc) == []
    assert "Benign tissue" in get_warnings(adc=adc * 0.6)[0]
    assert "missed" in get_warnings(adc=adc * 1.5)[0]
    assert "median ADC" in get_warnings(adc=adc * 0.02)[0]  # It is not an error: the rule may ignore ADC.


def test_only_encoded_images_and_stated_ranges_are_checked(get_warnings, phantom):
    adc = phantom.case.images["adc"].array * 0.6
    assert get_warnings(b_value=50, adc=adc, inputs=["t2w"]) == []
    assert get_warnings("GE", 50, {"vendors": (), "b_values": None, "gland_adc": None}, adc=adc) == []


def test_a_real_study_gets_a_warning_only_when_its_b_value_is_lowered(study, real_data, models):
    case = load_case(CaseFiles(study("0008")))
    region = Region.from_zones(read_image(real_data / "studies/labels/ProstateX-0008_zones.nii.gz"), 0)
    card = models.lesions.card.model_copy(update=TRAINING_RANGES)
    assert check_distribution(case, card, region, MRI) == []
    case = replace(case, acquisitions={})
    assert check_distribution(case, card, region, MRI) == []
    images = {**case.images, "dwi": Volume(simulate_low_b(case.images), case.images["dwi"].grid)}
    assert len(check_distribution(replace(case, images=images), card, region, MRI)) == 1
