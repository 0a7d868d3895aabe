from dataclasses import replace

import pytest
import torch

from hypercombiner.inference.evidence import Evidence
from hypercombiner.models.network_models import Model
from hypercombiner.networks.combiner import Combiner, CombinerConfig
from hypercombiner.networks.unet import UNetConfig


@pytest.fixture(scope="session")
def zoned_case(phantom):
    return replace(phantom.case, zones=phantom.zones)


@pytest.fixture(scope="session", params=["head", "full", "none"])
def conditioned_models(request, models):
    """Return models whose lesion network has random weights, for each kind of conditioning."""
    torch.manual_seed(0)
    config = CombinerConfig(conditioning=request.param, unet=UNetConfig((4, 4), (4, 4, 4), planar_levels=1))
    network = Combiner(config).eval()
    for name, weight in network.named_parameters():
        if name.endswith("directions"):
            torch.nn.init.normal_(weight)
    card = models.lesions.card.model_copy(update={"network": config, "cautions": {}})
    return replace(models, lesions=Model(card, network))


@pytest.fixture(scope="session")
def conditioned_evidence(zoned_case, conditioned_models):
    return Evidence.gather(zoned_case, conditioned_models)
