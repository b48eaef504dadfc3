"""The installed command: `stochflow train ...` does what `python train.py ...` does, and so for every script."""

import importlib
import sys

from stochflow import cli

COMMANDS = [
    "train", "sample", "metrics", "shells", "floweo.adapt",
    "baselines.bridge", "baselines.cyclegan", "baselines.ddib", "baselines.pix2pix", "baselines.sdedit",
    "baselines.stegogan", "baselines.unsb",
    "experiments.ablation", "experiments.bench", "experiments.compare", "experiments.faithfulness",
    "experiments.floweo", "experiments.race", "experiments.references",
]  # fmt: skip


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(f"usage: stochflow {'|'.join(COMMANDS)} [--help] ...")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    name = sys.argv.pop(1)
    sys.argv[0] = f"stochflow {name}"
    cli.run(importlib.import_module(f"stochflow.{name}").main)
