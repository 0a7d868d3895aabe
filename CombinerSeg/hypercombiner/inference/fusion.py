"""Late fusion: the application of rules to encoded inputs. All results and all rule scores use it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch

from hypercombiner.data.case import Case
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Volume
from hypercombiner.inference.sources.base import Encoding, EvidenceSource
from hypercombiner.inference.sources.factory import create_sources
from hypercombiner.models.network_models import LesionModel
from hypercombiner.rules import LinearMixture, Rule, ZonalRule

RULE_BATCH_SIZE = 16

type _SpanEvidence = dict[tuple[Rule, slice], dict[str, Array]]
"""The maps by input name, for each zone rule and the span of region voxels that it applies to."""


@dataclass(frozen=True, eq=False)
class EncodedCase:
    """The encoded inputs of one case, by name. All maps have one float32 value per region voxel."""

    region: Region
    sources: Mapping[str, EvidenceSource]
    encodings: Mapping[str, Encoding]

    @staticmethod
    def from_case(case: Case, zones: Volume, model: LesionModel, names: Iterable[str]) -> "EncodedCase":
        """Encode the inputs `names` with no alignment or sequence check. `zones` is on a canonical grid."""
        region = Region.from_zones(zones, model.card.margin_mm)
        sources = create_sources(names, model, zones, region, case.evidence)
        encodings = {name: source.encode_case(case, region) for name, source in sources.items()}
        return EncodedCase(region, sources, encodings)

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], zones: Volume, model: LesionModel) -> "EncodedCase":
        """Restore the output of `to_arrays`, given the same zones and model. Other keys are ignored."""
        encodings = {}
        for name in (key.removeprefix("features.") for key in arrays if key.startswith("features.")):
            features = arrays[f"features.{name}"]
            on_device = torch.as_tensor(features, device=model.device) if features.ndim > 1 else features
            encodings[name] = Encoding(on_device, arrays[f"missing.{name}"])
        region = Region.from_zones(zones, model.card.margin_mm)
        map_names = [name for name, encoding in encodings.items() if encoding.features.ndim == 1]
        return EncodedCase(region, create_sources(encodings, model, zones, region, map_names), encodings)

    def to_arrays(self) -> dict[str, Array]:
        """Return the features and the missing-data indices, for a cache."""
        arrays = {}
        for name, encoding in self.encodings.items():
            arrays[f"features.{name}"] = torch.as_tensor(encoding.features).cpu().numpy()
            arrays[f"missing.{name}"] = encoding.missing_indices
        return arrays

    @property
    def needs_forward_pass(self) -> bool:
        """Whether each new rule runs a whole network."""
        return any(source.needs_forward_pass for source in self.sources.values())

    def fuse_evidence(self, rule: ZonalRule) -> tuple[dict[str, Array], Array]:
        """Return the map of every input, conditioned on `rule`, and the probability that the rule gives."""
        evidence = self._predict_evidence([rule], all_inputs=True)
        maps = {name: np.concatenate([part[name] for part in evidence.values()]) for name in self.encodings}
        return maps, self._apply_rule(rule, evidence)

    def predict_own_evidence(self, name: str) -> Array:
        """Return an input's evidence under the rule that uses only it, with NaN where it has no data."""
        encoding = self.encodings[name]
        (evidence,) = self.sources[name].predict_evidence(encoding, [LinearMixture([name], [1])])
        evidence[encoding.missing_indices] = np.nan
        return np.asarray(evidence)

    def predict_probabilities(self, rules: Sequence[ZonalRule]) -> Iterator[Array]:
        """Yield each rule's probability map, equal to that of `fuse_evidence` up to rounding.

        Rules are evaluated in batches, on only the inputs that they use. Several threads may call this at
        once, unless `needs_forward_pass` is true.
        """
        for batch in batched(rules, 1 if self.needs_forward_pass else RULE_BATCH_SIZE):
            evidence = self._predict_evidence(batch, all_inputs=False)
            yield from (self._apply_rule(rule, evidence) for rule in batch)

    def _split_rule(self, rule: ZonalRule) -> list[tuple[Rule, slice]]:
        """Return each distinct zone rule, with the span of region voxels that it applies to."""
        if rule.peripheral == rule.transition:
            return [(rule.peripheral, slice(0, len(self.region.voxels)))]
        return [(rule.by_zone[zone], span) for zone, span in self.region.spans.items()]

    def _predict_evidence(self, rules: Sequence[ZonalRule], *, all_inputs: bool) -> _SpanEvidence:
        """Call each source once per span, with all of the zone rules that apply there."""
        for rule in rules:
            rule.require_inputs(self.encodings)
        evidence: _SpanEvidence = {key: {} for rule in rules for key in self._split_rule(rule)}
        for span in {span for _, span in evidence}:
            span_rules = [zone_rule for zone_rule, rule_span in evidence if rule_span == span]
            for name, encoding in self.encodings.items():
                if input_rules := [rule for rule in span_rules if all_inputs or name in rule.used_inputs]:
                    maps = self.sources[name].predict_evidence(encoding, input_rules, span)
                    self._zero_missing_voxels(maps, name, span)
                    for zone_rule, values in zip(input_rules, maps, strict=True):
                        evidence[zone_rule, span][name] = values
        return evidence

    def _apply_rule(self, rule: ZonalRule, evidence: _SpanEvidence) -> Array:
        probability = np.empty(len(self.region.voxels), np.float32)
        for zone_rule, span in self._split_rule(rule):
            maps = evidence[zone_rule, span]
            probability[span] = zone_rule(maps) if maps else zone_rule.corners(())[0]  # Or it is constant.
            if not zone_rule.is_monotone:  # "Not DWI" must not be positive where DWI has no data.
                for name in zone_rule.used_inputs:
                    self._zero_missing_voxels(probability[span], name, span)
        return probability

    def _zero_missing_voxels(self, values: Array, name: str, span: slice) -> None:
        """Set `values` (..., voxel of `span`) to 0 where the input `name` has no data."""
        if (indices := self.encodings[name].missing_indices).size:
            values[..., indices[(span.start <= indices) & (indices < span.stop)] - span.start] = 0
