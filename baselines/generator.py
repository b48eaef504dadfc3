"""What DDIB and SDEdit share: one flow from noise to images, told by a label which domain to draw (appendix D.3).

It is trained by the loop of `train.py`, as standard flow matching for as many steps as our own flow would get.
Both commands look for it in the same place, so whichever runs second finds it trained.
"""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from stochflow import config, devices, processes, sample, train, vae
from stochflow.data import Split
from stochflow.latents import Latents, View
from stochflow.run.encoding import encode_split
from stochflow.run.start import open_run
from stochflow.translate import folder

from . import command

FROM_NOISE: dict[str, Any] = {
    "two_stage": 0.0, "source_noise": 1.0, "gamma_scale": 0.0, "coupling": "independent", "times": "uniform",
}  # fmt: skip

# (flow, sampler, x0, the source domain's label, the label to reach, noise) -> x1
Method = Callable[[sample.Flow, sample.Sampler, Tensor, Tensor, Tensor, sample.Noise], Tensor]


def parser(description: str | None) -> argparse.ArgumentParser:
    """The flags of train.py, less those that make a flow ours."""
    flags = command.parser(description, without={*FROM_NOISE, "gamma"})
    flags.add_argument("--solver-steps", type=config.COUNT, default=50, help="of Heun (default: 50)")
    return flags


def from_noise(codec: vae.Codec, split: Split, classes: list[str], flips: bool = False) -> tuple[Latents, Latents]:
    """Zeros as the sources, which unit source noise turns into N(0, I), and both domains as labelled targets."""
    sources, targets = encode_split(codec, split, classes, flips)
    labels = torch.cat([torch.full((len(sources),), source_label(classes)), targets.labels.clamp(min=1)])

    def zeros(indices: Tensor, _: View) -> Tensor:
        return torch.zeros(len(indices), *targets.shape, device=devices.pick())

    def either(indices: Tensor, view: View) -> Tensor:
        x = zeros(indices, view)
        for side, own in [(sources, indices), (targets, indices - len(sources))]:
            if len(rows := torch.where((own >= 0) & (own < len(side)))[0]):
                x[devices.send(rows)] = side.take(own[rows], view._replace(places=view.places[rows]))
        return x

    return Latents(zeros, targets.shape, labels, labels), Latents(either, targets.shape, labels, labels)


def source_label(classes: list[str]) -> int:
    """The source domain's label, which comes last. The targets' classes keep theirs, or share 1 if there are none."""
    return max(1, len(classes)) + 1


def main(args: argparse.Namespace, method: Method, record: dict[str, object], legs: int = 1) -> None:
    """Train the generator or find it trained, then translate a split with `method`, which solves `legs` ODEs."""
    folder.check(args.out, None)
    with processes.joined(), open_run(command.typed(args), "generator", FROM_NOISE) as run:
        codec, classes = vae.prepare_codec(run), run.classes
        training = from_noise(codec, run.dataset["train"], classes, run.config.flips)
        validation = from_noise(codec, run.validation, classes)
        ema = train.train_network(run, codec, training, validation, classes=source_label(classes))
        if not processes.is_first():
            return
        flow = sample.flow_of(run, ema, codec)
        sampler = sample.Sampler("heun", args.solver_steps, run.config.seed)

        def move(x0: Tensor, label: Tensor, noise: sample.Noise) -> Tensor:
            return method(flow, sampler, x0, torch.full_like(label, source_label(classes)), label.clamp(min=1), noise)

        record = asdict(sampler) | {"nfe": legs * sampler.nfe, "split": args.split} | record
        command.translate_split(run, codec, move, args.out, record, takes_labels=True)
