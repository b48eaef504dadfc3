"""SDEdit (Meng et al. 2021): drown the source's details in noise, and let the generator finish it as a target.

Start part of the way along the generator's path, at t0 x0 + (1 - t0) z, and go on to t = 1 under the target's label.
t0 = 1 changes nothing, and t0 = 0 forgets the source. The paper does not give its level.

    python -m baselines.sdedit --data DATA --out DIR [--t0 0.5]
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from stochflow import cli, sample
from stochflow.config import FRACTION

from . import generator


def sdedit(
    flow: sample.Flow, sampler: sample.Sampler, x0: Tensor, _: Tensor, target: Tensor, noise: sample.Noise, t0: float
) -> Tensor:
    x = t0 * x0 + (1 - t0) * noise(x0)
    return sample.last(sample.solve(flow, sampler, x, target, t0 + (1 - t0) * sample.linear_grid(sampler.steps), noise))


def main(argv: Sequence[str]) -> None:
    parser = generator.parser(__doc__)
    parser.add_argument("--t0", type=FRACTION, default=0.5, help="how much of the source is kept (default: 0.5)")
    args = parser.parse_args(argv)
    generator.main(args, partial(sdedit, t0=args.t0), {"method": "sdedit", "t0": args.t0, "noise": 1 - args.t0})


if __name__ == "__main__":
    cli.run(main)
