"""Train the published autoencoders as their papers do. `train.py` does this by itself, when --vae-steps asks for it.

kl-f4 (appendix D.2), from its checkpoint or from scratch, has latent diffusion's loss, summed over each image:

    |x - copy| + LPIPS(x, copy)  +  1e-6 KL(posterior || N(0, I))  -  0.5 w critic(copy)

The adaptive weight w makes the critic's pull on the decoder's last layer as strong as the reconstruction's.

TAESD3 (FlowEO, appendix A.2) has only its decoder tuned, so that its latent space stays as it was.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stochflow import UserError, devices, optim
from stochflow.pretrained import weights
from stochflow.pretrained.lpips import LPIPS
from stochflow.pretrained.taesd3 import TinyAutoencoder
from stochflow.run.autoencoders import AutoencoderJob, Resume
from stochflow.run.checkpoints import SavedAutoencoder

BATCH, LR, BETAS, KL_WEIGHT, CRITIC_WEIGHT = 10, 4.5e-5, (0.5, 0.9), 1e-6, 0.5  # latent diffusion's
CRITIC_START = 0.3  # ours: the share of the steps before a new critic joins. Theirs was 50,001 of 176,991.
TINY_BATCH, TINY_LR, TINY_WARM_UP = 16, 1e-4, 250  # the rate and the warm-up are FlowEO's
SMALLEST = 24  # pixels in height and width, for the critic


def load_and_tune(job: AutoencoderJob, kl_f4: Callable[..., nn.Module]) -> SavedAutoencoder:
    """A published autoencoder with any weights, after --vae-steps of training. `kl_f4` is its class."""
    choice, config = job.choice, job.config
    if choice.kind == "kl-f4" and config.vae_steps and job.size < SMALLEST:
        raise UserError(f"training kl-f4 needs a --size of {SMALLEST} or more. Use --vae-steps 0.")
    shape = {"width": config.vae_width} if config.vae_width and not choice.state else {}  # weights fix the width

    def train(resume: Resume) -> nn.Module:
        vae = TinyAutoencoder() if choice.kind == "taesd3" else kl_f4(**shape)
        if choice.state:
            load_published(vae, choice.state)
        if isinstance(vae, TinyAutoencoder):
            tune_tiny_decoder(vae, job, resume)
        elif config.vae_steps:
            train_kl_f4(vae, choice.state or {}, job, resume)
        return vae

    return job.cached(shape, train)


def load_published(network: nn.Module, state: weights.State, prefix: str = "") -> None:
    """Load the tensors under that prefix, which must all fit. Those under `loss.` belong to other networks."""
    own = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
    try:
        network.load_state_dict({key: tensor for key, tensor in own.items() if not key.startswith("loss.")})
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:150]
        raise UserError(f"the --vae file holds another model than kl-f4 or TAESD3: {cause}") from None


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
    """The ratio of the two losses' gradient norms at the decoder's last layer."""
    a, b = (
        torch.autograd.grad(term, last_layer, retain_graph=True)[0].norm() for term in (reconstruction, adversarial)
    )
    return (a / (b + 1e-4)).clamp(0, 1e4)


def kl_f4_loss(
    vae: nn.Module, x: Tensor, lpips: Callable[[Tensor, Tensor], Tensor], critic: nn.Module | None
) -> tuple[Tensor, Tensor]:
    """kl-f4's loss for one image of the batch x, and the batch's reconstructions."""
    with devices.mixed_precision():
        copy, kl = vae(x)
        # LPIPS is added at every pixel. With means in place of these sums, 1e-6 would be 196,608 times too strong.
        error = ((x - copy).abs() + lpips(x, copy)[:, None, None, None]).sum() / len(x)
        adversarial = None if critic is None else -critic(copy).float().mean()
    loss = error + KL_WEIGHT * kl / len(x)
    if adversarial is not None:
        weight = adaptive_weight(error, adversarial, vae.get_parameter("decoder.conv_out.weight"))
        loss = loss + CRITIC_WEIGHT * weight * adversarial
    return loss, copy


def train_kl_f4(vae: nn.Module, published: weights.State, job: AutoencoderJob, resume: Resume) -> None:
    """Train all of kl-f4. The `published` checkpoint, if there is one, brings its own LPIPS and critic."""
    lpips, critic = LPIPS(), make_critic()
    load_published(lpips, weights.as_lpips(published) or weights.lpips())
    if critic_is_trained := "loss.discriminator.main.0.weight" in published:
        load_published(critic, published, "loss.discriminator.main.")
    for network in (vae, lpips, critic):
        devices.place(network)
    optimiser = torch.optim.Adam(vae.parameters(), betas=BETAS, fused=True)
    critic_optimiser = torch.optim.Adam(critic.parameters(), betas=BETAS, fused=True)
    state = {"vae": vae, "critic": critic, "optimiser": optimiser, "critic_optimiser": critic_optimiser}
    for step in resume(state):
        x, judged = job.draw(BATCH), critic_is_trained or step >= CRITIC_START * job.config.vae_steps
        loss, copy = kl_f4_loss(vae, x, lpips, critic if judged else None)
        optim.minimise(optimiser, loss, LR)
        if judged:
            hinge = (F.relu(1 - critic(x)).mean() + F.relu(1 + critic(copy.detach())).mean()) / 2
            optim.minimise(critic_optimiser, hinge, LR)


def tiny_rate(step: int, steps: int) -> float:
    """TAESD3's learning rate: linear warm-up, for at most a twentieth of the steps, and then cosine decay."""
    warm_up = min(TINY_WARM_UP, math.ceil(steps / 20))
    decay = (1 + math.cos(math.pi * max(0, step - warm_up) / max(1, steps - warm_up))) / 2
    return TINY_LR * optim.warm_up(step, warm_up) * decay


def tune_tiny_decoder(vae: TinyAutoencoder, job: AutoencoderJob, resume: Resume) -> None:
    """Tune TAESD3's decoder on the squared error. FlowEO does not give its loss, but reports the RMSE."""
    optimiser = torch.optim.Adam(devices.place(vae).decoder.parameters(), fused=True)
    for step in resume({"vae": vae, "optimiser": optimiser}):
        x = job.draw(TINY_BATCH)
        with devices.mixed_precision():
            with torch.no_grad():
                latent = vae.encode(x)
            copy = vae.decode(latent)[..., : x.shape[2], : x.shape[3]]
        optim.minimise(optimiser, F.mse_loss(copy, x), tiny_rate(step, job.config.vae_steps))
