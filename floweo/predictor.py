"""The downstream model, which knows the target domain alone: one that we train, or the user's own.

Ours is a small DeepLab: shrink the image, gather context with dilated convolutions, and add the detail back.
Averaged over the image, the same network is a multi-label classifier. The paper's own models are not known to us.
"""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stochflow import UserError, devices, interpolants, optim, storage
from stochflow.data import ImageSet
from stochflow.hashing import digest
from stochflow.latents import TURNS, turned
from stochflow.run import loop

from .accuracy import IGNORED
from .answers import Legend

BATCH, LR, SEED = 16, 3e-3, 0

Predictor = Callable[[Tensor], Tensor]  # images in the target's units -> logits (B, K, H, W), or (B, K) for labels


def unit(c_in: int, c_out: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(c_in, c_out, 3, stride, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(c_out), nn.ReLU())


class Network(nn.Module):
    def __init__(self, channels: int, size: int, legend: Legend) -> None:
        super().__init__()
        width = c = 16 if size <= 64 else 32
        self.multi_label, self.detail, self.context = legend.multi_label, unit(channels, width), nn.Sequential()
        for _ in range(max(2, round(math.log2(size / 16)))):  # down to about 16 positions in width
            self.context += nn.Sequential(unit(c, 2 * c, stride=2), unit(2 * c, 2 * c))
            c *= 2
        self.context += nn.Sequential(unit(c, c, dilation=2), unit(c, c, dilation=4), nn.Conv2d(c, width, 1))
        self.head = nn.Sequential(unit(2 * width, width), nn.Conv2d(width, len(legend.classes), 1))

    def forward(self, x: Tensor) -> Tensor:
        detail = self.detail(x)
        context = F.interpolate(self.context(detail), detail.shape[2:], mode="bilinear")
        logits = self.head(torch.cat([detail, context], dim=1)).float()
        return logits.mean(dim=(2, 3)) if self.multi_label else logits


def loss(logits: Tensor, answers: Tensor) -> Tensor:
    if logits.ndim == 2:
        return F.binary_cross_entropy_with_logits(logits, answers.float())
    known = (answers != IGNORED).sum().clamp(min=1)
    return F.cross_entropy(logits, answers, ignore_index=IGNORED, reduction="sum") / known


def trained(train: ImageSet, legend: Legend, steps: int) -> Predictor:
    """Our own model, trained once for these images and their answers, and then frozen."""
    torch.manual_seed(SEED)
    (channels, size, _), scale = train.shape, interpolants.Scale.fit(train.spread(4096).summary)
    network = devices.place(Network(channels, size, legend))
    answers = [digest(legend.answers(batch)) for batch in train.batches()]
    key = digest(train.fingerprint(), answers, asdict(legend), steps, Path(__file__).read_bytes())

    def fit(unfinished: Path) -> dict[str, Tensor]:
        optimiser = torch.optim.AdamW(network.parameters(), fused=True)
        state = {"network": network, "optimiser": optimiser}
        for step in loop.resume_alone("downstream model", state, unfinished, steps, SEED, every=500):
            batch = train.take(torch.randint(len(train), (BATCH,)).tolist())
            turn = int(torch.randint(TURNS, ()))
            x, right = turned(scale.normalise(batch.pixels()), turn), legend.answers(batch)
            with devices.mixed_precision():
                logits = network(devices.send(x))
            right = right if legend.multi_label else turned(right, turn)
            optim.minimise(optimiser, loss(logits, devices.send(right)), LR * optim.warm_up(step) * (1 - step / steps))
        return network.state_dict()

    network.load_state_dict(storage.cached_training("predictors", key, fit))
    network.eval().requires_grad_(False)
    return lambda pixels: network(devices.send(scale.normalise(pixels))).cpu()


def exported(path: Path, legend: Legend) -> Predictor:
    """The user's model, from a file of torch.export.save. That is a program: open only one that you trust."""
    try:
        with path.open("rb") as file:
            model = torch.export.load(file).module()
    except Exception as error:  # torch reports a wrong file through several types
        raise UserError(f"--model {path} is not a file from torch.export.save ({error}).") from None

    @torch.no_grad()
    def predict(pixels: Tensor) -> Tensor:
        wanted = (len(pixels), len(legend.classes), *([] if legend.multi_label else pixels.shape[2:]))
        try:
            logits = torch.cat([model(image) for image in pixels.nan_to_num().split(1)])
        except Exception as error:
            raise UserError(f"--model fails on a CPU tensor of {tuple(pixels[:1].shape)}: {error}") from None
        if not legend.multi_label and (len(legend.classes), *logits.shape[1:2]) == (2, 1):
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)  # one logit, for the second class
        if logits.shape != wanted:
            raise UserError(f"--model gives {tuple(logits.shape)}, where these classes need logits of {wanted}.")
        return logits

    return predict
