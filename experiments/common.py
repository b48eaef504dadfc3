"""What the experiments share: their flags, sampling a run once, and tables."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stochflow import checkpoints, held_out, metrics, sample, scored, train
from stochflow.outputs import RECORD, read_record

Rows = dict[str, dict[str, Any]]  # a row's name -> its scores

COLUMNS = {
    "miou": ("mIoU", ".1f"), "macc": ("mAcc", ".1f"), "ap_macro": ("macro AP", ".1f"), "f1_macro": ("macro F1", ".1f"),
    "fid": ("FID", ".1f"), "kid": ("KID", "z.3f"), "mse": ("MSE", ".3f"), "matched": ("matched", ".2f"),
    "lpips": ("LPIPS", ".3f"), "nfe": ("NFE", "d"), "rate": ("Images/s", ",.1f"), "memory": ("Peak GB", ".2f"),
    "steps": ("Steps", ",d"), "seconds": ("Training s", ".0f"), "copied": ("copied", ".2f"),
}  # fmt: skip


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=["test", "val"], default="test", help="compare settings on val")
    parser.add_argument("--inception", choices=["standard", "torchvision"], default="standard")


def parser(description: str | None, without: Iterable[str]) -> argparse.ArgumentParser:
    """The flags of train.py, less those that the experiment sets itself."""
    flags = train.parser(description, without={*without, "out"})
    flags.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the runs and the results")
    add_scoring_flags(flags)
    return flags


def as_flags(options: dict[str, Any]) -> list[str]:
    """Options, as they would be typed."""

    def typed(name: str, value: Any) -> str:
        name = name.replace("_", "-")
        if isinstance(value, bool):
            return f"--{name}" if value else f"--no-{name}"
        return f"--{name}={','.join(map(str, value or ['none'])) if isinstance(value, tuple) else value}"

    return [typed(name, value) for name, value in options.items()]


def sampled(run: Path, split: str, **sampler: object) -> Path:
    """The folder with the run's outputs under those flags of sample.py. It is kept until the run changes."""
    out = run / "-".join([split, *(f"{name}_{value}" for name, value in sampler.items())])
    if read_record(out, RECORD).get("training_step") != checkpoints.load(run)["step"] or (
        (run / held_out.FILE).stat().st_mtime > (out / RECORD).stat().st_mtime
    ):
        sample.main([str(run), *as_flags(sampler | {"out": out, "split": split})])
    return out


def scores_of(out: Path, inception: str) -> dict[str, Any]:
    return metrics.score(scored.folders_of(out, {}), inception) | {"nfe": read_record(out, RECORD)["nfe"]}


def doing_nothing(scores: dict[str, Any]) -> dict[str, Any]:
    return {name.removesuffix("_source"): value for name, value in scores.items() if name.endswith("_source")}


def markdown(title: str, rows: Rows, columns: Iterable[str] = COLUMNS) -> str:
    """Those of the columns that some row has. A list, with a value for each seed, shows as its mean and range."""

    def cell(value: Any, style: str) -> str:
        if isinstance(value, list) and len(value) > 1:
            return f"{sum(value) / len(value):{style}} ({min(value):{style}} to {max(value):{style}})"
        return "" if value is None else format(value[0] if isinstance(value, list) else value, style)

    keys = [key for key in columns if any(own.get(key) is not None for own in rows.values())]
    lines = [[title, *(COLUMNS[key][0] for key in keys)], ["---"] * (1 + len(keys))]
    lines += [[name, *(cell(own.get(key), COLUMNS[key][1]) for key in keys)] for name, own in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
