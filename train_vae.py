"""Fit our small autoencoder on both domains' images. `train.py` does this by itself, once for each dataset.

    loss = mean |x - decode(encode(x))|  +  KL_WEIGHT * KL(posterior || N(0, I))  +  an adversarial term

Where the latent cannot hold all the fine detail, the first term alone blurs it, and a flow can be no sharper than
its decoder. So a critic learns to tell real detail from reconstructed detail, and the autoencoder learns to fool
it. `--vae train` loses little detail, and a strong critic would add more false texture than it removes blur.
`--vae compact` loses much, and needs a strong one.

`python -m experiments.references RUN` gives the autoencoder's own FID.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import devices
import loop
from vae import Autoencoder

BATCH, LR, CRITIC_LR, BETAS = 16, 2e-3, 1e-3, (0.5, 0.9)
KL_WEIGHT = 1e-4  # against the reconstruction error, both summed over an image
ADVERSARIAL_WEIGHT = {"train": 0.02, "compact": 0.5}  # times the reconstruction error, so that it fades as that does
ADVERSARIAL_START = 0.3  # share of the steps before the critic joins
SEED = 0  # not --seed: runs with different seeds share one autoencoder

Draw = Callable[[int], Tensor]  # count -> that many normalised training images, on the device


def architecture(kind: str, channels: int, size: int, width: int | None) -> dict[str, Any]:
    """Narrow, so that it trains in minutes. The latent of an RGB image has 32 channels, or 4 if it is compact."""
    width = width or (8 if size <= 64 else 32 if size <= 128 else 64)
    # Beside the thumbnail, about two thirds of a block's 16 numbers a channel: with fewer, sharp edges come out soft.
    latent = channels + (1 if kind == "compact" else min(10 * channels - 1, 29))
    return {"channels": channels, "width": width, "latent": latent, "blocks": 1, "shortcut": True}


@torch.no_grad()
def start_linear(vae: Autoencoder, x: Tensor) -> None:
    """Begin as the linear shortcut alone, fitted to the images x. Training adds what that misses."""
    assert vae.shortcut is not None
    vae.shortcut.fit(x)
    for parameter in (*vae.quant_conv.parameters(), *vae.decoder.conv_out.parameters()):
        parameter.zero_()
    vae.quant_conv.get_parameter("bias").chunk(2)[1].fill_(-10)  # the log-variance: next to no noise at first


def detail(x: Tensor) -> Tensor:
    """What is left of an image when its 5 x 5 blur is taken away."""
    return x - F.avg_pool2d(x, 5, 1, 2, count_include_pad=False)


def make_critic(channels: int, w: int) -> nn.Module:
    """A PatchGAN: one verdict for each small patch. Spectral norm keeps it from overpowering the decoder."""
    return nn.Sequential(
        spectral_norm(nn.Conv2d(channels, w, 4, 2, 1)), nn.LeakyReLU(0.2),
        spectral_norm(nn.Conv2d(w, 2 * w, 4, 2, 1)), nn.LeakyReLU(0.2),
        spectral_norm(nn.Conv2d(2 * w, 2 * w, 3, 1, 1)), nn.LeakyReLU(0.2),
        spectral_norm(nn.Conv2d(2 * w, 1, 3, 1, 1)),
    )  # fmt: skip


def kl_divergence(mean: Tensor, logvar: Tensor) -> Tensor:
    """From N(mean, exp(logvar)) to N(0, I), summed over all coordinates."""
    return (mean**2 + logvar.exp() - 1 - logvar).sum() / 2


def hinge(real: Tensor, fake: Tensor) -> Tensor:
    """The critic's loss: it should rate real images above 1, and reconstructions below -1."""
    return F.relu(1 - real).mean() + F.relu(1 + fake).mean()


def reconstruct(vae: Autoencoder, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The decoding of a draw from the posterior, and the posterior's mean and log-variance."""
    mean, logvar = vae.posterior(x)
    copy = vae.decode(mean + (logvar / 2).exp() * torch.randn_like(mean))
    return copy[..., : x.shape[2], : x.shape[3]], mean, logvar


def fit(vae: Autoencoder, kind: str, draw: Draw, steps: int, save_every: int, state: Path) -> None:
    """Train, or go on from the unfinished `state`."""
    examples = draw(256).cpu()
    start_linear(vae, examples)
    typical_detail = float(detail(examples).abs().mean().clamp(min=1e-3))
    critic = make_critic(examples.shape[1], 2 * vae.encoder.conv_in.out_channels)
    for network in (vae, critic):
        devices.place(network)
    optimiser = torch.optim.Adam(vae.parameters(), betas=BETAS, fused=True)
    critic_optimiser = torch.optim.Adam(critic.parameters(), betas=BETAS, fused=True)
    parts = {"vae": vae, "critic": critic, "optimiser": optimiser, "critic_optimiser": critic_optimiser}

    def realism(x: Tensor) -> Tensor:
        return critic(detail(x) / typical_detail)

    for step in loop.resumable("autoencoder", parts, state, steps, SEED, save_every):
        x = draw(BATCH)
        copy, mean, logvar = reconstruct(vae, x)
        error = F.l1_loss(copy, x)
        loss = error + KL_WEIGHT * kl_divergence(mean, logvar) / x.numel()
        if step >= ADVERSARIAL_START * steps:
            loop.minimise(critic_optimiser, hinge(realism(x), realism(copy.detach())), CRITIC_LR * loop.warm_up(step))
            loss = loss - ADVERSARIAL_WEIGHT[kind] * error.detach() * realism(copy).mean()
        loop.minimise(optimiser, loss, LR * loop.warm_up(step) * loop.fall(step, steps))
