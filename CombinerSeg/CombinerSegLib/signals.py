"""Signals and timers for objects that are not widgets."""

from collections.abc import Callable
from typing import Any

import qt

type Callback = Callable[[], object]


class Signal:
    """Call each connected callback, without arguments, in the order of connection."""

    def __init__(self) -> None:
        self._callbacks: list[Callback] = []

    def connect(self, callback: Callback) -> None:
        self._callbacks.append(callback)

    def disconnect(self, callback: Callback) -> None:
        self._callbacks.remove(callback)

    def emit(self) -> None:
        for callback in tuple(self._callbacks):
            callback()


def create_timer(interval_ms: int, callback: Callback, *, repeats: bool = False) -> Any:
    timer = qt.QTimer()
    timer.interval = interval_ms
    timer.setSingleShot(not repeats)
    timer.timeout.connect(callback)
    return timer
