"""Learn a flow from the source images to the target images (Algorithm 1).

Each step draws a batch from both sides, pairs them, perturbs the sources, picks a point on a noisy path between
each pair, and regresses the network on that path's velocity and noise.

    python train.py --data galaxies --two-stage
    python train.py --data FOLDER --two-stage

The same command again resumes; a larger --steps goes on from the end.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import torch
from torch import Tensor

import cli
import latents
import loop
import monitor
import runs
import start
import tasks
import train_vae
import unet
from cli import note
from config import Config, parse
from couplings import COUPLINGS
from data import Dataset
from interpolants import losses, make_gamma, perturb_source
from sample import Flow
from storage import seed_from

POOL = 8  # batches that are paired in one go: among more candidates, OT finds closer partners
REPORT_EVERY = 250  # steps between held-out losses and pictures


def shuffled(n: int, length: int, generator: torch.Generator) -> Tensor:
    """That many indices below n, none used again until all have been."""
    return torch.cat([torch.randperm(n, generator=generator) for _ in range(math.ceil(length / n))])[:length]


def pool_size(n: int, batch: int) -> int:
    """At most a quarter of the n images: pairing them all would give the same pairs each time, to learn by heart."""
    return batch * max(1, min(POOL, n // (4 * batch)))


def epoch(x0: Tensor, x1: Tensor, config: Config, pool: int, number: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches that cover the targets, with sources drawn at random. The coupling pairs `pool` images at a time."""
    generator = torch.Generator().manual_seed(seed_from(config.seed, "epoch", number))
    length = config.steps_per_epoch(len(x1)) * config.batch
    sources, targets = shuffled(len(x0), length, generator), shuffled(len(x1), length, generator)
    for i, j in zip(sources.split(pool), targets.split(pool), strict=True):
        i = i[COUPLINGS[config.coupling](x0[i], x1[j])]
        yield from zip(x0[i].split(config.batch), x1[j].split(config.batch), strict=True)


def pairs(x0: Tensor, x1: Tensor, config: Config, pool: int, first: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """One epoch after another, from step `first` on."""
    epochs_done, steps_into_epoch = divmod(first, config.steps_per_epoch(len(x1)))
    yield from islice(epoch(x0, x1, config, pool, epochs_done), steps_into_epoch, None)
    for number in count(epochs_done + 1):
        yield from epoch(x0, x1, config, pool, number)


def objective(flow: Flow, x0: Tensor, x1: Tensor) -> Tensor:
    """The v and eta losses of Algorithm 1 on a coupled batch, with all three injections."""
    x0, x1 = x0.to(flow.device), x1.to(flow.device)
    x0 = perturb_source(x0, torch.randn_like(x0), flow.source_noise, flow.stage_one)
    return torch.stack(losses(flow.model, x0, x1, flow.gamma))


@torch.no_grad()
def held_out_objective(flow: Flow, x0: Tensor, x1: Tensor, config: Config, pool: int) -> Tensor:
    """The same over one epoch of the validation split, always with the same times and noise."""
    torch.manual_seed(0)
    return torch.stack([objective(flow, *batch) for batch in epoch(x0, x1, config, pool, 0)]).mean(dim=0)


def train(config: Config, dataset: Dataset, run: Path, checkpoint: runs.Plain) -> Flow:
    device = runs.pick_device()
    codec = latents.from_plain(checkpoint["codec"], runs.load_autoencoder(run, checkpoint["options"]), device)
    x0, x1 = latents.encode_once(codec, dataset["train"])  # (N, C, H, W) each
    val = monitor.validation_split(dataset)
    val_x0, val_x1 = (latents.encode(codec, val[side].pixels, side) for side in ("source", "target"))

    torch.manual_seed(seed_from(config.seed, "weights"))
    model = unet.UNet(**checkpoint["unet"])
    loop.place(model, device)
    ema = copy.deepcopy(model)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=config.weight_decay, fused=True)
    parts = {"model": model, "ema": ema, "optimiser": optimiser}
    first = loop.restore(parts, checkpoint) if checkpoint["step"] else 0
    flow = Flow(model, codec, make_gamma(config.gamma, config.gamma_scale), config.source_noise)
    note(f"UNet of {sum(p.numel() for p in model.parameters()):,} parameters on {tuple(x0.shape[1:])}, {flow.device}")

    def save(done: int) -> None:
        runs.save_checkpoint(run, checkpoint | loop.snapshot(parts, done))

    boundary, pool = checkpoint["stage_one"], pool_size(min(len(x0), len(x1)), config.batch)
    batches = pairs(x0, x1, config, pool, first)
    for step in loop.steps("flow", first, config.steps, config.seed, config.save_every, save):
        flow = replace(flow, stage_one=step < boundary)
        v_loss, eta_loss = objective(flow, *next(batches))
        loss = v_loss + eta_loss if config.gamma_scale else v_loss  # with gamma = 0, x_t says nothing about z
        loop.descend(optimiser, loss, config.lr, step)
        loop.update_ema(ema, model, step if flow.stage_one else step - boundary)  # each stage starts its own average

        checkpoint["losses"].append([v_loss.item(), eta_loss.item()])
        if (step + 1) % REPORT_EVERY == 0 or step + 1 in (boundary, config.steps):
            averaged = replace(flow, model=ema)
            held_out = held_out_objective(averaged, val_x0, val_x1, config, pool)
            checkpoint["held_out_losses"][step + 1] = held_out.tolist()
            monitor.refresh(run, averaged, val, checkpoint)
    return replace(flow, model=ema)


def main(argv: Sequence[str]) -> Path:
    config = tasks.configure(parse(argv, __doc__))
    vae_file = train_vae.read_file(config.vae)
    dataset = tasks.load(config)
    config = start.settle(config, dataset["train"])
    with start.open_run(config, dataset, vae_file) as (run, checkpoint):
        flow = train(config, dataset, run, checkpoint)
    monitor.conclude(run, flow, dataset)
    return run


if __name__ == "__main__":
    cli.run(main)
