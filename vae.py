"""The f=4 autoencoder in which the flow runs, and its training.

It turns each 4 x 4 block of pixels into one position of a latent, so the flow works on a grid sixteen times smaller.
It has two parts. Besides none (pixels), kl-f4-scratch and FlowEO's taesd3, --vae may be:

    linear           the linear part alone: 48 numbers of an RGB block become 48. Lossless and untrained: the default.
    kl-f4            the deep part alone: latent diffusion's KL autoencoder (Rombach et al. 2022), as in the paper.
                     48 numbers become 3. The layers carry the published checkpoint's names.
    train, compact   the linear part cut to 32 or 4 numbers, plus a narrow deep part that learns what is missing

`train.py` fits `train` and `compact` on both domains' images, once for each dataset, with

    loss = sum |x - decode(a draw of the posterior)|  +  KL_WEIGHT * KL(posterior || N(0, I))  +  an adversarial term.

Where the latent cannot hold all the fine detail, the first term alone blurs it, and a flow can be no sharper than
its decoder. So a critic learns to tell real detail from reconstructed detail, and the autoencoder learns to fool it.
"""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from stochflow import autoencoders, devices, loop, optim, storage
from stochflow.autoencoders import SEED, Choice, SavedAutoencoder, TrainingImages
from stochflow.config import Config
from stochflow.pretrained import fine_tuning
from stochflow.pretrained.taesd3 import TinyAutoencoder

FACTOR = 4  # pixels per latent position, along each side
JOINT_PCA_UP_TO = 16  # channels; with more, each has principal components of its own, which keeps their cost linear
BATCH, LR, CRITIC_LR, BETAS = 16, 2e-3, 1e-3, (0.5, 0.9)
KL_WEIGHT = 1e-4  # against the reconstruction error, both summed over an image
ADVERSARIAL_WEIGHT = {"train": 0.02, "compact": 0.5}  # times the reconstruction error, so that it fades as that does
ADVERSARIAL_START = 0.3  # share of the steps before the critic joins


# The linear part.


def pad(x: Tensor) -> Tensor:
    """Repeat the right and bottom edges, until both sides are multiples of four."""
    right, bottom = -x.shape[-1] % FACTOR, -x.shape[-2] % FACTOR
    return F.pad(x, (0, right, 0, bottom), mode="replicate") if right or bottom else x


def bicubic_taps(keep_means: bool) -> Tensor:
    """(25, 16): the bicubic weight of each of 5 x 5 thumbnail pixels in the 4 x 4 block of the central one, 12."""
    enlarged = F.interpolate(torch.eye(25).view(25, 1, 5, 5), scale_factor=FACTOR, mode="bicubic")
    taps = enlarged[..., 8:12, 8:12].flatten(1)
    # If each block keeps its exact mean, what the thumbnail misses has 15 degrees of freedom, and not 16.
    return taps - taps.mean(dim=1, keepdim=True) + torch.eye(25)[:, 12:13] if keep_means else taps


