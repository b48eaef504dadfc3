"""The two pictures of a run: images side by side, and the losses."""

import io
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from stochflow import storage
from stochflow.cli import printable
from stochflow.data import Images
from stochflow.normalisation import to_signed
from stochflow.transforms import rgb_panels

COLUMNS = 8
ROWS = {"source": "source", "generated": "generated", "truth": "true\ncounterpart", "target": "real target\n(unpaired)"}


def save(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    storage.write(path, content.getbuffer())


def to_rgb(pixels: torch.Tensor, black_white: torch.Tensor) -> np.ndarray:
    """(N, C, H, W) in any units to 8-bit pictures (N, panels x H, W, 3), with further bands below the first three."""
    panels = rgb_panels(to_signed(pixels, black_white).clamp(-1, 1).nan_to_num(-1))  # no-data is black
    return (127.5 * (panels + 1)).round().byte().permute(0, 1, 3, 4, 2).flatten(1, 2).numpy()


def draw_grid(path: Path, rows: dict[str, Images], title: str) -> None:
    """A row for each kind of image. All but the source are shown on the real targets' scale of brightness."""
    kinds = [kind for kind in ROWS if kind in rows]
    heights = [rgb_panels(torch.empty(0, rows[kind].shape[0], 1, 1)).shape[1] for kind in kinds]
    figure = Figure(figsize=(1.15 * COLUMNS + 1, 1.15 * sum(heights) + 0.4))
    figure.subplots_adjust(0.1, 0.01, 0.995, 1 - 0.35 / figure.get_figheight(), hspace=0.03)
    figure.suptitle(title, y=0.985, fontsize=10, parse_math=False)
    for kind, (ax,) in zip(kinds, figure.subplots(len(kinds), squeeze=False, height_ratios=heights), strict=True):
        reference = rows["source" if kind == "source" else "target"]
        unpaired = kind == "target" and not reference.paired  # then a few of each class, and not the first class alone
        shown = rows[kind].spread(COLUMNS) if unpaired else rows[kind].first(COLUMNS)
        labels = {"generated": rows["source"].labels, "target": reference.labels}.get(kind, {})
        for i, (name, image) in enumerate(zip(shown.names, to_rgb(shown.pixels(), reference.black_white), strict=True)):
            ax.imshow(image, interpolation="nearest", extent=(i, i + 0.97, 0, 0.97 * len(image) / image.shape[1]))
            ax.text(i + 0.03, 0.03, printable(labels.get(name, ""))[:18], color="white", size=7, parse_math=False)
        ax.set_xlim(0, COLUMNS)
        ax.set_axis_off()
        heading = ROWS["truth" if kind == "target" and reference.paired else kind]
        ax.text(-0.008, 0.5, heading, ha="right", va="center", transform=ax.transAxes)
    save(figure, path)


def draw_losses(path: Path, training: np.ndarray, held_out: dict[int, list[float]], stage_one_steps: int) -> None:
    """The (v, eta) losses: `training` at every step, shown as means between the steps that `held_out` has."""
    step = list(held_out)
    means = np.array([np.mean(training[a:b], axis=0) for a, b in pairwise([0, *step])])
    figure = Figure(figsize=(9, 3.2))
    figure.subplots_adjust(0.07, 0.14, 0.99, 0.91, wspace=0.17)  # an automatic layout would take as long as ten steps
    for i, (ax, name) in enumerate(zip(figure.subplots(1, 2), "vη", strict=True)):
        ax.plot(step, means[:, i], ".-", label="training")
        ax.plot(step, [losses[i] for losses in held_out.values()], ".-", label="held out (averaged weights)")
        if 0 < stage_one_steps < step[-1]:
            ax.axvline(stage_one_steps, color="gray", linestyle=":", label="stage 2 begins")
        ax.set(title=f"{name} loss", xlabel="step")
    figure.axes[0].legend(frameon=False)
    save(figure, path)
