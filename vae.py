"""The f=4 KL autoencoder of latent diffusion (Rombach et al. 2022), in which the flow runs.

The encoder turns each 4 x 4 block of pixels into a small Gaussian; the decoder turns a draw from it back
into pixels. The flow then works on a grid with sixteen times fewer positions.

`Autoencoder()` is the published kl-f4 model, tensor for tensor: the layers carry that checkpoint's names.
A narrower one trains in minutes on a CPU. `train_vae.py` fits it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FACTOR = 4  # pixels per latent position, along each side


def norm(channels: int) -> nn.GroupNorm:
    """32 groups as published; fewer in a narrow model, so that a group holds four channels or more."""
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
    """One head, with every position of the grid as a token."""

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


def pad(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % FACTOR, 0, -x.shape[-2] % FACTOR), mode="replicate")


def enlarge(coarse: Tensor) -> Tensor:
    return F.interpolate(coarse, scale_factor=FACTOR, mode="bicubic")


class Shortcut(nn.Module):
    """A fixed linear code beside the deep one: a thumbnail, and the principal components of what it misses.

    The thumbnail is enlarged smoothly, so that a flow can change an image's colours without drawing block edges.
    """

    components: Tensor  # (latent - channels, channels, 4, 4), orthonormal

    def __init__(self, channels: int, latent: int) -> None:
        super().__init__()
        self.register_buffer("components", torch.zeros(latent - channels, channels, FACTOR, FACTOR))

    def fit(self, x: Tensor) -> None:
        x = pad(x)
        missed = x - enlarge(F.avg_pool2d(x, FACTOR))
        blocks = F.unfold(missed, FACTOR, stride=FACTOR).mT.flatten(0, 1).double()  # (blocks, 16 C)
        largest = torch.linalg.eigh(blocks.T @ blocks).eigenvectors.T[-len(self.components) :]
        self.components.copy_(largest.reshape(self.components.shape))

    @torch.autocast("cuda", enabled=False)  # bf16 would round a 16-bit image to 8 bits
    def encode(self, x: Tensor) -> Tensor:
        thumbnail = F.avg_pool2d(x, FACTOR)
        detail = F.conv2d(x - enlarge(thumbnail), self.components, stride=FACTOR) / FACTOR  # on the thumbnail's scale
        return torch.cat([thumbnail, detail], dim=1)

    @torch.autocast("cuda", enabled=False)
    def decode(self, latent: Tensor) -> Tensor:
        thumbnail, detail = latent.tensor_split([self.components.shape[1]], dim=1)
        return enlarge(thumbnail) + F.conv_transpose2d(detail * FACTOR, self.components, stride=FACTOR)


class Autoencoder(nn.Module):
    """Images (B, channels, H, W) to latents (B, latent, H/4, W/4) and back.

    The shortcut is our addition, and absent from kl-f4. With it the deep layers only have to learn what a linear
    code misses, so a short training is enough.
    """

    factor = FACTOR

    def __init__(
        self, channels: int = 3, width: int = 128, latent: int = 3, blocks: int = 2, shortcut: bool = False
    ) -> None:
        super().__init__()
        self.encoder = Encoder(channels, width, latent, blocks)
        self.quant_conv = nn.Conv2d(2 * latent, 2 * latent, 1)
        self.post_quant_conv = nn.Conv2d(latent, latent, 1)
        self.decoder = Decoder(channels, width, latent, blocks)
        self.shortcut = Shortcut(channels, latent) if shortcut else None

    def posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log-variance of the latent. Sides are padded up to a multiple of four."""
        x = pad(x)
        mean, logvar = self.quant_conv(self.encoder(x)).float().chunk(2, dim=1)
        if self.shortcut is not None:
            mean = mean + self.shortcut.encode(x)
        return mean, logvar.clamp(-30, 20)

    def encode(self, x: Tensor) -> Tensor:
        return self.posterior(x)[0]

    def decode(self, latent: Tensor) -> Tensor:
        """The image, still padded: the caller crops it to the size that went in."""
        x = self.decoder(self.post_quant_conv(latent)).float()
        return x if self.shortcut is None else x + self.shortcut.decode(latent)
