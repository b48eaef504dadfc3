"""The tables and figures of shells.py. There is nothing of the method here."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from stochflow import plots
from stochflow.cli import note

Table = dict[str, dict[str, float]]  # method -> metric -> score
COLUMNS = {
    "cosine": "cosine to the source",
    "sinkhorn": "Sinkhorn",
    "gap": "gap to a fresh sample",
    "radial_w1": "radial W1",
    "energy": "energy distance",
}
RANGES = {"sinkhorn": (0, 10), "gap": (-3, 3)}  # a run that blows up would flatten all the other lines
REFERENCES = {"doing nothing": ":", "fresh sample": "--"}


def value(scores: dict[str, float], metric: str) -> float:
    return scores["sinkhorn"] - scores["sinkhorn_fresh"] if metric == "gap" else scores[metric]


def text(table: Table) -> str:
    lines = [" " * 18 + "".join(f"{metric:>11}" for metric in COLUMNS)]
    lines += [f"{name:18}" + "".join(f"{value(row, m):11.3f}" for m in COLUMNS) for name, row in table.items()]
    return "\n".join(lines)


def sweep_text(over: str, results: dict[int, list[Table]]) -> str:
    def mean(tables: list[Table]) -> Table:
        return {name: {m: float(np.mean([t[name][m] for t in tables])) for m in row} for name, row in tables[0].items()}

    return "\n\n".join(
        f"{over} = {x}, mean of {len(tables)} seeds\n{text(mean(tables))}" for x, tables in results.items()
    )


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    plots.save(figure, path)
    note(f"Figure: {path}")


def draw_plane(path: Path, sources: Tensor, targets: Tensor, seen: dict[str, Tensor], paths: dict[str, Tensor]) -> None:
    figure = Figure(figsize=(2.5 * len(seen), 5.3), layout="constrained")
    axes = figure.subplots(2, len(seen), subplot_kw={"xlim": (-3, 3), "ylim": (-3, 3), "xticks": [], "yticks": []})
    for (top, bottom), name in zip(axes.T, seen, strict=True):
        top.set(title=name, aspect="equal")
        top.plot(*seen[name].T, ",", color="black", alpha=0.3)
        top.plot(*sources.T, ".", color="C0")
        top.plot(*targets.T, ".", color="C1")
        bottom.set(aspect="equal")
        bottom.plot(*paths[name][:, :150].permute(2, 0, 1), color="gray", linewidth=0.4)
        bottom.plot(*paths[name][0, :150].T, ".", color="C0", markersize=3)
        bottom.plot(*paths[name][-1, :150].T, ".", color="C1", markersize=3)
    axes[0, 0].set_ylabel("where training looks")
    axes[1, 0].set_ylabel("learned paths of new points")
    save(figure, path)


def draw_sweep(path: Path, over: str, results: dict[int, list[Table]]) -> None:
    """A line for the mean over seeds, and a band from the least to the greatest."""
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    *panels, corner = figure.subplots(2, 3).flat
    xs = list(results)
    for ax, (metric, title) in zip(panels, COLUMNS.items(), strict=True):
        for name in results[xs[0]][0]:
            y = np.array([[value(table[name], metric) for table in results[x]] for x in xs])  # (points, seeds)
            style = {"color": "black", "linestyle": REFERENCES[name]} if name in REFERENCES else {"marker": "."}
            (line,) = ax.plot(xs, y.mean(axis=1), label=name, **style)
            ax.fill_between(xs, y.min(axis=1), y.max(axis=1), color=line.get_color(), alpha=0.2, linewidth=0)
        ax.set(title=title, xlabel="dimension d" if over == "dim" else "training points n", xscale="log")
        ax.set_xticks(xs, map(str, xs))
        if metric in RANGES:
            ax.set(ylim=RANGES[metric], title=f"{title} (axis cut off)")
        elif metric != "cosine":
            ax.set_yscale("symlog", linthresh=0.1)
            ax.set_ylim(bottom=-0.02)
        ax.minorticks_off()
    corner.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    corner.set_axis_off()
    save(figure, path)
