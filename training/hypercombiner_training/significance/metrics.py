"""Cross-validation metrics and the calibration plot of a significance classifier."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit
from scipy.stats import binomtest, rankdata

from hypercombiner.data.volume import Array
from hypercombiner.evaluation.bootstrap import compute_percentile_interval, draw_resamples
from hypercombiner.significance.card import PatchConfig
from hypercombiner.significance.contrast import get_patch_centre
from hypercombiner_training.significance.findings import FindingDataset
from hypercombiner_training.significance.selection import compute_drift, fit_calibration

BIN_COUNT = 5
BASELINE_NAME = "Centre ADC"


def compute_auroc(scores: Array, significant: Array) -> float:
    """Return the mean AUROC over any leading axes of `scores`. scikit-learn's is too slow to bootstrap."""
    positives, negatives = significant.sum(), (~significant).sum()
    return float((rankdata(scores, axis=-1)[..., significant].mean() - (positives + 1) / 2) / negatives)


def compute_baseline_scores(findings: FindingDataset, config: PatchConfig) -> Array | None:
    """Return the negated ADC at each finding's centre, a baseline with no fitted parameters."""
    if "adc" not in config.pixel_mm:
        return None
    channel = list(config.pixel_mm).index("adc")
    return np.asarray(-findings.patches[:, channel, *get_patch_centre(config.size)])


def compute_metrics(findings: FindingDataset, config: PatchConfig, logits: Array) -> dict[str, float]:
    """Score out-of-fold `logits`, which are (seed, scan, finding). Scan 0 is the real scan."""
    targets, scores = findings.significant, logits[:, 0]
    groups = [np.flatnonzero(findings.patients == patient) for patient in np.unique(findings.patients)]
    resamples = (np.concatenate([groups[index] for index in row]) for row in draw_resamples(len(groups))[0])
    # The first sample is the data itself. AUROC is undefined for a resample with only one class.
    samples = [np.arange(len(findings)), *(rows for rows in resamples if 0 < targets[rows].mean() < 1)]

    def bootstrap_auroc(values: Array) -> Array:
        return np.array([compute_auroc(values[..., rows], targets[rows]) for rows in samples])

    metrics = _summarise_bootstrap("AUROC", aurocs := bootstrap_auroc(scores))
    if len(scores) > 1:
        metrics["AUROC, deviation over seeds"] = np.std([compute_auroc(s, targets) for s in scores], ddof=1)
    if (baseline := compute_baseline_scores(findings, config)) is not None:
        baseline_aurocs = bootstrap_auroc(baseline)
        metrics |= _summarise_bootstrap(f"{BASELINE_NAME}: AUROC", baseline_aurocs)
        metrics |= _summarise_bootstrap(f"{BASELINE_NAME}: gain over it", aurocs - baseline_aurocs)
    for zone in filter(None, np.unique(findings.zones)):
        if len(set(targets[in_zone := findings.zones == zone])) == 2:
            metrics[f"AUROC in zone {zone}"] = compute_auroc(scores[:, in_zone], targets[in_zone])
    metrics |= {
        "Brier score": np.mean((expit(scores) - targets) ** 2),
        "Brier score of the prevalence alone": targets.var(),
        "Calibration slope": np.mean([fit_calibration(row, targets)[0] for row in scores]),
        "Mean probability": expit(scores).mean(),
        "Prevalence": targets.mean(),
        "Change under simulated rescans, 95th percentile": np.mean(list(map(compute_drift, logits))),
    }
    return {name: round(float(value), 4) for name, value in metrics.items()}


def plot_calibration(probabilities: Array, targets: Array, path: Path) -> None:
    """Plot the observed against the predicted probability, in bins of equal size."""
    figure = Figure((5, 5), layout="constrained")
    axes = figure.subplots()
    axes.plot((0, 1), (0, 1), color="0.8", linewidth=1)
    for indices in np.array_split(probabilities.argsort(), BIN_COUNT):
        interval = binomtest(int(targets[indices].sum()), len(indices)).proportion_ci(method="wilson")
        axes.plot([probabilities[indices].mean()] * 2, interval, color="C0")
        axes.plot(probabilities[indices].mean(), targets[indices].mean(), "o", color="C0")
    axes.plot(probabilities, np.where(targets, 0.985, 0.015), "|", color="0.3", alpha=0.4)
    axes.set(xlabel="Predicted probability (out of fold)", ylabel="Fraction significant (95% interval)")
    axes.set(xlim=(0, 1), ylim=(0, 1), title=f"{len(targets)} findings in {BIN_COUNT} equal bins")
    figure.savefig(path, dpi=100)


def _summarise_bootstrap(name: str, values: Array) -> dict[str, Any]:
    """Return the first of `values`, and the 95% interval of the others."""
    low, high = compute_percentile_interval(values[1:])
    return {name: values[0], f"{name}, 95% from": low, f"{name}, 95% to": high}
