"""An encoded case with its ground truth, on which any number of rules can be scored."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, chain
from typing import Self

import numpy as np
import torch

from hypercombiner.data.volume import Array, Volume
from hypercombiner.evaluation.ground_truth import GroundTruth
from hypercombiner.evaluation.match_table import AREAS, MATCH_DTYPE
from hypercombiner.inference.evidence import Evidence
from hypercombiner.inference.fusion import RULE_BATCH_SIZE, EncodedCase
from hypercombiner.rules import ZonalRule

MAX_THREADS = 4  # More threads would only wait for the GIL.
NO_MATCHES, NO_DISTANCES = np.zeros(0, MATCH_DTYPE), [np.nan] * len(AREAS)


@dataclass(frozen=True, eq=False)
class EvaluationCase:
    """Where a list of rules contains None, the rule does not apply to the case and its result is empty."""

    encoded: EncodedCase
    ground_truth: GroundTruth

    @classmethod
    def from_evidence(cls, evidence: Evidence, lesions: Volume | None = None) -> Self:
        """Use the mask `lesions`, on any grid, as the ground truth. By default there is no true lesion."""
        grid, min_volume_ml = evidence.region.zones.grid, evidence.models.lesions.card.smallest_lesion_ml
        mask = Volume(np.zeros(grid.shape, bool), grid)
        if lesions is not None:
            mask = lesions.resample_labels(evidence.case.grid.to_canonical())
        return cls(evidence, GroundTruth.from_mask(evidence.region, mask, min_volume_ml))

    def map_rules[T](self, function: Callable[[Array, float], T], rules: Sequence[ZonalRule]) -> Iterator[T]:
        """Yield `function(probability, threshold)` for each rule.

        A rule is too little work to parallelise internally, so each thread takes a batch of rules. Only a
        network with `full` conditioning uses all cores by itself.
        """

        def process_batch(batch: Sequence[ZonalRule]) -> list[T]:
            maps = zip(self.encoded.predict_probabilities(batch), batch, strict=True)
            return [function(probability, rule.threshold) for probability, rule in maps]

        batches = batched(rules, RULE_BATCH_SIZE)
        if self.encoded.needs_forward_pass or (thread_count := torch.get_num_threads()) == 1:
            yield from chain.from_iterable(map(process_batch, batches))
            return
        torch.set_num_threads(1)
        pool = ThreadPoolExecutor(min(thread_count, MAX_THREADS))
        try:
            yield from chain.from_iterable(pool.map(process_batch, batches))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(thread_count)

    def match_rules(self, rules: Sequence[ZonalRule | None], thresholds: Sequence[float]) -> list[Array]:
        """Return each rule's match-table rows at all of `thresholds`."""
        match = self.ground_truth.match_lesions
        return self._map_optional(lambda probability, _: match(probability, thresholds), rules, NO_MATCHES)

    def measure_distances(self, rules: Sequence[ZonalRule | None]) -> Array:
        """Return HD95 in mm, (rule, area), at each rule's own threshold."""
        return np.array(self._map_optional(self.ground_truth.compute_hd95, rules, NO_DISTANCES))

    def match_and_measure(
        self, rules: Sequence[ZonalRule | None], thresholds: Sequence[float]
    ) -> tuple[list[Array], Array]:
        """Return the results of `match_rules` and `measure_distances`, predicting each map only once."""
        truth = self.ground_truth

        def score_map(probability: Array, threshold: float) -> tuple[Array, list[float]]:
            return truth.match_lesions(probability, thresholds), truth.compute_hd95(probability, threshold)

        results = self._map_optional(score_map, rules, (NO_MATCHES, NO_DISTANCES))
        return [matches for matches, _ in results], np.array([distances for _, distances in results])

    def _map_optional[T](
        self, function: Callable[[Array, float], T], rules: Sequence[ZonalRule | None], default: T
    ) -> list[T]:
        results = iter(list(self.map_rules(function, list(filter(None, rules)))))
        return [next(results) if rule else default for rule in rules]
