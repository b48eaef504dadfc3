"""What a person sees of a training run: its settings, the pictures as it goes, and what to do next."""

from pathlib import Path

import cli
import pictures
import runs
from config import Config
from data import Dataset, Split
from metrics import mse, to_signed
from sample import Flow, Sampler, translate

PREVIEW = Sampler("heun", steps=10)


def announce(config: Config, run: Path, stage_one: int) -> None:
    gamma = f"{config.gamma} at a = {config.gamma_scale:g}"
    print(f"Run: {run}")
    print("  two-stage training:", f"from noise for {stage_one} of {config.steps} steps" if stage_one else "off")
    print("  source noise:      ", f"{config.source_noise:g}" if config.source_noise else "off")
    print("  interpolant noise: ", gamma if config.gamma_scale else "off")
    print("  coupling:          ", config.coupling, flush=True)


def validation_split(dataset: Dataset) -> Split:
    """Without the duplicates of training images, unless there is nothing else to show."""
    return {side: images.unseen() or images for side, images in dataset["val"].items()}


def refresh(run: Path, flow: Flow, val: Split, checkpoint: runs.Plain) -> None:
    source = val["source"].take(range(min(pictures.COLUMNS, len(val["source"]))))
    title = f"validation images at step {len(checkpoint['losses'])}" + " (stage 1: from noise)" * flow.stage_one
    generated = translate(flow, source, val["target"].dtype, PREVIEW)
    pictures.draw_grid(run / runs.PICTURE, val | {"generated": generated}, title)
    pictures.draw_losses(
        run / runs.LOSS_PLOT, checkpoint["losses"], checkpoint["held_out_losses"], checkpoint["stage_one"]
    )


def conclude(run: Path, flow: Flow, dataset: Dataset) -> None:
    val = validation_split(dataset)
    if "truth" in val:
        generated = translate(flow, val["source"], val["target"].dtype, PREVIEW)
        truth, ours, nothing = (to_signed(x, val["target"]) for x in (val["truth"], generated, val["source"]))
        errors = f"{mse(ours, truth):.4f}; doing nothing: {mse(nothing, truth):.4f}"
        print(f"MSE to the true counterparts (validation): {errors}")
    print(f"Picture: {run / runs.PICTURE}\nLosses:  {run / runs.LOSS_PLOT}")
    print(f"Next:    {cli.command('sample', run, '--out', run / 'test')}")
