"""What DDIB and SDEdit share: one flow from noise to images, told by a label which domain to draw (appendix D.3).

It is trained by the loop of `train.py`, as standard flow matching for as many steps as our own flow would get.
Both commands look for it in the same place, so whichever runs second finds it trained.
"""

import argparse
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

import config
import flows
import guidance
import latents
import monitor
import processes
import solvers
import start
import tasks
import train
from baselines import command
from data import Split
from files import held_out, outputs
from flows import Flow, Sampler
from latents import Latents

FROM_NOISE: dict[str, Any] = {
    "two_stage": 0.0,
    "source_noise": 1.0,
    "gamma_scale": 0.0,
    "coupling": "independent",
    "times": "uniform",
}

# (flow, sampler, x0, the source domain's label, the label to reach, noise) -> x1
Method = Callable[[Flow, Sampler, Tensor, Tensor, Tensor, solvers.Noise], Tensor]


def parser(description: str | None) -> argparse.ArgumentParser:
    """The flags of train.py, less those that make a flow ours."""
    flags = command.parser(description, without={*FROM_NOISE, "gamma"})
    flags.add_argument("--solver-steps", type=config.COUNT, default=Sampler.steps, help="of Heun (default: 50)")
    return flags


def from_noise(run: start.Run, split: Split, flips: bool = False) -> train.Sides:
    """Zeros as the sources, which unit source noise turns into N(0, I), and both domains as labelled targets.

    The targets' classes keep their numbers, or share number 1 if there are none. The source domain comes last.
    """
    classes, x = run.checkpoint["classes"], latents.encode_all(run.codec, split, flips)
    source_labels = torch.full((len(split["source"]),), run.checkpoint["unet"]["classes"])
    labels = torch.cat([source_labels, guidance.numbers(split["target"], classes).clamp(min=1)])
    return Latents(torch.zeros_like(x[:, :1]).expand_as(x), labels, labels), Latents(x, labels, labels)


def main(args: argparse.Namespace, method: Method, record: dict[str, object], legs: int = 1) -> None:
    """Train the generator or find it trained, then translate a split with `method`, which solves `legs` ODEs."""
    outputs.check(args.out, None)
    options = replace(tasks.configure(command.typed(args)), **FROM_NOISE)
    with processes.joined(), start.open_run(options, "generator") as run:
        run.checkpoint["unet"]["classes"] = max(1, len(run.checkpoint["classes"])) + 1  # it draws sources too
        val = monitor.validation_split(run.dataset)
        ema = train.train(
            run, from_noise(run, run.dataset["train"], options.flips), from_noise(run, val), show=lambda *_: None
        )
        if processes.rank() > 0:
            return
        flow = flows.make_flow(ema, run.codec, run.checkpoint)
        sampler = Sampler("heun", args.solver_steps, options.seed)

        def move(x0: Tensor, label: Tensor, noise: solvers.Noise) -> Tensor:
            source_label = torch.full_like(label, run.checkpoint["unet"]["classes"])
            return method(flow, sampler, x0, source_label, label.clamp(min=1), noise)

        split = held_out.without_duplicates(held_out.load(run.folder, args.split))
        (source,) = guidance.aim([split["source"]], split["target"], flow.classes, None, sampler.seed)
        generated = flows.carry(run.codec, source, split["target"].dtype, move, sampler.seed, flow.classes)
        record = asdict(sampler) | {"nfe": legs * sampler.nfe, "split": args.split} | record
        outputs.write_all(args.out, run.folder, record, [source], generated, split)
