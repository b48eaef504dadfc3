"""Train the published autoencoders as their papers do. `train.py` does this by itself, when --vae-steps asks for it.

kl-f4 (appendix D.2), from its checkpoint or from scratch, has latent diffusion's loss, summed over each image:

    |x - copy| + LPIPS(x, copy)  +  1e-6 KL(posterior || N(0, I))  -  0.5 w critic(copy)

The adaptive weight w makes the critic's pull on the decoder's last layer as strong as the reconstruction's.

TAESD3 (FlowEO, appendix A.2) has only its decoder tuned, so that its latent space stays as it was.
"""

import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import devices
import loop
from perceptual import LPIPS
from tiny_vae import TinyAutoencoder
from train_vae import BETAS, SEED, Draw, hinge, kl_divergence, reconstruct
from vae import Autoencoder

BATCH, LR, KL_WEIGHT, CRITIC_WEIGHT = 10, 4.5e-5, 1e-6, 0.5  # latent diffusion's
CRITIC_START = 0.3  # ours: the share of the steps before a new critic joins. Theirs was 50,001 of 176,991.
TINY_BATCH, TINY_LR, TINY_WARM_UP = 16, 1e-4, 250  # the rate and the warm-up are FlowEO's
SMALLEST = 24  # pixels a side, for the critic


def make_critic() -> nn.Sequential:
    """The PatchGAN of the published checkpoint: one verdict for each 70 x 70 patch."""
    critic = nn.Sequential(nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2))
    for width, stride in [(128, 2), (256, 2), (512, 1)]:
        convolution = nn.Conv2d(width // 2, width, 4, stride, 1, bias=False)
        critic += nn.Sequential(convolution, nn.BatchNorm2d(width), nn.LeakyReLU(0.2))
    critic.append(nn.Conv2d(512, 1, 4, 1, 1))
    for layer in critic:
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, 0, 0.02)
    return critic


def adaptive_weight(reconstruction: Tensor, adversarial: Tensor, last_layer: Tensor) -> Tensor:
    a, b = (
        torch.autograd.grad(term, last_layer, retain_graph=True)[0].norm() for term in (reconstruction, adversarial)
    )
    return (a / (b + 1e-4)).clamp(0, 1e4)


def kl_f4_loss(
    vae: Autoencoder, x: Tensor, lpips: Callable[[Tensor, Tensor], Tensor], critic: nn.Module | None
) -> tuple[Tensor, Tensor]:
    """The loss for one image of the batch x, and the reconstructions."""
    with devices.mixed_precision():
        copy, mean, logvar = reconstruct(vae, x)
        # LPIPS is added at every pixel. With means in place of these sums, 1e-6 would be 196,608 times too strong.
        reconstruction = ((x - copy).abs() + lpips(x, copy)[:, None, None, None]).sum() / len(x)
        adversarial = None if critic is None else -critic(copy).float().mean()
    loss = reconstruction + KL_WEIGHT * kl_divergence(mean, logvar) / len(x)
    if adversarial is not None:
        loss = (
            loss
            + CRITIC_WEIGHT * adaptive_weight(reconstruction, adversarial, vae.decoder.conv_out.weight) * adversarial
        )
    return loss, copy


def fit_kl_f4(
    vae: Autoencoder, lpips: LPIPS, trained_critic: nn.Module | None, draw: Draw, steps: int, every: int, state: Path
) -> None:
    critic = trained_critic or make_critic()
    for network in (vae, lpips, critic):
        devices.place(network)
    optimiser = torch.optim.Adam(vae.parameters(), betas=BETAS, fused=True)
    critic_optimiser = torch.optim.Adam(critic.parameters(), betas=BETAS, fused=True)
    parts = {"vae": vae, "critic": critic, "optimiser": optimiser, "critic_optimiser": critic_optimiser}
    for step in loop.resumable("autoencoder", parts, state, steps, SEED, every):
        x, judged = draw(BATCH), trained_critic is not None or step >= CRITIC_START * steps
        loss, copy = kl_f4_loss(vae, x, lpips, critic if judged else None)
        loop.minimise(optimiser, loss, LR)
        if judged:
            loop.minimise(critic_optimiser, hinge(critic(x), critic(copy.detach())) / 2, LR)


def tiny_rate(step: int, steps: int) -> float:
    """Up in a straight line, then down along half a cosine. A short training warms up for a twentieth."""
    warm_up = min(TINY_WARM_UP, math.ceil(steps / 20))
    decay = (1 + math.cos(math.pi * max(0, step - warm_up) / max(1, steps - warm_up))) / 2
    return TINY_LR * loop.warm_up(step, warm_up) * decay


def fit_tiny_decoder(vae: TinyAutoencoder, draw: Draw, steps: int, every: int, state: Path) -> None:
    """The paper does not give its loss. It reports the RMSE, so ours is the squared error."""
    devices.place(vae)
    optimiser = torch.optim.Adam(vae.decoder.parameters(), fused=True)
    for step in loop.resumable("autoencoder", {"vae": vae, "optimiser": optimiser}, state, steps, SEED, every):
        x = draw(TINY_BATCH)
        with devices.mixed_precision():
            with torch.no_grad():
                latent = vae.encode(x)
            copy = vae.decode(latent)[..., : x.shape[2], : x.shape[3]]
        loop.minimise(optimiser, F.mse_loss(copy, x), tiny_rate(step, steps))
