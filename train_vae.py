"""Fit the autoencoder on both domains' images. `train.py` does this by itself, once for each dataset.

    loss = mean |x - decode(encode(x))|  +  KL_WEIGHT * KL(posterior || N(0, I))  +  an adversarial term

Where the latent cannot hold all the fine detail, the first term alone blurs it, and a flow can be no sharper than
its decoder. So a critic learns to tell real detail from reconstructed detail, and the autoencoder learns to fool
it. Its weight is small: after a short training, a strong critic adds more false texture than it removes blur.

`python -m experiments.references RUN` gives the autoencoder's own FID.
"""

import inspect
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import loop
import storage
from cli import UserError, note
from config import Config
from data import Split, repeat_channels
from latents import Codec
from scales import normalise
from vae import Autoencoder

BATCH, LR, CRITIC_LR, BETAS = 16, 2e-3, 1e-3, (0.5, 0.9)
KL_WEIGHT = 1e-4  # against the reconstruction error, both summed over an image
ADVERSARIAL_WEIGHT = 0.02  # times the current reconstruction error, so that it fades as that does
ADVERSARIAL_START = 0.3  # share of the steps before the critic joins
SEED = 0  # not --seed: runs with different seeds share one autoencoder

Saved = dict[str, Any]  # {"architecture": Autoencoder's arguments, "weights": its state}


def architecture(channels: int, size: int, width: int | None) -> dict[str, Any]:
    """Narrow, so that it trains in minutes. It keeps fine detail by having more latent channels than kl-f4's 3."""
    width = width or (16 if size <= 64 else 32 if size <= 128 else 64)
    latent = channels + min(3 * channels + 4, 24)  # 16 for RGB, a third as many numbers as the image has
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


def draw(train: Split, codec: Codec, count: int) -> Tensor:
    """A normalised batch, half of it from each side."""
    halves = [normalise(x.pixels[torch.randint(len(x), (count // 2,))], codec.scales[s]) for s, x in train.items()]
    return torch.cat([repeat_channels(half, codec.channels) for half in halves])


def fit(train: Split, codec: Codec, shape: dict[str, Any], config: Config, device: torch.device, state: Path) -> Saved:
    """Train, or go on from the unfinished `state`."""
    torch.manual_seed(SEED)
    vae, critic = Autoencoder(**shape), make_critic(codec.channels, 2 * shape["width"])
    examples = draw(train, codec, 256)
    start_linear(vae, examples)
    typical_detail = float(detail(examples).abs().mean().clamp(min=1e-3))
    for network in (vae, critic):
        loop.place(network, device)
    optimiser = torch.optim.Adam(vae.parameters(), betas=BETAS, fused=True)
    critic_optimiser = torch.optim.Adam(critic.parameters(), betas=BETAS, fused=True)
    parts = {"vae": vae, "critic": critic, "optimiser": optimiser, "critic_optimiser": critic_optimiser}
    start = loop.restore(parts, storage.load(state)) if state.exists() else 0

    def save(done: int) -> None:
        storage.save(state, loop.snapshot(parts, done))

    def realism(x: Tensor) -> Tensor:
        return critic(detail(x) / typical_detail)

    total = config.vae_steps
    for step in loop.steps("autoencoder", start, total, SEED, config.save_every, save):
        x = draw(train, codec, BATCH).to(device)
        mean, logvar = vae.encode(x)
        copy = vae.decode(mean + (logvar / 2).exp() * torch.randn_like(mean))[..., : x.shape[2], : x.shape[3]]
        error = F.l1_loss(copy, x)
        loss = error + KL_WEIGHT * kl_divergence(mean, logvar) / x.numel()
        if step >= ADVERSARIAL_START * total:
            hinge = F.relu(1 - realism(x)).mean() + F.relu(1 + realism(copy.detach())).mean()
            loop.descend(critic_optimiser, hinge, CRITIC_LR, step)
            loss = loss - ADVERSARIAL_WEIGHT * error.detach() * realism(copy).mean()
        loop.descend(optimiser, loss, LR * min(1, 2 * (1 - step / total)), step)  # the rate falls in the second half
    return {"architecture": shape, "weights": {name: w.cpu() for name, w in vae.state_dict().items()}}


def read_file(vae: str) -> Saved | None:
    """The file that --vae names, if it names one."""
    if vae in ("train", "none"):
        return None
    if not Path(vae).is_file():
        raise UserError(f"--vae {vae} is no file. Give `train`, `none` or the autoencoder.pt of a run.")
    saved = storage.load(Path(vae))
    if not isinstance(saved, dict) or set(saved) != {"architecture", "weights"}:
        raise UserError(f"--vae {vae} is not the autoencoder.pt of a run.")
    return saved


def obtain(config: Config, train: Split, codec: Codec, device: torch.device, given: Saved | None) -> Saved:
    """The `given` autoencoder, or the one that an earlier run trained on these images, or a new one."""
    if given:
        if (channels := given["architecture"]["channels"]) != codec.channels:
            raise UserError(f"--vae {config.vae} is for {channels} channels, and these images have {codec.channels}.")
        return given
    shape = architecture(codec.channels, train["target"].pixels.shape[-1], config.vae_width)
    recipe = Path(__file__).read_text("utf-8"), Path(inspect.getfile(Autoencoder)).read_text("utf-8")  # edits count
    key = storage.digest([images.pixels for images in train.values()], shape, config.vae_steps, recipe)
    state = storage.cache_folder("autoencoders") / f"{key}.unfinished.pt"
    note(f"The autoencoder is trained once for these images, and kept in {state.parent}.")
    saved = storage.cached("autoencoders", key, lambda: fit(train, codec, shape, config, device, state))
    state.unlink(missing_ok=True)
    return saved
