"""Observation of VTK events on a changing set of nodes."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from slicer.util import VTKObservationMixin


class NodeObserver:
    """Call `callback`, without arguments, when an observed node emits one of `events`."""

    def __init__(self, events: Sequence[int], callback: Callable[[], object], *nodes: Any) -> None:
        self._events, self._callback, self._observations = events, callback, VTKObservationMixin()
        self.observe_nodes(*nodes)

    def observe_nodes(self, *nodes: Any) -> None:
        """Observe `nodes` instead of the previous ones. None is ignored."""
        self._observations.removeObservers()
        for node, event in product(filter(None, nodes), self._events):
            self._observations.addObserver(node, event, self._on_event)

    def _on_event(self, *_: object) -> None:
        self._callback()
