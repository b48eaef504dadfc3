"""The tables and pictures of FlowEO."""

from pathlib import Path
from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from stochflow import plots
from stochflow.data import ImageSet

from .accuracy import IGNORED
from .answers import Legend
from .predictor import Predictor

CASES = {
    "no_adaptation": "no adaptation", "rescaled": "rescaling alone", "adapted": "adapted", "upper_bound": "upper bound",
}  # fmt: skip
NAMES = {"miou": "mIoU", "macc": "mAcc", "iou": "IoU", "acc": "Acc", "ap": "AP", "f1": "F1"}
COLUMNS = 6


def table(scores: dict[str, Any]) -> str:
    def row(label: str, values: list[float | None]) -> str:
        return "".join(f"{'-' if v is None else format(v, '.1f'):>17}" for v in values) + f"   {label}"

    lines, overall = ["".join(f"{name:>17}" for name in CASES.values())], scores["adapted"]
    for key in (key for key in overall if key != "classes"):
        lines.append(row(" ".join(NAMES.get(word, word) for word in key.split("_")), [scores[c][key] for c in CASES]))
    lines.append("")
    for name, own in overall["classes"].items():
        lines += [row(f"{NAMES[key]} of {name}", [scores[c]["classes"][name][key] for c in CASES]) for key in own]
    return "\n".join(lines)


def draw(path: Path, shown: dict[str, ImageSet], real: ImageSet, predict: Predictor, legend: Legend) -> None:
    """Each kind of image, with what the frozen model makes of it underneath, and the truth at the bottom."""
    figure = Figure(figsize=(1.5 * COLUMNS + 1.2, 10.6), layout="constrained")
    axes = figure.subplots(7, COLUMNS, subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
    colours = colormaps["viridis"].with_extremes(under="lightgray")

    def show(row: Any, title: str, answers: Tensor, strengths: bool) -> None:
        row[0].set_ylabel(title)
        for ax, answer in zip(row, answers, strict=False):
            if legend.multi_label:
                best = answer.topk(3).indices if strengths else answer.nonzero().flatten()
                shares = [f" {answer[k].float().sigmoid():.0%}" if strengths else "" for k in best]
                lines = [legend.classes[k][:22] + share for k, share in zip(best, shares, strict=True)]
                ax.text(0, 1, "\n".join(lines), size=6, va="top", parse_math=False)
            else:
                mask = answer.argmax(dim=0) if strengths else answer
                ax.imshow(
                    mask.numpy(), cmap=colours, vmin=IGNORED + 1, vmax=len(legend.classes) - 1, interpolation="nearest"
                )

    for i, (kind, images) in enumerate(shown.items()):
        axes[2 * i, 0].set_ylabel(kind)
        for ax, image in zip(axes[2 * i], plots.to_rgb(images.pixels(), real.black_white), strict=False):
            ax.imshow(image, interpolation="nearest")
        show(axes[2 * i + 1], "prediction", predict(images.pixels()), strengths=True)
    show(axes[6], "truth", legend.answers(shown["source"]), strengths=False)
    plots.save(figure, path)


def draw_pairings(path: Path, partners: dict[str, Tensor]) -> None:
    """The paper's Figure 6: in a batch stacked in the scenes' order, which source does each coupling give a target?"""
    figure = Figure(figsize=(3 * len(partners), 3.2), layout="constrained")
    for ax, (name, sources) in zip(figure.subplots(1, len(partners)), partners.items(), strict=True):
        right = (sources == torch.arange(len(sources))).float().mean()
        ax.imshow(torch.eye(len(sources))[sources].numpy(), cmap="gray_r")
        ax.set(title=f"{name}: {right:.0%} true pairs", xlabel="source", ylabel="target")
    plots.save(figure, path)
