"""Loading and saving of the models that are torch networks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from hypercombiner.data.volume import Array
from hypercombiner.models.cards import AnatomyCard, LesionCard
from hypercombiner.models.files import WEIGHTS_DIRECTORY, ModelFileError, read_model_file, write_model_file
from hypercombiner.models.metadata import BaseCard, ModelMetadata
from hypercombiner.networks.combiner import Combiner, CombinerEnsemble
from hypercombiner.networks.device import choose_device
from hypercombiner.networks.zones import ZoneNet

MODEL_KINDS = ("anatomy", "lesions")


@dataclass(frozen=True, eq=False)
class Model[CardT: BaseCard, NetworkT: nn.Module](ModelMetadata[CardT]):
    """A network and its card."""

    network: NetworkT

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device


type AnatomyModel = Model[AnatomyCard, ZoneNet]
type LesionModel = Model[LesionCard, Combiner]


@dataclass(frozen=True)
class Models:
    anatomy: AnatomyModel
    lesions: LesionModel


def load_models(path: str | Path | None = None, device: str = "auto") -> Models:
    """Load the anatomy and lesion models from `path`, and the bundled one for any that it lacks.

    `path` is a model file, or a directory with `anatomy.safetensors`, `lesions.safetensors` or both.
    """
    target, paths = choose_device(device), [] if path is None else [Path(path)]
    if paths and paths[0].is_dir():
        paths = [file for kind in MODEL_KINDS if (file := paths[0] / f"{kind}.safetensors").exists()]
        if not paths:
            reason = "the directory contains neither anatomy.safetensors nor lesions.safetensors"
            raise ModelFileError(reason, problem="missing", sources=(str(path),))
    models: dict[str, Any] = {model.card.kind: model for model in (load_model(p, target) for p in paths)}
    for kind in MODEL_KINDS:
        models[kind] = models.get(kind) or load_model(WEIGHTS_DIRECTORY / f"{kind}.safetensors", target)
    return Models(**models)


def select_held_out_member(model: LesionModel, patient_hashes: Collection[str]) -> LesionModel | None:
    """Return the ensemble member for which nothing was fitted on this patient, as a model of its own."""
    for index, member in enumerate(model.card.members):
        held_out = set(member.held_out_patients)
        if (known := set(patient_hashes) & set(model.card.training_patients)) and known <= held_out:
            assert isinstance(model.network, CombinerEnsemble)
            patients = tuple(patient for patient in model.card.training_patients if patient not in held_out)
            fields = {"threshold": member.threshold, "defaults": member.defaults, "members": ()}
            fields |= {"training_patients": patients, "validation_patients": patients}
            return Model(
                model.card.model_copy(update=fields), model.network.get_member(index), sha256=model.sha256
            )
    return None


def load_bundled_anatomy(device: torch.device) -> AnatomyModel:
    return cast(AnatomyModel, load_model(WEIGHTS_DIRECTORY / "anatomy.safetensors", device))


def load_model(path: Path, device: torch.device) -> AnatomyModel | LesionModel:
    """Load one anatomy or lesion model file."""
    model: Model[Any, Any] = read_network_model(path, device, [AnatomyCard, LesionCard], _build_network)
    return model


def read_network_model[CardT: BaseCard, NetworkT: nn.Module](
    path: Path,
    device: torch.device,
    card_types: Sequence[type[CardT]],
    build_network: Callable[[CardT], NetworkT],
) -> Model[CardT, NetworkT]:
    """Load a file's weights into `build_network(card)`, and prepare the network for inference."""

    def build_model(card: CardT, arrays: dict[str, Array]) -> Model[CardT, NetworkT]:
        network, weights = build_network(card), {name: torch.tensor(array) for name, array in arrays.items()}
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise ModelFileError("the weights do not fit the card's network", problem="weights") from error
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise ModelFileError("some weights are not finite", problem="weights")
        return Model(card, network)

    model = read_model_file(path, card_types, build_model)
    for weight in model.network.to(device).eval().requires_grad_(False).parameters():
        if weight.ndim == 5:
            weight.data = weight.data.to(memory_format=torch.channels_last_3d)
    return model


def save_model(card: BaseCard, network: nn.Module, path: Path) -> None:
    weights = get_storable_weights(network)
    write_model_file(path, card, {name: weight.numpy() for name, weight in weights.items()})


def get_storable_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return the state dict on the CPU, with 3D convolution kernels in float16 to halve the file size."""
    return {
        name: (weight.half() if weight.ndim == 5 else weight).contiguous().cpu()
        for name, weight in network.state_dict().items()
    }


def _build_network(card: AnatomyCard | LesionCard) -> Any:
    if card.kind == "anatomy":
        return ZoneNet(card.network)
    members = [Combiner(card.network) for _ in card.members]
    return CombinerEnsemble(members) if members else Combiner(card.network)
