"""The order in which images are trained on. An epoch covers the targets, and draws the sources at random.

It follows from (seed, epoch) alone, so a resumed run, and every process of a shared one, finds the same batches.
"""

import math
from collections.abc import Iterator
from itertools import count, islice

import torch
from torch import Tensor

import couplings
import devices
import views
from config import Config
from files.storage import seed_from
from latents import Latents

POOL = 8  # batches that are paired in one go: among more candidates, OT finds closer partners

Batch = tuple[Tensor, Tensor, Tensor]  # x0, x1 and the targets' labels, on the device


def shuffled(n: int, length: int, generator: torch.Generator) -> Tensor:
    """That many indices below n, none used again until all have been."""
    return torch.cat([torch.randperm(n, generator=generator) for _ in range(math.ceil(length / n))])[:length]


def pool_size(sources: Latents, targets: Latents, batch: int) -> int:
    """At most a quarter of the images: pairing them all would give the same pairs each time, to learn by heart."""
    return batch * max(1, min(POOL, min(len(sources), len(targets)) // (4 * batch)))


def epoch(sources: Latents, targets: Latents, config: Config, pool: int, number: int) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(seed_from(config.seed, "epoch", number))
    length = config.steps_per_epoch(len(targets)) * config.batch
    i, j = shuffled(len(sources), length, generator), shuffled(len(targets), length, generator)
    if config.coupling == "paired":
        i = j
    if config.coupling == "grouped":
        i = couplings.grouped(sources.groups, targets.groups[j], generator)
    side = targets.x.shape[-1]
    for some_i, some_j in zip(i.split(pool), j.split(pool), strict=True):
        if config.coupling == "ot":
            some_i = some_i[couplings.ot(sources.take(some_i), targets.take(some_j), targets.labels[some_j])]
        for these, those in zip(some_i.split(config.batch), some_j.split(config.batch), strict=True):
            view = views.draw(side, config.cropped(side), config.flips, generator)
            x0, x1 = sources.take(these, view.turn), targets.take(those, view.turn)
            yield view.cut(x0), view.cut(x1), devices.send(targets.labels[those])


def endless(sources: Latents, targets: Latents, config: Config, first: int = 0) -> Iterator[Batch]:
    """One epoch after another, from step `first` on."""
    pool = pool_size(sources, targets, config.batch)
    epochs_done, steps_into_epoch = divmod(first, config.steps_per_epoch(len(targets)))
    yield from islice(epoch(sources, targets, config, pool, epochs_done), steps_into_epoch, None)
    for number in count(epochs_done + 1):
        yield from epoch(sources, targets, config, pool, number)
