"""Automatic selection of newly loaded volumes, which never undoes the user's own selection."""

from CombinerSegLib.scene.state import Node
from CombinerSegLib.scene.studies import suggest_inputs
from hypercombiner.data.modalities import MRI


class Autofill:
    def __init__(self) -> None:
        self._seen: set[Node] = set()

    def skip_loaded_volumes(self) -> None:
        self._seen |= set(suggest_inputs().values())

    def fill_inputs(self, inputs: dict[str, Node]) -> dict[str, Node]:
        """Return `inputs` with the volumes that have not been suggested before.

        A new T2W, or a replacement for an MRI input, may be another patient's, and so replaces all inputs.
        """
        suggestion, ignored = suggest_inputs(), self._seen | set(inputs.values())
        self._seen |= set(suggestion.values())
        new = {role: node for role, node in suggestion.items() if node not in ignored}
        if "t2w" in new or any(role in inputs for role in MRI if role in new):
            return suggestion
        return inputs | new
