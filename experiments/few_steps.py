"""How few evaluations of the network are enough? FID and speed for each ODE solver, beside Heun's 100 NFE.

It prints a table and draws RUN/few_steps.png. Speed counts encoding and decoding, with the samplers taking turns.

    python -m experiments.few_steps RUN [--nfe 2 4 10]
"""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from stochflow import cli, held_out, plots, sample
from stochflow.config import COUNT

from . import bench, common

TIMED = 64  # images


def draw(path: Path, rows: common.Rows, reference: float) -> None:
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    ax = figure.subplots()
    for solver in sample.ODE_SOLVERS:
        own = sorted((row["nfe"], row["fid"]) for row in rows.values() if row["solver"] == solver)
        ax.plot([nfe for nfe, _ in own], [fid for _, fid in own], "o-", label=solver)
    ax.axhspan(0.95 * reference, 1.05 * reference, color="0.9", label="within 5% of 100 NFE")
    ticks = sorted({row["nfe"] for row in rows.values()})
    ax.set(xscale="log", xlabel="evaluations of the network (NFE)", ylabel="FID")
    ax.set_xticks(ticks, list(map(str, ticks)))
    ax.minorticks_off()
    ax.legend(frameon=False)
    plots.save(figure, path)


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", type=Path, help="the folder that train.py wrote")
    parser.add_argument("--nfe", type=COUNT, nargs="+", default=[2, 4, 10], help="default: 2 4 10")
    common.add_scoring_flags(parser)
    args = parser.parse_args(argv)
    flow, split = sample.load(args.run), held_out.load(args.run, args.split)
    tries = [(name, nfe // sample.Sampler(name, 1).nfe) for nfe in args.nfe for name in sample.ODE_SOLVERS]
    samplers = {
        f"{name}, {steps} step{'s' * (steps > 1)}": sample.Sampler(name, steps, kappa=flow.options["kappa"])
        for name, steps in [*tries, ("heun", 50)]
        if steps
    }
    images = split["source"].first(TIMED)

    def translate(sampler: sample.Sampler) -> None:
        deque(sample.translate(flow, sampler, images), maxlen=0)

    rows: common.Rows = {}
    with redirect_stdout(sys.stderr):
        for name, sampler in samplers.items():
            out = common.sampled(args.run, args.split, solver=sampler.solver, steps=sampler.steps)
            rows[name] = common.scores_of(out, args.inception) | {"solver": sampler.solver}
    for name, took in bench.seconds({name: partial(translate, s) for name, s in samplers.items()}, 1).items():
        rows[name]["rate"] = len(images) / took
    draw(args.run / "few_steps.png", rows, rows["heun, 50 steps"]["fid"])
    print(common.markdown("Solver", rows, ["nfe", "fid", "matched", "rate"]))
    print(f"Picture: {args.run / 'few_steps.png'}")


if __name__ == "__main__":
    cli.run(main)
