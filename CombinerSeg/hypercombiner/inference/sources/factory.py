"""The choice of a source for each input of a case."""

from collections.abc import Collection, Iterable

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import DCE, IMAGES
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Volume
from hypercombiner.inference.sources.base import EvidenceSource
from hypercombiner.inference.sources.network import NetworkSource, RegionSampler
from hypercombiner.inference.sources.probability_map import ProbabilityMapSource
from hypercombiner.inference.sources.suv_curve import SuvCurveSource
from hypercombiner.models.network_models import LesionModel


def list_inputs(case: Case, model: LesionModel) -> tuple[str, ...]:
    """Return the case's own inputs, and those of its DCE maps that the model has a branch for."""
    branches = model.card.network.modalities
    return (*case.inputs, *(name for name in branches if name in DCE and name in case.images))


def is_supported(name: str, case: Case, model: LesionModel) -> bool:
    """Return whether there is a source that can encode the input `name`."""
    return name in (*model.card.network.modalities, "pet", *case.evidence)


def create_sources(
    names: Iterable[str], model: LesionModel, zones: Volume, region: Region, map_names: Collection[str] = ()
) -> dict[str, EvidenceSource]:
    """Create a source for each name. `zones` is on the case's canonical grid; `map_names` are user maps."""
    sampler = RegionSampler(model, zones, region)

    def create_source(name: str) -> EvidenceSource:
        if name in map_names or name not in IMAGES:
            return ProbabilityMapSource(name)
        if name == "pet" and name not in model.card.network.modalities:
            return SuvCurveSource()
        return NetworkSource(name, model, sampler)

    return {name: create_source(name) for name in names}
