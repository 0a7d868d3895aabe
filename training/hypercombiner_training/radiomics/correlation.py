"""The correlation study of Chan et al.: voxel value distributions, and correlations between images."""

import itertools
from collections.abc import Mapping

from scipy import stats

from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.volume import Array
from hypercombiner_training.reporting.markdown import format_table

SIGNIFICANCE_LEVEL = 0.05
CAVEAT = (
    "The tests assume independent voxels, but voxels are not independent: they are interpolated, adjacent "
    "and grouped by patient. Every p-value is therefore too small. Treat the statistics as descriptive."
)

type TestResults = dict[str, tuple[float, float]]
"""The statistic and the p-value of each comparison."""


def run_distribution_tests(images: Mapping[str, Array], is_tumour: Array) -> TestResults:
    """Run Kolmogorov-Smirnov tests of each tissue against a fitted normal distribution and each other."""
    results = {}
    for name, values in images.items():
        label, tumour, benign = get_display_name(name), values[is_tumour], values[~is_tumour]
        results[f"{label}, tumour against normal"] = stats.kstest(stats.zscore(tumour), "norm")
        results[f"{label}, benign against normal"] = stats.kstest(stats.zscore(benign), "norm")
        results[f"{label}, tumour against benign"] = stats.ks_2samp(tumour, benign, method="asymp")
    return results


def run_correlation_tests(images: Mapping[str, Array], is_tumour: Array) -> TestResults:
    """Return Spearman correlations in tumour voxels, with Bonferroni-corrected p-values.

    PET is paired with each other image. Without PET, all pairs are tested.
    """
    pairs = [pair for pair in itertools.combinations(images, 2) if "pet" in pair or "pet" not in images]
    results = {}
    for pair in pairs:
        rho, p_value = stats.spearmanr(*(images[name][is_tumour] for name in pair))
        results[" with ".join(map(get_display_name, pair))] = rho, min(p_value * len(pairs), 1)
    return results


def format_correlation_report(images: Mapping[str, Array], is_tumour: Array, data_description: str) -> str:
    """Return correlations.md. `images` and `is_tumour` have one value per sampled voxel."""
    paragraphs = [
        "# Correlation study",
        data_description,
        f"The training sample has {is_tumour.sum():,} tumour and {(~is_tumour).sum():,} benign voxels. ADC "
        "and SUV keep their units. The other images are standardised within each gland.",
        CAVEAT,
        "## Kolmogorov-Smirnov tests",
        _format_results(run_distribution_tests(images, is_tumour), "D", "p"),
        "## Spearman correlations in tumour",
        _format_results(run_correlation_tests(images, is_tumour), "rho", "Bonferroni-corrected p"),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _format_results(results: TestResults, statistic_header: str, p_header: str) -> str:
    if not results:
        return "These tests need at least two images."
    rows = [
        (name, f"{statistic:.3f}", f"{p_value:.2g}", "yes" if p_value < SIGNIFICANCE_LEVEL else "no")
        for name, (statistic, p_value) in results.items()
    ]
    return format_table(("Test", statistic_header, p_header, f"p < {SIGNIFICANCE_LEVEL}"), rows)
