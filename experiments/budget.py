"""Running any method's command against the clock: how many steps fit into a time, and what a whole run costs."""

import importlib
import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from stochflow import sample, stopwatch

from .common import as_flags

WARM_UP, TIMED = 8, 24  # steps of a trial


class Enough(Exception):
    pass


class Trial(list[float]):
    """Laps that end the training once there are enough of them."""

    def append(self, seconds: float) -> None:
        super().append(seconds)
        if len(self) == WARM_UP + TIMED:
            raise Enough


def label_of(script: str) -> str:
    """What that script's loop calls its steps."""
    return "flow" if script in ("train", "baselines.ddib", "baselines.sdedit") else "baseline"


def call(script: str, options: dict[str, Any], folder: Path, split: str, sampler: dict[str, Any]) -> None:
    """Train in folder/run, and write the split's translations to folder."""
    main = importlib.import_module(f"stochflow.{script}").main
    with redirect_stdout(sys.stderr):
        if script == "train":
            run = main(as_flags(options | {"out": folder / "run"}))
            sample.main([str(run), *as_flags(sampler | {"out": folder, "split": split})])
        else:
            main(as_flags({"run": folder / "run"} | options | {"out": folder, "split": split}))


def pace(script: str, options: dict[str, Any], label: str) -> float:
    """The seconds that one step of that label takes, from a run that is thrown away."""
    stopwatch.laps[label] = laps = Trial()
    with tempfile.TemporaryDirectory() as scratch, suppress(Enough):
        call(script, options | {"steps": WARM_UP + TIMED + 1}, Path(scratch), "val", {})
    del stopwatch.laps[label]
    return fmean(laps[WARM_UP:])


def peak_memory() -> float | None:
    """In GB: of the GPU's tensors, or of the whole process where Linux tells."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    status = Path("/proc/self/status")
    return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024 / 1e9 if status.exists() else None


def costs(script: str, *arguments: Any) -> dict[str, Any]:
    torch.compiler.set_stance("force_eager")  # as the trial was
    call(script, *arguments)
    laps = stopwatch.laps[label_of(script)]
    return {
        "pace": fmean(laps) if laps else None,
        "translating": sum(stopwatch.laps["translating"]),
        "memory": peak_memory(),
    }


def measured(script: str, *arguments: Any) -> dict[str, Any]:
    """`call` in a process of its own, so that the peak of memory is that method's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(costs, script, *arguments).result()
