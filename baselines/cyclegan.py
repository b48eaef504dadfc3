"""CycleGAN (Zhu et al. 2017): two generators, one for each way, that must undo each other.

G turns a into b, and F turns b into a. A discriminator on each side makes their outputs look real, and the cycle
ties an output to its input. With `--coupling paired` a batch holds true pairs, as in FlowEO; no loss changes.

    python -m baselines.cyclegan --data DATA --out DIR
"""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn.functional import l1_loss

from stochflow import cli
from stochflow.run.training import TrainingRun

from . import pixels
from .adversarial import Pool, adam, discriminator_loss, generator_loss, minimise
from .command import Move
from .networks import Generator, PatchGAN

CYCLE, IDENTITY = 10, 5

Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]  # (a, b) -> (loss, fake a, fake b)


def training_loop(
    run: TrainingRun, objective: Objective, G: nn.Module, F: nn.Module, D_a: PatchGAN, D_b: PatchGAN
) -> None:
    """The generators descend on the objective, and then the discriminators learn from their fakes."""
    generators, discriminators, pool_a, pool_b = adam(G, F), adam(D_a, D_b), Pool(), Pool()
    helpers = {"generators": generators, "discriminators": discriminators, "pool_a": pool_a, "pool_b": pool_b}
    for a, b, lr in pixels.steps(run, G=G, F=F, D_a=D_a, D_b=D_b, **helpers):
        loss, fake_a, fake_b = objective(a, b)
        minimise(generators, loss, lr)
        loss = discriminator_loss(D_b(b), D_b(pool_b(fake_b))) + discriminator_loss(D_a(a), D_a(pool_a(fake_a)))
        minimise(discriminators, loss, lr)


def fit(run: TrainingRun, channels: int, width: int) -> Move:
    """Train or resume the networks, and return the function that translates with them."""
    G, F = Generator(channels, width), Generator(channels, width)
    D_a, D_b = PatchGAN(channels, width), PatchGAN(channels, width)

    def objective(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fake_b, fake_a = G(a), F(b)
        loss = generator_loss(D_b(fake_b)) + generator_loss(D_a(fake_a))
        loss += CYCLE * (l1_loss(F(fake_b), a) + l1_loss(G(fake_a), b))
        loss += IDENTITY * (l1_loss(G(b), b) + l1_loss(F(a), a))
        return loss, fake_a, fake_b

    training_loop(run, objective, G, F, D_a, D_b)
    return lambda a, *_: G(a)


def main(argv: Sequence[str]) -> None:
    pixels.main(pixels.parser(__doc__).parse_args(argv), "cyclegan", fit)


if __name__ == "__main__":
    cli.run(main)
