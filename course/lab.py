"""The experiment that ends an assignment, as a picture. Each needs only that assignment and the ones before it.

python -m course.lab 1        or 2, 4 or 5; assignment 3 ends in `python shells.py`
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import pi
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from course.gaussians import M0, M1, S0, S1, exact_fields
from stochflow import UserError, cli, interpolants, metrics, plots, sample, shells, train
from stochflow.config import Config


class Network(nn.Module):
    """A small MLP for v and eta, on points in d dimensions."""

    def __init__(self, d: int) -> None:
        super().__init__()
        self.layers = shells.mlp(d + 1, 64, 64, 64, 2 * d)

    def forward(self, x: Tensor, t: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        return self.layers(torch.cat([x, 8 * t.expand(len(x))[:, None] - 4], dim=1)).chunk(2, dim=1)


def on_paths(x0: Tensor, x1: Tensor, label: Tensor, config: Config, _: bool) -> train.Noisy:
    """Stands in for `train.noisy_batch`, which is left to write until assignment 3."""
    t, z = interpolants.draw_times(x0), torch.randn_like(x0)
    x_t, slope = interpolants.interpolate(x0, x1, z, t, interpolants.make_gamma("sin2", config.gamma_scale))
    return x_t, t, label, slope, config.gamma_scale * z  # the labs use a scale of 0 or 1


def fit(draw: Callable[[], tuple[Tensor, Tensor]], a: float, steps: int = 3000) -> interpolants.Model:
    """A small network, trained on the batches (x0, x1) that `draw` gives."""
    model, batches = Network(draw()[0].shape[1]), (draw() for _ in range(steps))
    config = Config(gamma_scale=a, steps=steps, lr=0.003, weight_decay=0)
    *_, (_, _, ema) = train.training_loop(model, batches, config, make_noisy=on_paths)
    return ema


def gaussians(n: int) -> tuple[Tensor, Tensor]:
    return M0 + S0 * torch.randn(n, 1), M1 + S1 * torch.randn(n, 1)


def interpolant(figure: Figure) -> None:
    paths, *fields = figure.subplots(1, 3)
    t, (x0, x1), z = torch.linspace(0, 1, 101), gaussians(40), torch.randn(40, 1)
    x0, x1, z = (x.T.expand(len(t), -1) for x in (x0, x1, z))  # each of the 40 paths at every time
    x_t, _ = interpolants.interpolate(x0, x1, z, t, interpolants.make_gamma("sin2", 1))
    paths.plot(t, x_t, color="gray", linewidth=0.6)
    paths.set(title="training paths, which cross", xlabel="t", ylabel="x")
    model = fit(lambda: gaussians(512), a=1)
    for i, (ax, name) in enumerate(zip(fields, "vη", strict=True)):
        for colour, time in enumerate(torch.tensor([0.1, 0.4, 0.8])):
            x = M0 + time * (M1 - M0) + (0.8 + 2 * time) * torch.linspace(-1, 1, 15)[:, None]
            ax.plot(x, exact_fields(x, time)[i], color=f"C{colour}", label=f"t = {time:.1f}")
            ax.plot(x, model(x, time, time)[i], ".", color=f"C{colour}")
        ax.set(title=f"{name}: exact (lines) and learned (dots)", xlabel="x")
        ax.legend(frameon=False)


def solving(figure: Figure) -> None:
    errors, *panels = figure.subplots(1, 4)
    x0, grid = gaussians(4000)[0][:, 0].double(), sample.linear_grid(200)

    def v(x: Tensor, t: Tensor) -> Tensor:
        return exact_fields(x, t)[0]

    def drift(sign: int) -> sample.Field:
        return lambda x, t: sample.sde_drift(v(x, t), sign * exact_fields(x, t)[1], (pi * t).sin() ** 2, t)

    nfe, truth = [4, 8, 16, 32, 64, 128], M1 + S1 / S0 * (x0 - M0)
    for name, solver in sample.ODE_SOLVERS.items():
        ends = (sample.last(solver(v, x0, sample.linear_grid(n // sample.count_nfe(name, 1)))) for n in nfe)
        errors.loglog(nfe, [float((x1 - truth).std()) for x1 in ends], ".-", label=name)
    errors.set(title="error of the ODE solvers", xlabel="NFE")
    errors.legend(frameon=False)
    ways = {"ODE": sample.heun(v, x0, grid), "SDE": sample.stochastic_heun(drift(+1), x0, grid)}
    ways["SDE with -η"] = sample.stochastic_heun(drift(-1), x0, grid)
    for ax, (name, states) in zip(panels, ways.items(), strict=True):
        x = torch.stack([x0, *states])
        ax.plot(grid, x[:, :25], color="gray", linewidth=0.6)
        ax.set(title=f"{name}: {x[-1].mean():.1f} ± {x[-1].std():.1f}", xlabel="t", ylim=(-6, 9))


def scoring(figure: Figure) -> None:
    """On Gaussian features, whose true distance is known."""
    by_count, by_noise = figure.subplots(1, 2)
    counts, d = [32, 64, 128, 256, 512, 1024, 2048], 128
    for shift in (0.0, 0.3):
        found = [metrics.fid(torch.randn(n, d), torch.randn(n, d) + shift) for n in counts]
        (line,) = by_count.semilogx(counts, found, ".-", label=f"true distance {d * shift**2:.1f}")
        by_count.axhline(d * shift**2, color=line.get_color(), linestyle=":")
    by_count.set(title="FID depends on the number of images", xlabel="images in each set", ylabel="FID")
    kept = torch.linspace(0, 0.6, 13)
    for n in (32, 512):
        source, other = torch.randn(2, n, 2, 8, 8)
        found = [metrics.matched(source, c * source + (1 - c**2).sqrt() * other) for c in kept]
        by_noise.plot(kept, found, ".-", label=f"{n} images")
    by_noise.set(title="and so does matching", xlabel="correlation of an output with its source", ylabel="matched")
    for ax in (by_count, by_noise):
        ax.legend(frameon=False)


def coupling(figure: Figure) -> None:
    """The true change turns a cloud by a quarter and moves it. The two clouds alone cannot show the turn."""

    def truth(x: Tensor) -> Tensor:
        return torch.stack([6 - x[:, 1], x[:, 0]], dim=1)

    def draw(name: str) -> tuple[Tensor, Tensor]:
        x0, others = torch.randn(2, 64, 2)
        x1 = truth(x0 if name == "paired" else others)
        return x0[interpolants.ot_coupling(x0, x1, torch.zeros(64))] if name == "OT" else x0, x1

    x0, grid = torch.randn(300, 2), sample.sigmoid_grid(20, 10)
    for ax, name in zip(figure.subplots(1, 3), ("independent", "OT", "paired"), strict=True):
        model = fit(partial(draw, name), a=0)
        x = torch.stack([x0, *sample.heun(lambda x, t, model=model: model(x, t, t)[0], x0, grid)])  # type: ignore[misc]
        ax.plot(*x[:, :40].permute(2, 0, 1), color="gray", linewidth=0.5)
        for points in (x[0], x[-1]):
            ax.scatter(*points.T, c=x0[:, 1].atan2(x0[:, 0]), cmap="hsv", s=8, zorder=2)
        ax.set(
            title=f"{name}: error {(x[-1] - truth(x0)).norm(dim=1).mean():.2f}", aspect="equal", xticks=[], yticks=[]
        )


LABS = {"1": interpolant, "2": solving, "4": scoring, "5": coupling}


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("assignment", choices=LABS)
    parser.add_argument("--out", type=Path, default=Path("runs/course"), help="default: %(default)s")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    figure, path = Figure(figsize=(11, 3), layout="constrained"), args.out / f"lab-{args.assignment}.png"
    try:
        LABS[args.assignment](figure)
    except NotImplementedError as blank:
        raise UserError(f"first write {blank}") from None
    args.out.mkdir(parents=True, exist_ok=True)
    plots.save(figure, path)
    print(f"Picture: {path}")


if __name__ == "__main__":
    cli.run(main)
