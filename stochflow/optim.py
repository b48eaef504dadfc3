"""Learning-rate schedules, and the update that every network but the flow trains with. The flow's is in train.py."""

import torch
from torch import Tensor, nn

from stochflow import devices


def warm_up(step: int, length: int = 50) -> float:
    """Learning-rate factor: linear growth to 1 over the first `length` steps."""
    return min(1, (step + 1) / length)


def linear_decay(step: int, steps: int) -> float:
    """Learning-rate factor: 1, then linear decay to 0 over the second half of the steps."""
    return min(1, 2 * (1 - step / steps))


def minimise(optimiser: torch.optim.Optimizer, loss: Tensor, lr: float, clip: bool = True) -> None:
    """One update on that loss, with the gradient clipped at norm 1. No other optimiser's weights get a gradient."""
    (group,) = optimiser.param_groups
    with devices.mixed_precision(False):  # the backward pass follows the forward one's types by itself
        loss.backward(inputs=group["params"])
    if clip:
        nn.utils.clip_grad_norm_(group["params"], 1.0)
    group["lr"] = lr
    optimiser.step()
    optimiser.zero_grad()
