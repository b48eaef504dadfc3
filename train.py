"""Learn a flow from the source images to the target images (Algorithm 1).

Each step draws a batch from both sides, pairs them, perturbs the sources, picks a point on a noisy path between
each pair, and regresses the network on that path's velocity and noise.

    python train.py --data galaxies --two-stage
    python train.py --data FOLDER --two-stage
    torchrun --nproc-per-node 4 train.py --data seasonet --root DIR

The same command again resumes; a larger --steps goes on from the end.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import batches
import cli
import devices
import latents
import loop
import monitor
import processes
import runs
import start
import tasks
from batches import Batch
from cli import note
from config import Config, parser
from files.storage import seed_from
from flows import make_flow
from guidance import drop_labels
from interpolants import Model, draw_times, interpolate, make_gamma, perturb_source
from latents import Latents
from unet import UNet

REPORT_EVERY = 250  # steps between held-out losses and pictures, unless saves are rarer

Sides = tuple[Latents, Latents]


def examples(x0: Tensor, x1: Tensor, label: Tensor, config: Config, stage_one: bool) -> tuple[Tensor, ...]:
    """From a coupled batch to the network's inputs and the right answers, with all three injections."""
    x0 = perturb_source(x0, torch.randn_like(x0), config.source_noise, stage_one)
    t, z = draw_times(x0, early=config.times == "early"), torch.randn_like(x0)
    x_t, velocity = interpolate(x0, x1, z, t, make_gamma(config.gamma, config.gamma_scale))
    eta_target = z if config.gamma_scale else 0 * z  # without gamma, x_t says nothing of z
    return x_t, t, drop_labels(label), velocity, eta_target


def losses(model: Model, x_t: Tensor, t: Tensor, label: Tensor, velocity: Tensor, z: Tensor) -> Tensor:
    """The v loss and the eta loss, each as a mean over all coordinates.

    eta learns +E[z | x_t], as in Algorithm 1, so the score is -eta / gamma. Section 3.3 defines eta with the
    other sign, under which the SDE of Equation 12 would spread the samples out.
    """
    v, eta = model(x_t, t, label)
    return torch.stack([F.mse_loss(v, velocity), F.mse_loss(eta, z)])  # Equations 9 and 11


def make_optimiser(model: UNet, config: Config) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=config.weight_decay, fused=True)


def update(
    network: Model, optimiser: torch.optim.AdamW, batch: Batch, config: Config, step: int, stage_one: bool
) -> Tensor:
    """One step of Algorithm 1 on a coupled batch. Returns its two losses."""
    found = processes.backward(losses, network, examples(*batch, config, stage_one), config.accumulate)
    loop.descend(optimiser, config.lr * loop.warm_up(step))
    return found


@torch.no_grad()
def held_out_losses(model: Model, val: Sides, config: Config, stage_one: bool, pool: int) -> list[float]:
    """The same over one epoch of the validation split, always with the same times and noise."""
    torch.manual_seed(0)
    config = replace(config, flips=False)
    if config.coupling == "grouped":  # a small split may lack a group's sources
        config = replace(config, coupling="independent")
    found = []
    for batch in batches.epoch(*val, config, pool, 0):
        with devices.mixed_precision():
            found.append(losses(model, *examples(*batch, config, stage_one)))
    return torch.stack(found).mean(dim=0).tolist()


def train(run: start.Run, training: Sides, val: Sides, show: Callable[[UNet, bool], None]) -> UNet:
    """Returns the averaged weights. show(them, still in stage 1?) is called now and then."""
    config, checkpoint, boundary = run.config, run.checkpoint, run.checkpoint["stage_one"]
    torch.manual_seed(seed_from(config.seed, "weights"))
    model = devices.place(UNet(**checkpoint["unet"]))
    ema = copy.deepcopy(model)
    optimiser = make_optimiser(model, config)
    parts = {"model": model, "ema": ema, "optimiser": optimiser}
    first = loop.restore(parts, checkpoint) if checkpoint["step"] else 0
    history = F.pad(checkpoint["losses"], (0, 0, 0, config.steps - first)).to(devices.pick())  # (steps, 2)
    network = devices.compiled(processes.shared(model), config.steps)
    note(f"UNet of {sum(p.numel() for p in model.parameters()):,} parameters, on {devices.pick()}")

    def save(done: int) -> None:
        runs.save_checkpoint(run.folder, checkpoint | loop.snapshot(parts, done) | {"losses": history[:done].clone()})

    coupled = batches.endless(*training, config, first)
    for step in loop.steps("flow", first, config.steps, config.seed, config.save_every, save):
        stage_one = step < boundary
        history[step] = update(network, optimiser, next(coupled), config, step, stage_one)
        loop.update_ema(ema, model, step if stage_one else step - boundary)  # each stage starts its own average

        done = step + 1
        if processes.rank() == 0 and (
            done % max(REPORT_EVERY, config.save_every) == 0 or done in (boundary, config.steps)
        ):
            loop.require_finite(model, done)
            pool = batches.pool_size(*training, config.batch)
            checkpoint["held_out_losses"][done] = held_out_losses(ema, val, config, stage_one, pool)
            monitor.draw_losses(run.folder, history[:done], checkpoint)
            show(ema, stage_one)
    return ema


def run_all(config: Config) -> Path:
    """From the files to a finished run, whose folder is returned."""
    with processes.joined(), start.open_run(config) as run:
        val = monitor.validation_split(run.dataset)
        encode = partial(latents.encode_once, run.codec, classes=run.checkpoint["classes"])

        def show(ema: UNet, stage_one: bool) -> None:
            monitor.draw_samples(run.folder, make_flow(ema, run.codec, run.checkpoint, stage_one), val, run.checkpoint)

        ema = train(run, encode(run.dataset["train"], flips=config.flips), encode(val), show)
        if processes.rank() == 0:
            monitor.conclude(run.folder, make_flow(ema, run.codec, run.checkpoint), val)
    return run.folder


def main(argv: Sequence[str]) -> Path:
    return run_all(tasks.configure(vars(parser(__doc__, list(tasks.TASKS)).parse_args(argv))))


if __name__ == "__main__":
    cli.run(main)
