"""DDIB (Su et al. 2022): through the noise and out on the other side.

Run the generator backwards under the source's label to find the noise that would have made the image. Then run it
forwards from that noise under the target's label. The paper's 50 steps may be for one leg or both; we give
each leg 50.

    python -m baselines.ddib --data DATA --out DIR
"""

from collections.abc import Sequence

from torch import Tensor

from stochflow import cli, sample

from . import generator


def ddib(
    flow: sample.Flow, sampler: sample.Sampler, x0: Tensor, source: Tensor, target: Tensor, noise: sample.Noise
) -> Tensor:
    grid = sample.linear_grid(sampler.steps)  # noise at t = 0, images at t = 1
    z = sample.last(sample.solve(flow, sampler, x0, source, grid.flip(0), noise))
    return sample.last(sample.solve(flow, sampler, z, target, grid, noise))


def main(argv: Sequence[str]) -> None:
    generator.main(generator.parser(__doc__).parse_args(argv), ddib, {"method": "ddib", "noise": 0.0}, legs=2)


if __name__ == "__main__":
    cli.run(main)
