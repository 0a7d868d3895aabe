"""The acquisition parameters of a model's training scans, against which the engine checks new scans."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hypercombiner.data.checks import infer_adc_scale
from hypercombiner.data.modalities import MRI
from hypercombiner.models.cards import LesionCard
from hypercombiner_training.data.subjects import Subject, select_with_images

RELATIVE_MARGIN = 0.1


def compute_acquisition_ranges(
    subjects: Sequence[Subject], card: LesionCard, start: LesionCard | None
) -> dict[str, Any]:
    """Return the card fields `vendors`, `b_values` and `gland_adc`.

    A value that `card` sets is kept. Any other is derived from `subjects` if all their scans state it, and
    then includes the range of `start`, the model that was fine-tuned.
    """
    scans = {name: select_with_images(subjects, [name]) for name in MRI if name in card.network.modalities}

    def get_attribute(name: str, key: str) -> list[Any]:
        return [dict(subject.case.acquisitions.get(name, {})).get(key) for subject in scans.get(name, ())]

    manufacturers = [value for name in MRI for value in get_attribute(name, "manufacturer")]
    vendors = [manufacturer.split()[0] for manufacturer in manufacturers] if all(manufacturers) else []
    if vendors and start:
        vendors = [*start.vendors, *vendors]
    b_values, gland_adc = (start.b_values, start.gland_adc) if start else (None, None)
    return {
        "vendors": card.vendors or tuple({vendor.casefold(): vendor for vendor in vendors}.values()),
        "b_values": card.b_values or _extend_range(b_values, get_attribute("dwi", "b_value")),
        "gland_adc": card.gland_adc or _extend_range(gland_adc, [*map(_measure_adc, scans.get("adc", ()))]),
    }


def _measure_adc(subject: Subject) -> float:
    """Return the gland's median ADC in 10^-6 mm^2/s."""
    zones = subject.zones.crop(subject.zones.get_bounding_box())
    values = subject.case.images["adc"].resample(zones.grid).array[zones.array > 0]
    median = float(np.median(values[values > 0]))
    return median * infer_adc_scale(median)


def _extend_range(limits: tuple[float, float] | None, values: list[Any]) -> tuple[float, float] | None:
    if not values or None in values:
        return None if values else limits
    low, high = round(min(values) * (1 - RELATIVE_MARGIN), -1), round(max(values) * (1 + RELATIVE_MARGIN), -1)
    return min([low, *(limits or ())]), max([high, *(limits or ())])
