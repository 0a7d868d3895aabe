"""Warnings for a case that is unlike the lesion model's training data. The network itself gives none."""

from collections.abc import Collection, Iterator

import numpy as np

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import ADC_UNITS, MRI
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array
from hypercombiner.models.cards import LesionCard

WARNING_PREFIX = "Unlike the model's training data"
MIN_B_VALUE = 600
# Tissue with a high ADC is darker on a high-b image, but brighter at a low b-value (T2 shine-through).
MAX_WATER_BRIGHTNESS = 1.0


def describe_low_b_value(case: Case, card: LesionCard) -> str | None:
    """Return the reason to reject the DWI, if its stated b-value is too low to show tumours as bright."""
    b_value = _get_b_value(case)
    if b_value is None or b_value >= min(MIN_B_VALUE, *card.b_values or [MIN_B_VALUE]):
        return None
    return f"the b-value is {b_value:g} (minimum {MIN_B_VALUE}), so healthy tissue is brighter than tumour"


def check_distribution(case: Case, card: LesionCard, region: Region, inputs: Collection[str]) -> list[str]:
    """Return a warning for each way in which the MR images among `inputs` are outside the card's ranges."""
    names = [name for name in inputs if name in MRI and name in case.images]
    values = _sample_gland(case, region, [name for name in names if name != "t2w"])
    reasons = [*_check_vendors(case, card, names), *_check_b_value(case, card, values)]
    reasons += _check_adc(card, values)
    return [f"{WARNING_PREFIX}: {reason}" for reason in reasons]


def compute_free_water_brightness(dwi: Array, adc: Array) -> float:
    """Return the ratio of the mean DWI signal in the highest tertile of ADC to that in the lowest."""
    low, _, high = np.array_split(dwi[np.argsort(adc)], 3)
    return float(high.mean() / low.mean()) if high.size else 0


def _get_b_value(case: Case) -> float | None:
    return case.acquisitions["dwi"]["b_value"] if "dwi" in case.acquisitions else None


def _sample_gland(case: Case, region: Region, names: list[str]) -> dict[str, Array]:
    """Return each image's nearest values at the sampled gland positions where all of them are positive."""
    values = np.array([case.images[name].sample_nearest(region.gland_sample) for name in names])
    is_positive = (values > 0).all(axis=0)
    return {name: row[is_positive] for name, row in zip(names, values, strict=True)}


def _check_vendors(case: Case, card: LesionCard, names: list[str]) -> Iterator[str]:
    known = tuple(vendor.casefold() for vendor in card.vendors)
    vendors = {case.acquisitions[name]["manufacturer"] for name in names if name in case.acquisitions}
    unknown = sorted(vendor for vendor in vendors if vendor and not vendor.casefold().startswith(known))
    if known and unknown:
        yield (
            f"the images are from {' and '.join(unknown)}, but the model was trained only on "
            f"{' and '.join(card.vendors)} scanners. Its accuracy on others is unknown."
        )


def _check_b_value(case: Case, card: LesionCard, values: dict[str, Array]) -> Iterator[str]:
    """Check the stated b-value or, if there is none, the contrast of the DWI against ADC."""
    if not card.b_values or "dwi" not in values:
        return
    (low, high), b_value = card.b_values, _get_b_value(case)
    training = f"the model was trained on b = {low:g} to {high:g}"
    if b_value is not None and not low <= b_value <= high:
        yield f"DWI has b = {b_value:g}, but {training}. {_describe_risk(is_missed=b_value < low)}."
    if b_value is None and "adc" in values and compute_free_water_brightness(**values) > MAX_WATER_BRIGHTNESS:
        yield f"DWI is bright where ADC is high, as at a low b-value, but {training}. Lesions may be missed."


def _check_adc(card: LesionCard, values: dict[str, Array]) -> Iterator[str]:
    if not card.gland_adc or not len(values.get("adc", ())):
        return
    (low, high), median = card.gland_adc, float(np.median(values["adc"]))
    median *= min(ADC_UNITS, key=lambda scale: abs(np.log(median * scale / card.adc_reference)))
    if not low <= median <= high:
        yield (
            f"the gland's median ADC is {median:.0f} x 10^-6 mm^2/s, but the model was trained on about "
            f"{low:g} to {high:g}. {_describe_risk(is_missed=median > high)}: check the scale and b-values."
        )


def _describe_risk(*, is_missed: bool) -> str:
    return "Lesions may be missed" if is_missed else "Benign tissue may be marked"
