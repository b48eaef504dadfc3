"""UNSB (Kim et al. 2023): a Schrodinger bridge in five steps, each of which is a GAN.

At step k the generator predicts the final image. The state moves part of the way there along a Brownian bridge, and
the generator predicts again. A prediction should fool D, lie near its state while keeping some entropy (the bridge
loss), and show the source's patches in the source's places (PatchNCE).

In the authors' code the generator ignores k, through a fault in its residual block. This one hears it.

    python -m baselines.unsb --data DATA --out DIR
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stochflow import cli, devices, sample
from stochflow.run.training import TrainingRun

from . import pixels
from .adversarial import adam, discriminator_loss, generator_loss, minimise
from .bridge import bridge_step
from .command import Move
from .networks import Generator, PatchGAN

TIMES, STEPS = (0, 0.5, 0.74, 0.86, 0.94, 1), 5
TAU = 0.01  # the bridge's variance, and the weight of its loss
PATCHES, TEMPERATURE = 256, 0.07


class Predictor(nn.Module):
    """G: (state, step, noise) -> the final image."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.c = c = 4 * width
        self.net, self.step = Generator(channels, width, 2 * c, smooth=True), nn.Embedding(STEPS, c)
        self.mapping = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(c, c), nn.LeakyReLU(0.2))))

    def condition(self, x: Tensor, k: int, noise: sample.Noise) -> Tensor:
        z = F.normalize(noise(x.new_empty(len(x), self.c))) * self.c**0.5
        return torch.cat([self.step.weight[k].expand_as(z), self.mapping(z)], dim=1)

    def forward(self, x: Tensor, k: int, noise: sample.Noise = torch.randn_like) -> Tensor:
        return self.net(x, self.condition(x, k, noise))

    def features(self, x: Tensor, condition: Tensor) -> list[Tensor]:
        """For PatchNCE: the input, both halvings, and blocks 1 and 5 (or the last)."""
        found = self.net.features(x, condition)[:8]
        return [*found[:4], found[-1]]


@torch.no_grad()
def state_at(G: Predictor, x: Tensor, k: int, noise: sample.Noise = torch.randn_like) -> Tensor:
    for step in range(k):
        x = bridge_step(x, G(x, step, noise), TIMES[step], TIMES[step + 1], TAU**0.5, noise)
    return x


def patch_nce(G: Predictor, heads: nn.ModuleList, image: Tensor, prediction: Tensor) -> Tensor:
    """Each patch of the prediction must pick out, among the image's patches, the one in its own place."""
    condition, losses = G.condition(image, 0, torch.randn_like), []
    with torch.no_grad():
        originals = G.features(image, condition)
    for head, *pair in zip(heads, originals, G.features(prediction, condition), strict=True):
        places = torch.randperm(pair[0][0, 0].numel(), device=image.device)[:PATCHES]
        keys, queries = (F.normalize(head(h.flatten(2).mT[:, places]), dim=2) for h in pair)  # (B, patches, width)
        logits = queries @ keys.detach().mT / TEMPERATURE
        losses.append(-logits.log_softmax(dim=2).diagonal(dim1=1, dim2=2).mean())
    return torch.stack(losses).mean()


def dependence(E: PatchGAN, p: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """E's mean score J of p against itself, and its log-sum-exp L of p against another draw. J - L bounds entropy."""
    return E(torch.cat([p, p], dim=1), k).mean(), E(torch.cat([p, q], dim=1), k).flatten().logsumexp(dim=0)


def fit(run: TrainingRun, channels: int, width: int) -> Move:
    """Train or resume the networks, and return the function that translates with them."""
    G, D, E = Predictor(channels, width), PatchGAN(channels, width, STEPS), PatchGAN(4 * channels, width, STEPS)
    c = 4 * width
    heads = nn.ModuleList(
        nn.Sequential(nn.Linear(c_in, c), nn.ReLU(), nn.Linear(c, c)) for c_in in (channels, c // 2, c, c, c)
    )
    generator, discriminator, estimator = adam(G, heads), adam(D), adam(E)
    optimisers = {"generator": generator, "discriminator": discriminator, "estimator": estimator}
    sources, _ = pixels.training_images(run)
    for a, b, lr in pixels.steps(run, G=G, D=D, E=E, heads=heads, **optimisers):
        k = int(torch.randint(STEPS, ()))
        step = devices.send(torch.tensor([k]))
        others = sources.draw(len(a), run.config.flips)
        states = state_at(G, torch.cat([a, others, b]), k)
        (x, x_other, _), (fake, fake_other, b_again) = states.chunk(3), G(states, k).chunk(3)
        p, q = torch.cat([x, fake], dim=1), torch.cat([x_other, fake_other], dim=1)

        minimise(discriminator, discriminator_loss(D(b, step), D(fake.detach(), step)), lr)
        J, L = dependence(E, p.detach(), q.detach(), step)
        minimise(estimator, -J + L + L**2, lr)
        J, L = dependence(E, p, q, step)
        bridge = TAU * (F.mse_loss(fake, x) - (STEPS - k) / STEPS * (J - L))
        nce = patch_nce(G, heads, torch.cat([a, b]), torch.cat([fake, b_again]))
        minimise(generator, generator_loss(D(fake, step)) + bridge + nce, lr)
    return lambda a, _, noise: G(state_at(G, a, STEPS - 1, noise), STEPS - 1, noise)


def main(argv: Sequence[str]) -> None:
    pixels.main(pixels.parser(__doc__).parse_args(argv), "unsb", fit, nfe=STEPS)


if __name__ == "__main__":
    cli.run(main)
