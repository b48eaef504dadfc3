"""TorchCFM's usual training loop, which `bench` and `race` measure ours against.

It is its UNet and its matcher in eager float32, with Adam, clipping and an average of the weights. Only these two
experiments need it: pip install --no-deps torchcfm POT
"""

import copy
from collections.abc import Callable, Sequence
from itertools import count

import torch
import torch.nn.functional as F
from torch import nn

from stochflow import devices, train
from stochflow.cli import need
from stochflow.latents import Latents


def make_unet(shape: Sequence[int], width: int, multiples: Sequence[int], blocks: int, attention: int) -> nn.Module:
    """With attention on that many of the coarsest levels, and as always in its middle."""
    sides = [shape[-1] >> level for level in range(len(multiples))][len(multiples) - attention :]
    attended = ",".join(map(str, sides or [shape[-1] + 1]))  # it takes no empty list
    return need("torchcfm.models.unet", "This experiment").UNetModel(
        tuple(shape), width, blocks, list(multiples), num_head_channels=32, attention_resolutions=attended
    )


def make_step(
    model: nn.Module, sides: Sequence[Latents], batch: int, lr: float, ot: bool
) -> tuple[Callable[[], None], nn.Module]:
    """A function that trains for one step, and the averaged weights that it keeps up to date."""
    cfm = need("torchcfm", "This experiment")
    matcher = cfm.ExactOptimalTransportConditionalFlowMatcher() if ot else cfm.ConditionalFlowMatcher()
    ema, counter = copy.deepcopy(model.to(devices.pick())), count()
    optimiser = torch.optim.Adam(model.parameters(), lr)

    def step() -> None:
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")  # PyTorch's default; its convolutions use TF32 in any case
        x0, x1 = (side.take(torch.randint(len(side), (batch,))).nan_to_num() for side in sides)
        t, x_t, velocity = matcher.sample_location_and_conditional_flow(x0, x1)
        optimiser.zero_grad()
        F.mse_loss(model(t, x_t), velocity).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        train.update_ema(ema, model, next(counter))
        torch.set_float32_matmul_precision(precision)

    return step, ema
