"""Running any method's command against the clock: how many steps fit into a time, and what a whole run costs."""

import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stochflow import sample, tasks, vae
from stochflow.run.start import open_run

from . import common
from .common import as_flags

WARM_UP, TIMED = 8, 24  # steps of a trial


class Enough(Exception):
    """Ends a trial."""


@contextmanager
def update_times(limit: int | None = None) -> Iterator[list[float]]:
    """Gives a list that ends up with the moment of each training step within. It stops the training after `limit`."""
    by_optimiser, times = defaultdict[object, list[float]](list), list[float]()

    def record(optimiser: object, *_: object) -> None:
        by_optimiser[optimiser].append(time.perf_counter())
        if len(by_optimiser[optimiser]) == limit:
            raise Enough

    with register_optimizer_step_post_hook(record), suppress(Enough):
        yield times
    times[:] = sorted([[], *by_optimiser.values()], key=len)[-1]  # a GAN has several, which all step once


def call(script: str, options: dict[str, Any], folder: Path, split: str, sampler: dict[str, Any]) -> None:
    """Train in folder/run, and write the split's translations to folder."""
    main = importlib.import_module(f"stochflow.{script}").main
    with redirect_stdout(sys.stderr):
        if script == "train":
            run = main(as_flags(options | {"out": folder / "run"}))
            sample.main([str(run), *as_flags(sampler | {"out": folder, "split": split})])
        else:
            main(as_flags({"run": folder / "run"} | options | {"out": folder, "split": split}))


def train_autoencoder(options: dict[str, Any]) -> None:
    """Put the task's autoencoder into the cache, if it needs training, so that no method is timed on that."""
    if tasks.configure(options).vae_steps:
        with tempfile.TemporaryDirectory() as scratch, open_run(options | {"out": scratch}) as run:
            vae.prepare_codec(run)


def pace(script: str, options: dict[str, Any]) -> float:
    """The seconds that one step takes, from a run that is thrown away."""
    with tempfile.TemporaryDirectory() as scratch, update_times(1 + WARM_UP + TIMED) as times:
        call(script, options | {"steps": 2 + WARM_UP + TIMED}, Path(scratch), "val", {})
    return (times[-1] - times[WARM_UP]) / TIMED


def peak_memory() -> float | None:
    """In GB: of the GPU's tensors, or of the whole process where Linux tells."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return common.peak_memory(os.getpid())


def costs(script: str, *arguments: Any) -> dict[str, Any]:
    """`call`, with the mean seconds of its steps (None if it had none left) and its peak of memory."""
    torch.compiler.set_stance("force_eager")  # as the trial was
    with update_times() as times:
        call(script, *arguments)
    return {"pace": (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else None, "memory": peak_memory()}


def measured(script: str, *arguments: Any) -> dict[str, Any]:
    """`costs` in a process of its own, so that the peak of memory is that method's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(costs, script, *arguments).result()
