"""What a person sees of a training run: its settings, the pictures as it goes, and what to do next."""

from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

import cli
import pictures
import runs
from config import Config
from data import Dataset, Images, Split, joined
from flows import Flow, Sampler, translate
from guidance import aim
from scales import to_signed

PREVIEW = Sampler("heun", steps=10)


def announce(config: Config, method: str, run: Path, stage_one: int) -> None:
    gamma = f"{config.gamma} at a = {config.gamma_scale:g}"
    print(f"Run: {run}")
    if method != "flow":
        return
    print("  two-stage training:", f"from noise for {stage_one} of {config.steps} steps" if stage_one else "off")
    print("  source noise:      ", f"{config.source_noise:g}" if config.source_noise else "off")
    print("  interpolant noise: ", gamma if config.gamma_scale else "off")
    print("  coupling:          ", config.coupling, flush=True)


def validation_split(dataset: Dataset) -> Split:
    """Without the duplicates of training images, unless there is nothing else to show."""
    return {side: images.unseen() or images for side, images in dataset["val"].items()}


def preview(flow: Flow, source: Images, targets: Images) -> tuple[Images, Images]:
    """The sources with the classes that they are to become, and their translations."""
    (source,) = aim([source], targets, flow.classes, None, PREVIEW.seed)
    return source, joined(translate(flow, source, targets.dtype, PREVIEW))


def draw_samples(run: Path, flow: Flow, val: Split, checkpoint: runs.Plain) -> None:
    source, generated = preview(flow, val["source"].first(pictures.COLUMNS), val["target"])
    title = (
        f"validation images at step {max(checkpoint['held_out_losses'])}" + " (stage 1: from noise)" * flow.stage_one
    )
    pictures.draw_grid(run / runs.PICTURE, val | {"source": source, "generated": generated}, title)


def draw_losses(run: Path, history: Tensor, checkpoint: runs.Plain) -> None:
    held_out, boundary = checkpoint["held_out_losses"], checkpoint["stage_one"]
    pictures.draw_losses(run / runs.LOSS_PLOT, history.cpu().numpy(), held_out, boundary)


def conclude(run: Path, flow: Flow, val: Split) -> None:
    if "truth" in val:
        _, generated = preview(flow, val["source"], val["target"])
        sets = val["truth"], generated, val["source"]
        truth, ours, nothing = (to_signed(images.pixels(), val["target"].black_white) for images in sets)
        errors = f"{F.mse_loss(ours, truth):.4f}; doing nothing: {F.mse_loss(nothing, truth):.4f}"
        print(f"MSE to the true counterparts (validation): {errors}")
    print(f"Picture: {run / runs.PICTURE}\nLosses:  {run / runs.LOSS_PLOT}")
    print(f"Next:    {cli.command('sample', run, '--out', run / 'test')}")
