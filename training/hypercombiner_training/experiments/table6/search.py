"""A random hyperparameter search for each architecture, followed by repeated runs of the best setting."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from tqdm import tqdm, trange

from hypercombiner.networks.classifiers import ClassifierConfig
from hypercombiner.networks.crf import CRFConfig
from hypercombiner.significance.card import PatchConfig
from hypercombiner.utils.cache import ArrayCache, Arrays
from hypercombiner.utils.digest import compute_digest
from hypercombiner_training.significance.findings import FindingDataset
from hypercombiner_training.significance.fitting import NetworkTrainer, compute_cross_entropy, predict_logits
from hypercombiner_training.significance.metrics import compute_auroc
from hypercombiner_training.significance.recipe import Table6Config, Table6Row, TrainingConfig

type Configuration = tuple[ClassifierConfig, TrainingConfig]


@dataclass(frozen=True)
class RowResult:
    """A row's selected configuration, and the metrics of each of its test runs."""

    network: ClassifierConfig
    training: TrainingConfig
    runs: list[dict[str, float]]

    def get_values(self, metric: str) -> list[float]:
        return [run[metric] for run in self.runs]


def sample_configurations(config: Table6Config, row: Table6Row, seed: int) -> list[Configuration]:
    """Sample from the search space. All rows get the same samples, apart from their fixed values."""
    rng, configurations = np.random.default_rng(seed), []
    for _ in range(config.configurations):
        values = {name: choices[rng.integers(len(choices))] for name, choices in config.search}
        crf = {name: values.pop(name) for name in ("alpha", "beta", "gamma")}
        crf = (crf if row.network.has_crf else {}) | row.network.crf.model_dump(exclude_unset=True)
        values |= config.training.model_dump(exclude_unset=True) | row.training.model_dump(exclude_unset=True)
        network = row.network.model_copy(update={"crf": CRFConfig(**crf)})
        configurations.append((network, TrainingConfig(**values)))
    return configurations


@dataclass(frozen=True)
class RandomSearch:
    """`datasets` has the keys "training", "validation" and "test". Finished runs are stored in `cache`."""

    datasets: dict[str, FindingDataset]
    patch_config: PatchConfig
    cache: ArrayCache
    device: torch.device

    @cached_property
    def data_digest(self) -> str:
        return compute_digest(self.patch_config, [(d.patches, d.significant) for d in self.datasets.values()])

    def evaluate_rows(self, config: Table6Config, seed: int) -> dict[str, RowResult]:
        """Select each row's configuration, and test it with seeds that were not used for the selection."""
        seeds, results = range(seed, seed + config.tries), {}

        def compute_selection_score(configuration: Configuration) -> float:
            return float(np.mean([self._get_metrics(*configuration, s)["validation AUROC"] for s in seeds]))

        for row in tqdm(config.rows, "Searching", unit="row"):
            best = max(sample_configurations(config, row, seed), key=compute_selection_score)
            results[row.name] = RowResult(*best, runs=[])
        for repeat in trange(config.repeats, desc="Repeating", unit="repeat"):
            for result in results.values():
                result.runs.append(self._get_metrics(result.network, result.training, seeds.stop + repeat))
        return results

    def _get_metrics(self, config: ClassifierConfig, training: TrainingConfig, seed: int) -> dict[str, float]:
        key = compute_digest(self.data_digest, config, training, seed)
        metrics = self.cache.get_or_compute(key, lambda: self._run_trial(config, training, seed))
        return {name: float(value) for name, value in metrics.items()}

    def _run_trial(self, config: ClassifierConfig, training: TrainingConfig, seed: int) -> Arrays:
        trainer = NetworkTrainer(self.patch_config, training, seed, self.device)
        network, metrics = trainer.fit(config, self.datasets["training"], self.datasets["validation"]), {}
        for name, dataset in self.datasets.items():
            logits = predict_logits(network, dataset.patches)
            metrics[f"{name} loss"] = np.array(compute_cross_entropy(logits, dataset.significant))
            metrics[f"{name} AUROC"] = np.array(compute_auroc(logits, dataset.significant))
        return metrics
