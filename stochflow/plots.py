"""The two pictures of a run: images side by side, and the losses."""

import io
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from stochflow import storage
from stochflow.data import Images
from stochflow.normalisation import to_unit
from stochflow.transforms import repeat_channels

COLUMNS = 8
ROWS = {"source": "source", "generated": "generated", "truth": "true\ncounterpart", "target": "real target\n(unpaired)"}


def save(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    storage.write(path, content.getbuffer())


def to_rgb(pixels: torch.Tensor, black_white: tuple[float, float]) -> np.ndarray:
    """(N, C, H, W) in any units to (N, H, W, 3) in 8 bits, from the first three channels."""
    return (255 * to_unit(repeat_channels(pixels, 3), black_white)).round().byte().permute(0, 2, 3, 1).numpy()


def draw_grid(path: Path, rows: dict[str, Images], title: str) -> None:
    """A row for each kind of image. All but the source are shown on the real targets' scale of brightness."""
    kinds = [kind for kind in ROWS if kind in rows]
    figure = Figure(figsize=(1.15 * COLUMNS + 1, 1.15 * len(kinds) + 0.4))
    figure.subplots_adjust(0.1, 0.01, 0.995, 1 - 0.35 / figure.get_figheight(), wspace=0.03, hspace=0.03)
    figure.suptitle(title, y=0.985, fontsize=10, parse_math=False)
    for kind, axes in zip(kinds, figure.subplots(len(kinds), COLUMNS, squeeze=False), strict=True):
        reference = rows["source" if kind == "source" else "target"]
        unpaired = kind == "target" and not reference.paired  # then a few of each class, and not the first class alone
        shown = rows[kind].spread(COLUMNS) if unpaired else rows[kind].first(COLUMNS)
        labels = {"generated": rows["source"].labels, "target": reference.labels}.get(kind, {})
        for ax, name, image in zip(axes, shown.names, to_rgb(shown.pixels(), reference.black_white), strict=False):
            ax.imshow(image, interpolation="nearest")
            ax.text(
                0.03, 0.03, labels.get(name, "")[:18], color="white", size=7, transform=ax.transAxes, parse_math=False
            )
        for ax in axes:
            ax.set_axis_off()
        heading = ROWS["truth" if kind == "target" and reference.paired else kind]
        axes[0].text(-0.06, 0.5, heading, ha="right", va="center", transform=axes[0].transAxes)
    save(figure, path)


def draw_losses(path: Path, training: np.ndarray, held_out: dict[int, list[float]], stage_one_steps: int) -> None:
    """The (v, eta) losses: `training` at every step, shown as means between the steps that `held_out` has."""
    step = list(held_out)
    means = np.array([np.mean(training[a:b], axis=0) for a, b in pairwise([0, *step])])
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for i, (ax, name) in enumerate(zip(figure.subplots(1, 2), "vη", strict=True)):
        ax.plot(step, means[:, i], ".-", label="training")
        ax.plot(step, [losses[i] for losses in held_out.values()], ".-", label="held out (averaged weights)")
        if 0 < stage_one_steps < step[-1]:
            ax.axvline(stage_one_steps, color="gray", linestyle=":", label="stage 2 begins")
        ax.set(title=f"{name} loss", xlabel="step")
    figure.axes[0].legend(frameon=False)
    save(figure, path)
