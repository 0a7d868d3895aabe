"""Running the Table 6 experiment, and reporting its results beside the published ones."""

from pathlib import Path
from statistics import mean, stdev

import torch
from matplotlib.figure import Figure
from scipy.stats import ranksums

from hypercombiner.errors import report_write_errors
from hypercombiner.utils.cache import ArrayCache
from hypercombiner.utils.tables import write_csv
from hypercombiner_training.experiments.table6.search import RandomSearch, RowResult
from hypercombiner_training.reporting.markdown import format_table
from hypercombiner_training.significance.findings import load_findings, require_both_classes
from hypercombiner_training.significance.metrics import BASELINE_NAME, compute_auroc, compute_baseline_scores
from hypercombiner_training.significance.recipe import SignificanceRecipe

METRICS = ("training loss", "test loss", "training AUROC", "test AUROC")
PUBLISHED_AUROC = {
    "XmasNet": (0.517, 0.101),
    "AlexNet": (0.588, 0.051),
    "VGG16": (0.707, 0.050),
    "ResNet": (0.520, 0.100),
    "XmasNet-CRFpp": (0.388, 0.303),
    "CRF-XmasNet": (0.573, 0.191),
    "CRF-AlexNet": (0.598, 0.169),
    "CRF-VGG16": (0.615, 0.147),
}
"""The mean and standard deviation of test AUROC in Table 6 of Lapa et al., Applied Sciences, 2020."""


def run_table6(
    recipe: SignificanceRecipe, cohort: Path, output_directory: Path, device: torch.device
) -> Path:
    """Write table6.md, table6.csv and table6.png, and return the first."""
    config, card, path = recipe.experiment, recipe.model, output_directory / "table6.md"
    assert config
    findings, folds = load_findings(recipe, cohort)
    is_validation, is_test = folds == recipe.split.validation_fold, folds == config.test_fold
    masks = {"training": ~is_validation & ~is_test, "validation": is_validation, "test": is_test}
    datasets = {name: findings[mask] for name, mask in masks.items()}
    for name, dataset in datasets.items():
        require_both_classes(dataset.significant, f"the {name} set")
    search = RandomSearch(datasets, card.patches, ArrayCache(output_directory / "runs"), device)
    results = search.evaluate_rows(config, recipe.seed)

    paragraphs = [
        f"# {card.name}",
        f"{card.training_data} {card.limits}",
        " ".join(f"{name.capitalize()}: {dataset.describe_size()}." for name, dataset in datasets.items()),
        f"Mean ± standard deviation over {config.repeats} runs of each network's best configuration. It was "
        f"selected from {config.configurations} by validation AUROC in {config.tries} separate run(s).",
        _format_results(results),
    ]
    if (baseline := compute_baseline_scores(datasets["test"], card.patches)) is not None:
        auroc = compute_auroc(baseline, datasets["test"].significant)
        paragraphs.append(f"The baseline, {BASELINE_NAME}, has a test AUROC of {auroc:.3f}.")
    paragraphs += ["## Configurations", _format_configurations(results), "## Rank-sum tests"]
    paragraphs += ["Uncorrected p-values for test AUROC. All runs share one test set; only seeds vary."]
    with report_write_errors(output_directory):
        _plot_results(results, path.with_suffix(".png"))
        rows = [{"network": name, **run} for name, result in results.items() for run in result.runs]
        write_csv(path.with_suffix(".csv"), rows)
        path.write_text("\n\n".join([*paragraphs, _format_p_values(results)]) + "\n", encoding="utf-8")
    return path


def _format_results(results: dict[str, RowResult]) -> str:
    rows = []
    for name, result in results.items():
        pairs = [(mean(values), stdev(values)) for values in map(result.get_values, METRICS)]
        pairs.append(PUBLISHED_AUROC[result.network.architecture])
        rows.append([name, *(f"{centre:.3f} ± {deviation:.3f}" for centre, deviation in pairs)])
    return format_table(["Network", *map(_capitalise_first, METRICS), "Published test AUROC"], rows)


def _format_configurations(results: dict[str, RowResult]) -> str:
    rows = []
    for name, result in results.items():
        network, training = result.network, result.training
        flags = ", Nesterov" * (training.optimiser == "sgd" and training.nesterov)
        flags += ", AMSGrad" * (training.optimiser == "adam" and training.amsgrad)
        numbers = network.width, training.batch, training.learning_rate, training.momentum, training.decay
        kernels = f"{network.crf.alpha:g}, {network.crf.beta:g}, {network.crf.gamma:g}" * network.has_crf
        rows.append([name, training.optimiser + flags, *(f"{number:g}" for number in numbers), kernels])
    header = "Network", "Optimiser", "Width", "Batch", "Learning rate", "Momentum", "Decay", "CRF kernels"
    return format_table(header, rows)


def _format_p_values(results: dict[str, RowResult]) -> str:
    """Return the lower triangle of the pairwise tests."""
    aurocs, rows = [result.get_values("test AUROC") for result in results.values()], []
    for index, name in enumerate(results):
        p_values = [f"{ranksums(aurocs[index], other).pvalue:.2g}" for other in aurocs[:index]]
        rows.append([name, *p_values, *[""] * (len(results) - index)])
    return format_table(["", *results], rows)


def _plot_results(results: dict[str, RowResult], path: Path) -> None:
    figure = Figure((8, 7), layout="constrained")
    panels = figure.subplots(2, sharex=True)
    for axes, metric in zip(panels, ("test loss", "test AUROC"), strict=True):
        axes.boxplot([result.get_values(metric) for result in results.values()], manage_ticks=False)
        axes.set_ylabel(_capitalise_first(metric))
    positions = range(1, len(results) + 1)
    published = [PUBLISHED_AUROC[result.network.architecture][0] for result in results.values()]
    panels[1].plot(positions, published, "x", label="Published mean, on the paper's patches")
    panels[1].set_xticks(positions, list(results), parse_math=False, rotation=30, ha="right")
    figure.legend(loc="outside upper right", frameon=False)
    figure.savefig(path, dpi=100)


def _capitalise_first(text: str) -> str:
    return text[0].upper() + text[1:]
