"""Does ten times the data cost ten times the time, and no more memory? On Linux, with made-up 128 px images.

Each job runs in a process of its own, whose anonymous memory (what no file backs) is watched. Training is one epoch,
so every image is checked, encoded and trained on. Scoring uses made-up features in place of Inception's.

    python -m experiments.scale
"""

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from stochflow import cli, metrics, train
from stochflow.formats import write_image

SIDE, COUNTS = 128, (2000, 20_000)
SMALL = "--vae-width 4 --vae-steps 10 --width 8 --epochs 1"  # so that the networks' own memory hides nothing


def make_folder(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for i in range(count):
        image = rng.integers(0, 256, (SIDE // 8, SIDE // 8, 3), np.uint8).repeat(8, axis=0).repeat(8, axis=1)
        write_image(root / f"train{'AB'[i % 2]}", str(i), image)


def training(root: Path) -> None:
    train.main(["--data", str(root), "--out", str(root / "run"), "--size", str(SIDE), *SMALL.split()])


def scoring(root: Path) -> None:
    """All the folder's images as outputs, as sources and as targets."""
    with mock.patch.object(metrics, "feature_extractor", lambda _: lambda images: torch.rand(len(images), 2048)):
        metrics.score(dict.fromkeys(["generated", "source", "target"], root), "made up")


def quietly(job: Callable[[Path], None], root: Path) -> None:
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        job(root)


def watch(job: Callable[[Path], None], root: Path) -> tuple[float, float]:
    """Seconds, and the peak of anonymous memory in GB."""
    process, peak = multiprocessing.get_context("spawn").Process(target=quietly, args=(job, root)), 0
    began = time.perf_counter()
    process.start()
    while process.is_alive():
        found = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max([peak, *map(int, found)])
        time.sleep(0.02)
    if process.exitcode:
        raise cli.UserError(f"{job.__name__} failed with exit code {process.exitcode}.")
    return time.perf_counter() - began, peak * 1024 / 1e9


def main(argv: Sequence[str]) -> None:
    cli.Parser(__doc__).parse_args(argv)
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["STOCHFLOW_CACHE"], root = f"{scratch}/cache", Path(scratch, "data")
            make_folder(root, count)
            for job in (scoring, training):
                seconds, memory = watch(job, root)
                print(
                    f"{job.__name__:9}{count:6} images: {1000 * seconds / count:5.1f} ms each, {memory:.2f} GB",
                    flush=True,
                )


if __name__ == "__main__":
    cli.run(main)
