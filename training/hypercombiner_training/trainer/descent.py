"""Gradient descent, without file output or progress display."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import nn
from torch.optim import Optimizer

from hypercombiner.errors import InputError

MAX_LOSS = 1e4  # Losses start near 1.


class DivergedError(InputError):
    """The loss exceeded `MAX_LOSS`, or the loss or its gradient is not finite."""

    step: int


def run_descent(
    network: nn.Module,
    compute_gradient: Callable[[int], float],
    optimisers: Sequence[Optimizer],
    get_learning_rate: Callable[[int], float],
    steps: Iterable[int],
    max_norm: float | None = None,
) -> Iterator[tuple[int, float]]:
    """Take one optimiser step for each of `steps`, and yield the step and its loss after the update.

    `compute_gradient` back-propagates a step's loss and returns it. The gradient is clipped to `max_norm`.
    A parameter group's optional `lr_multiplier` scales its learning rate.
    """
    for step in steps:
        network.zero_grad()
        if not abs(loss := compute_gradient(step)) < MAX_LOSS:
            reason = f"the loss diverged to {loss:.3g} at step {step}; lower learning_rate"
            raise DivergedError(reason, step=step)
        if max_norm and not nn.utils.clip_grad_norm_(network.parameters(), max_norm).isfinite():
            reason = f"the gradient is not finite at step {step}; lower learning_rate"
            raise DivergedError(f"{reason}, or set mixed_precision = false", step=step)
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = get_learning_rate(step) * group.get("lr_multiplier", 1)
            optimiser.step()
        yield step, loss
