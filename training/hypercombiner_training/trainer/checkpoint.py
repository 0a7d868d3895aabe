"""Checkpoints from which an interrupted run resumes exactly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from hypercombiner.errors import InputError, add_error_context
from hypercombiner.utils.filesystem import write_atomically


class CheckpointError(InputError):
    """A checkpoint is damaged, or belongs to another run, other patients or another network."""

    problem: Literal["damaged", "run", "patients", "network"]


@dataclass(frozen=True)
class Checkpoint:
    """The weights and optimiser states. No random state is stored, because each step is seeded separately."""

    path: Path
    run_digest: str = ""
    """The digest of the recipe and the training data."""
    patient_digest: str = ""
    """The digest of the training patients."""

    def save_state(self, step: int, network: nn.Module, optimisers: list[Optimizer]) -> None:
        tensors = dict(network.state_dict())
        for number, optimiser in enumerate(optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{name}": value for name, value in state.items()}
        metadata = {"step": str(step), "run": self.run_digest, "patients": self.patient_digest}
        with write_atomically(self.path) as temporary_path:
            save_file({name: value.contiguous() for name, value in tensors.items()}, temporary_path, metadata)

    def restore_state(self, network: nn.Module, optimisers: list[Optimizer]) -> int:
        """Restore the weights and optimiser states if the file exists, and return the completed steps."""
        if not self.path.exists():
            return 0
        metadata, tensors = self._read_file()
        if metadata.get("run") != self.run_digest:
            reason = f"{self.path} belongs to another recipe or other data; delete it or write elsewhere"
            raise CheckpointError(reason, problem="run", option="output_directory")
        self._load_network(network, tensors)
        states = [optimiser.state_dict() for optimiser in optimisers]
        for key, value in tensors.items():
            if "/" in key:
                number, index, name = key.split("/")
                states[int(number)]["state"].setdefault(int(index), {})[name] = value
        for optimiser, state in zip(optimisers, states, strict=True):
            optimiser.load_state_dict(state)
        return int(metadata["step"])

    def load_weights(self, network: nn.Module) -> None:
        """Load the weights of any run on the same training patients, whether or not it finished."""
        metadata, tensors = self._read_file()
        if self.patient_digest and metadata.get("patients", self.patient_digest) != self.patient_digest:
            reason = f"{self.path} was trained on patients other than the training set of this split"
            raise CheckpointError(reason, problem="patients")
        self._load_network(network, tensors)

    def _read_file(self) -> tuple[dict[str, str], dict[str, Tensor]]:
        try:
            with add_error_context(self.path), safe_open(self.path, "pt") as file:
                # The tensors are cloned because Windows cannot replace a file that is still mapped.
                return file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            reason = f"{self.path} is damaged ({error}); delete it to restart the training"
            raise CheckpointError(reason, problem="damaged") from error

    def _load_network(self, network: nn.Module, tensors: dict[str, Tensor]) -> None:
        try:
            network.load_state_dict({name: value for name, value in tensors.items() if "/" not in name})
        except RuntimeError as error:
            raise CheckpointError(f"{self.path} does not match model.network", problem="network") from error
