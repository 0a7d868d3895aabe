"""ADC and SUV statistics within each lesion."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
from scipy import ndimage

from hypercombiner.data.case import Case
from hypercombiner.data.checks import MIN_COVERAGE, UnusableImageError, infer_adc_scale
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Volume

type Measures = Mapping[str, Callable[[Array], Any]]
type Statistics = dict[int, dict[str, float]]
"""By lesion label. A lesion has no entry if the image is unusable or misses much of the lesion."""

ADC_MEASURES: Measures = {
    "mean": np.mean,
    "median": np.median,
    "p10": partial(np.percentile, q=10),
    "min": np.min,
}
SUV_MEASURES: Measures = {"max": np.max, "mean": np.mean, "median": np.median}


class LabelledRegion(Protocol):
    """The fields of a `Result` that the measurements need."""

    @property
    def region(self) -> Region: ...
    @property
    def labels(self) -> Array: ...
    @property
    def evidence(self) -> Mapping[str, Array]: ...


def measure_adc(case: Case, result: LabelledRegion) -> Statistics:
    """Return ADC statistics in 10^-6 mm^2/s, whatever the image's unit."""
    if "adc" not in case.images or "adc" not in result.evidence:
        return {}
    image = case.get_masked_image("adc")
    gland, adc = image.sample_nearest(result.region.gland_sample), _sample_lesions(image, result)
    adc[adc <= 0] = np.nan  # The scanner masked noise here, or its fit failed.
    try:
        scale = infer_adc_scale(float(np.median(gland[gland > 0])))
    except UnusableImageError:
        return {}
    return _compute_statistics(adc * scale, result.labels, ADC_MEASURES)


def measure_suv(case: Case, result: LabelledRegion) -> Statistics:
    if "pet" not in case.images or "pet" not in result.evidence:
        return {}
    suv = _sample_lesions(case.get_masked_image("pet"), result)
    return _compute_statistics(suv, result.labels, SUV_MEASURES)


def _sample_lesions(image: Volume, result: LabelledRegion) -> Array:
    """Return the nearest value, or NaN, at each lesion voxel. Interpolation would flatten the extremes."""
    region = result.region
    return image.sample_nearest(region.zones.grid.to_positions(region.get_indices(result.labels > 0)))


def _compute_statistics(values: Array, labels: Array, measures: Measures) -> Statistics:
    statistics = {}
    for label, members in ndimage.value_indices(labels[labels > 0]).items() if values.size else ():
        is_known = ~np.isnan(values[members])
        if is_known.mean() >= MIN_COVERAGE:
            known = values[members][is_known]
            statistics[int(label)] = {name: float(measure(known)) for name, measure in measures.items()}
    return statistics