class LinearAutoencoder(nn.Module):
    """A fixed linear code: a thumbnail of each block's mean, and the principal components of what that misses.

    The thumbnail is enlarged smoothly, so that a flow can change an image's colours without drawing block edges. With
    all 16 numbers a channel in its `latent`, the code is lossless.
    """

    factor = FACTOR
    components: Tensor  # (latent - channels, channels / groups, 4, 4), orthonormal
    bicubic: Tensor

    def __init__(self, channels: int, latent: int) -> None:
        super().__init__()
        self.channels, self.lossless = channels, latent == FACTOR**2 * channels
        self.groups = channels if self.lossless and channels > JOINT_PCA_UP_TO else 1
        self.register_buffer("components", torch.zeros(latent - channels, channels // self.groups, FACTOR, FACTOR))
        taps = bicubic_taps(keep_means=self.lossless)
        self.register_buffer("bicubic", taps.T.reshape(16, 1, 5, 5).repeat(channels, 1, 1, 1), persistent=False)

    def enlarge(self, thumbnail: Tensor) -> Tensor:
        """Bicubic interpolation, as a convolution that gives each block's 16 pixels. That is six times as fast."""
        padded, weights = F.pad(thumbnail, (2, 2, 2, 2), mode="replicate"), self.bicubic.to(thumbnail.dtype)
        return F.pixel_shuffle(F.conv2d(padded, weights, groups=self.channels), FACTOR)

    def fit(self, x: Tensor) -> None:
        """Find the principal components on the images x."""
        x = pad(x).double()
        missed = F.unfold(x - self.enlarge(F.avg_pool2d(x, FACTOR)), FACTOR, stride=FACTOR)  # (B, 16 C, blocks)
        blocks = missed.unflatten(1, (self.groups, -1)).permute(1, 2, 0, 3).flatten(2)  # (groups, 16 C / groups, all)
        covariance = blocks @ blocks.mT / blocks.shape[2]
        if self.lossless:  # the thumbnail holds the blocks' means: negative eigenvalues make sure that they are dropped
            covariance -= torch.block_diag(*torch.ones(self.channels // self.groups, FACTOR**2, FACTOR**2)).to(x)
        largest = torch.linalg.eigh(covariance).eigenvectors.mT[:, -len(self.components) // self.groups :]
        self.components.copy_(largest.reshape(self.components.shape))

    @devices.full_precision()
    def encode(self, x: Tensor) -> Tensor:
        x = pad(x)
        thumbnail = F.avg_pool2d(x, FACTOR)
        detail = F.conv2d(x - self.enlarge(thumbnail), self.components, stride=FACTOR, groups=self.groups)
        return torch.cat([thumbnail, detail / FACTOR], dim=1)  # distances are then about 1/4 of those in pixels

    @devices.full_precision()
    def decode(self, latent: Tensor) -> Tensor:
        thumbnail, detail = latent.tensor_split([self.channels], dim=1)
        missed = F.conv_transpose2d(detail * FACTOR, self.components, stride=FACTOR, groups=self.groups)
        return self.enlarge(thumbnail) + missed


# The deep part.


def norm(channels: int) -> nn.GroupNorm:
    """GroupNorm with 32 groups as published, or fewer in a narrow model, so that each holds four channels or more."""
    return nn.GroupNorm(math.gcd(32, max(1, channels // 4), channels), channels, eps=1e-6)


def conv(c_in: int, c_out: int) -> nn.Conv2d:
    return nn.Conv2d(c_in, c_out, 3, padding=1)


class Residual(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = norm(c_in), conv(c_in, c_out)
        self.norm2, self.conv2 = norm(c_out), conv(c_out, c_out)
        self.nin_shortcut = nn.Conv2d(c_in, c_out, 1) if c_in != c_out else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x)))
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(h)))


class Attention(nn.Module):
    """Self-attention with one head, and every position of the grid as a token."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = norm(channels)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        q, k, v = (f(h).flatten(2).mT[:, None].contiguous() for f in (self.q, self.k, self.v))  # (B, 1, HW, C)
        return x + self.proj_out(F.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape))


class Downsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))  # right and bottom only, as the published weights expect


class Upsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))


def named(**layers: nn.Module) -> nn.Sequential:
    """Layers that run in order, under the names that the published checkpoint gives them."""
    sequence = nn.Sequential()
    for name, layer in layers.items():
        sequence.add_module(name, layer)
    return sequence


def residuals(c_in: int, c_out: int, count: int) -> nn.Sequential:
    return nn.Sequential(Residual(c_in, c_out), *(Residual(c_out, c_out) for _ in range(count - 1)))


def middle(c: int) -> nn.Sequential:
    return named(block_1=Residual(c, c), attn_1=Attention(c), block_2=Residual(c, c))


class Encoder(nn.Module):
    def __init__(self, channels: int, w: int, latent: int, blocks: int) -> None:
        super().__init__()
        self.conv_in = conv(channels, w)
        self.down = nn.Sequential(
            named(block=residuals(w, w, blocks), downsample=Downsample(w)),
            named(block=residuals(w, 2 * w, blocks), downsample=Downsample(2 * w)),
            named(block=residuals(2 * w, 4 * w, blocks)),
        )
        self.mid = middle(4 * w)
        self.norm_out, self.conv_out = norm(4 * w), conv(4 * w, 2 * latent)

    def forward(self, x: Tensor) -> Tensor:
        h = self.mid(self.down(self.conv_in(x)))
        return self.conv_out(F.silu(self.norm_out(h)))


class Decoder(nn.Module):
    def __init__(self, channels: int, w: int, latent: int, blocks: int) -> None:
        super().__init__()
        self.conv_in = conv(latent, 4 * w)
        self.mid = middle(4 * w)
        self.up = nn.ModuleList([  # numbered by resolution, so the last one runs first
            named(block=residuals(2 * w, w, blocks + 1)),
            named(block=residuals(4 * w, 2 * w, blocks + 1), upsample=Upsample(2 * w)),
            named(block=residuals(4 * w, 4 * w, blocks + 1), upsample=Upsample(4 * w)),
        ])  # fmt: skip
        self.norm_out, self.conv_out = norm(w), conv(w, channels)

    def forward(self, latent: Tensor) -> Tensor:
        h = self.mid(self.conv_in(latent))
        for level in reversed(self.up):
            h = level(h)
        return self.conv_out(F.silu(self.norm_out(h)))


class Autoencoder(nn.Module):
    """Images (B, channels, H, W) to latents (B, latent, H/4, W/4) and back.

    The defaults are kl-f4. The linear `shortcut` is our addition: with it the deep layers only have to learn what a
    linear code misses, so a short training is enough.
    """

    factor = FACTOR

    def __init__(
        self, channels: int = 3, width: int = 128, latent: int = 3, blocks: int = 2, shortcut: bool = False
    ) -> None:
        super().__init__()
        self.encoder = Encoder(channels, width, latent, blocks)
        self.quant_conv = nn.Conv2d(2 * latent, 2 * latent, 1)  # the checkpoint's name; nothing is quantised
        self.post_quant_conv = nn.Conv2d(latent, latent, 1)
        self.decoder = Decoder(channels, width, latent, blocks)
        self.shortcut = LinearAutoencoder(channels, latent) if shortcut else None

    def posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log-variance of the latent. Sides are padded up to a multiple of four."""
        x = pad(x)
        mean, logvar = self.quant_conv(self.encoder(x)).float().chunk(2, dim=1)
        if self.shortcut is not None:
            mean = mean + self.shortcut.encode(x)
        return mean, logvar.clamp(-30, 20)

    def encode(self, x: Tensor) -> Tensor:
        """The mean of the posterior, which is what the flow runs on."""
        return self.posterior(x)[0]

    def decode(self, latent: Tensor) -> Tensor:
        """The image that a latent stands for, still padded: the caller crops it to the size that went in."""
        x = self.decoder(self.post_quant_conv(latent)).float()
        return x if self.shortcut is None else x + self.shortcut.decode(latent)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For training: x's reconstruction from a draw of its posterior, and that posterior's KL divergence."""
        mean, logvar = self.posterior(x)
        reconstruction = self.decode(mean + (logvar / 2).exp() * torch.randn_like(mean))
        return reconstruction[..., : x.shape[2], : x.shape[3]], kl_divergence(mean, logvar)


# Training.


def kl_divergence(mean: Tensor, logvar: Tensor) -> Tensor:
    """KL(N(mean, exp(logvar)) || N(0, I)), summed over all coordinates."""
    return (mean**2 + logvar.exp() - 1 - logvar).sum() / 2


def architecture(kind: str, channels: int, size: int, width: int | None) -> dict[str, Any]:
    """Autoencoder's arguments for --vae train or compact: narrow, with 32 or 4 latent channels for RGB images."""
    width = width or (8 if size <= 64 else 32 if size <= 128 else 64)
    # The thumbnail and at most 29 components: two thirds of an RGB block. With fewer, sharp edges come out soft.
    latent = channels + (1 if kind == "compact" else min(10 * channels - 1, 29))
    return {"channels": channels, "width": width, "latent": latent, "blocks": 1, "shortcut": True}


@torch.no_grad()
def init_linear(vae: Autoencoder, x: Tensor) -> None:
    """Make the autoencoder its linear shortcut alone, fitted to the images x. Training adds what that misses."""
    assert vae.shortcut is not None
    vae.shortcut.fit(x)
    for parameter in (*vae.quant_conv.parameters(), *vae.decoder.conv_out.parameters()):
        parameter.zero_()
    vae.quant_conv.get_parameter("bias").chunk(2)[1].fill_(-10)  # the log-variance: next to no noise at first


def high_pass(x: Tensor) -> Tensor:
    """What is left of an image when its 5 x 5 blur is taken away. The critic sees only this."""
    x = x.contiguous()  # on CUDA, a padded pool's gradient is wrong for channels_last input (torch 2.13 and before)
    return x - F.avg_pool2d(x, 5, 1, 2, count_include_pad=False)


def make_critic(channels: int, w: int) -> nn.Module:
    """A PatchGAN: one verdict for each small patch. Spectral norm keeps it from overpowering the decoder."""
    return nn.Sequential(
        spectral_norm(nn.Conv2d(channels, w, 4, 2, 1)), nn.LeakyReLU(0.2),
        spectral_norm(nn.Conv2d(w, 2 * w, 4, 2, 1)), nn.LeakyReLU(0.2),
        spectral_norm(nn.Conv2d(2 * w, 2 * w, 3, 1, 1)), nn.LeakyReLU(0.2),
        spectral_norm(nn.Conv2d(2 * w, 1, 3, 1, 1)),
    )  # fmt: skip


def training_loop(vae: Autoencoder, kind: str, images: TrainingImages, config: Config, unfinished: Path) -> None:
    """Train the autoencoder against its critic for --vae-steps, or go on from the `unfinished` file."""
    examples, steps = images.examples(), config.vae_steps
    init_linear(vae, examples)
    typical_detail = float(high_pass(examples).abs().mean().clamp(min=1e-3))
    critic = make_critic(images.channels, 2 * vae.encoder.conv_in.out_channels)
    optimiser = torch.optim.Adam(devices.place(vae).parameters(), betas=BETAS, fused=True)
    critic_optimiser = torch.optim.Adam(devices.place(critic).parameters(), betas=BETAS, fused=True)
    state = {"vae": vae, "critic": critic, "optimiser": optimiser, "critic_optimiser": critic_optimiser}

    def realism(x: Tensor) -> Tensor:
        with devices.mixed_precision():
            return critic(high_pass(x) / typical_detail).float()

    for step in loop.resume_steps_alone("autoencoder", state, unfinished, steps, SEED, config.save_every):
        x = images.draw(BATCH)
        with devices.mixed_precision():
            reconstruction, kl = vae(x)
        error = F.l1_loss(reconstruction, x)
        loss = error + KL_WEIGHT * kl / x.numel()
        if step >= ADVERSARIAL_START * steps:
            # The hinge loss: the critic should rate real images above 1, and reconstructions below -1.
            hinge = F.relu(1 - realism(x)).mean() + F.relu(1 + realism(reconstruction.detach())).mean()
            optim.minimise(critic_optimiser, hinge, CRITIC_LR * optim.warm_up(step))
            loss = loss - ADVERSARIAL_WEIGHT[kind] * error.detach() * realism(reconstruction).mean()
        optim.minimise(optimiser, loss, LR * optim.warm_up(step) * optim.linear_decay(step, steps))


def load_or_train(choice: Choice, images: TrainingImages, config: Config) -> SavedAutoencoder:
    """The autoencoder that --vae names: another run's, one that was trained on these images before, or a new one."""
    if choice.finished:  # --vae gave another run's file
        return choice.finished
    if choice.kind == "linear":
        shape: dict[str, Any] = {"channels": images.channels, "latent": FACTOR**2 * images.channels}
        linear = LinearAutoencoder(**shape)
        linear.fit(images.examples())
        return {"kind": "linear", "architecture": shape, "weights": linear.state_dict()}
    if choice.published:  # kl-f4, or FlowEO's tiny autoencoder TAESD3
        shape = fine_tuning.architecture(choice, images, config)
    else:
        shape = architecture(choice.kind, images.channels, images.size, config.vae_width)

    def train(unfinished: Path) -> SavedAutoencoder:
        torch.manual_seed(SEED)
        vae = TinyAutoencoder() if choice.kind == "taesd3" else Autoencoder(**shape)
        if isinstance(vae, Autoencoder) and not choice.published:
            training_loop(vae, choice.kind, images, config, unfinished)
        else:
            fine_tuning.load_and_tune(vae, choice, images, config, unfinished)
        weights = {name: tensor.cpu() for name, tensor in vae.state_dict().items()}
        return {"kind": choice.kind, "architecture": shape, "weights": weights}

    key = autoencoders.cache_key(choice, images, shape, config, code=Path(__file__))
    return storage.cached_training("autoencoders", key, train)


def build(saved: SavedAutoencoder) -> Autoencoder | LinearAutoencoder | TinyAutoencoder:
    """The network of a saved autoencoder, with its weights, on the device."""
    classes: dict[str, Any] = {"linear": LinearAutoencoder, "taesd3": TinyAutoencoder}
    vae = classes.get(saved["kind"], Autoencoder)(**saved["architecture"])
    vae.load_state_dict(saved["weights"])
    return devices.place(vae)
