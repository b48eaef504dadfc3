"""The first paper's ablations: its Tables 2 and 3, its Figure 5, and a sweep of the source noise.

Every run is the paper's recipe with one change, at equal steps. The two headline rows, standard flow matching and all
three injections, get three seeds. FID does not mind a flow that returns its training images, so `copied` tells of that.
It takes the flags of train.py, and goes on where it stopped.

    python -m experiments.ablation --data DATA --size 32 --max-train 128 --out DIR
"""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from stochflow import cli, plots, storage, survey, tasks, train
from stochflow.data import ImageSet
from stochflow.scores import features, verdict
from stochflow.scores.tables import controls
from stochflow.tasks.published import INJECTIONS

from . import common

RECIPE = {name: INJECTIONS[name] for name in ("two_stage", "source_noise", "gamma", "gamma_scale", "coupling")}
STANDARD = {"two_stage": 0.0, "source_noise": 0.0, "gamma_scale": 0.0}
SEEDS = (0, 1, 2)
COLUMNS = ("fid", "kid", "mse", "matched", "copied")
MOST = 512  # outputs that `copied` looks at

Measure = Callable[..., dict[str, Any]]  # (changes to the recipe, flags of sample.py) -> scores
Curves = dict[str, dict[str, dict[Any, float]]]  # panel -> curve -> position -> FID


def copied(generated: ImageSet, trained: ImageSet) -> float:
    """The share of outputs that copy any training target, as in the verdict of train.py: about 0 for new images."""
    batches = (batch.pixels() for batch in trained.batches())
    return float(verdict.copied(generated.spread(MOST).pixels(), batches).float().mean())


def headline(measure: Measure) -> common.Rows:
    """Table 2, and the ends of Table 3."""
    rows = {}
    for name, changes in {"standard flow": STANDARD, "all three injections": {}}.items():
        found = [measure(changes | {"seed": seed}) for seed in SEEDS]
        rows[name] = {key: [scores[key] for scores in found] for key in COLUMNS}
    return controls(found[0]) | rows


def one_left_out(measure: Measure) -> common.Rows:
    """The rest of Table 3."""
    names = {"two_stage": "no two-stage", "source_noise": "no source noise", "gamma_scale": "no interpolant noise"}
    return {name: measure({option: 0.0}) for option, name in names.items()}


def curves(measure: Measure) -> Curves:
    def sweep(option: str, *values: object) -> dict[str, dict[Any, float]]:
        return {"": {value: measure({option: value})["fid"] for value in values}}

    samplers = {
        f"{equation}, sampled with ε = {noise:g}": {"solver": solver, "noise": noise}
        for equation, solver in [("ODE", "heun"), ("SDE", "stochastic-heun")]
        for noise in (RECIPE["source_noise"], 0.0)
    }
    return {
        "schedule": sweep("gamma", "sqrt", "quadratic", "sin2"),
        "scale a": sweep("gamma_scale", 0.0, 0.3, 1.0, 2.0),
        "solver steps": {
            name: {n: measure({}, steps=n, **sampler)["fid"] for n in (5, 15, 50)} for name, sampler in samplers.items()
        },
        "source noise": sweep("source_noise", 0.0, 0.1, 0.3, 1.0),
    }


def draw(path: Path, panels: Curves, standard: list[float]) -> None:
    """Each point is one seed. The band is the standard flow's range over its seeds."""
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    axes = dict(zip(panels, figure.subplots(1, len(panels), sharey=True), strict=True))
    for title, ax in axes.items():
        ax.axhspan(min(standard), max(standard), color="lightgray", label="standard flow")
        style = "o" if title == "schedule" else "o-"
        for name, points in panels[title].items():
            color = None if name else "black"  # colours are for the legend's curves
            ax.plot(list(map(str, points)), list(points.values()), style, color=color, label=name)
        ax.set(xlabel=title, ylabel="FID", xmargin=0.15)
        ax.label_outer()
    figure.legend(*axes["solver steps"].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    plots.save(figure, path)


def main(argv: Sequence[str]) -> None:
    parser = common.parser(__doc__, without={*RECIPE, "plain", "seed"})
    parser.add_argument("--headline", action="store_true", help="only the two headline rows")
    flags = vars(parser.parse_args(argv))
    out, split, inception, only = (flags.pop(name) for name in ("out", "split", "inception", "headline"))
    targets = tasks.load(tasks.configure(flags))["train"]["target"]
    trained: dict[str, Path] = {}

    @cache  # the recipe itself is a point of every panel
    def score(folder: Path) -> dict[str, Any]:
        generated = survey.read_folder(folder / "generated")
        return common.scores_of(folder, inception) | {"copied": copied(generated, targets)}

    def measure(changes: dict[str, Any], **sampler: object) -> dict[str, Any]:
        options = RECIPE | {"seed": 0} | changes
        name = "-".join(f"{option}_{value}" for option, value in options.items() if option != "coupling")
        if name not in trained:
            trained[name] = train.train(flags | options | {"out": str(out / name)})
        usual = {"solver": "heun", "steps": 50, "kappa": 0, "noise": options["source_noise"]}
        return score(common.sampled(trained[name], split, **usual | sampler))

    with redirect_stdout(sys.stderr):
        features.feature_extractor(inception)  # a missing download should not wait for hours of training
        rows = headline(measure)
        rows |= {} if only else one_left_out(measure)
        panels = {} if only else curves(measure)
    name = f"{'headline' if only else 'ablation'}-{split}.json"
    storage.write(out / name, json.dumps({"table": rows, "figure": panels}, indent=1).encode())
    print(common.markdown("Recipe", rows, COLUMNS))
    if panels:
        draw(out / "ablation.png", panels, rows["standard flow"]["fid"])
        print(f"Picture: {out / 'ablation.png'}")


if __name__ == "__main__":
    cli.run(main)
