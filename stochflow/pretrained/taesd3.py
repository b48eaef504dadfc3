"""TAESD3 (Ollin Boer Bohan), the tiny autoencoder in which FlowEO runs.

It was distilled from Stable Diffusion 3's autoencoder, and keeps that latent space (16 channels, 8 times smaller
along each side) with 2.5 million parameters: plain convolutions of width 64, with no normalisation, attention or
randomness. The layers are numbered as in the published file.
"""

import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, LATENT = 64, 16


def conv(c_in: int = WIDTH, c_out: int = WIDTH, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(c_in, c_out, 3, stride, padding=1, bias=bias)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Sequential(conv(), nn.ReLU(inplace=True), conv(), nn.ReLU(inplace=True), conv())

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.conv(x))


class TinyAutoencoder(nn.Module):
    """RGB images (B, 3, H, W) in [-1, 1] to latents (B, 16, H/8, W/8) and back."""

    factor = 8

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(conv(3, WIDTH), Block())
        self.decoder = nn.Sequential(conv(LATENT, WIDTH), nn.ReLU())
        for _ in range(3):
            self.encoder += nn.Sequential(conv(stride=2, bias=False), Block(), Block(), Block())
            self.decoder += nn.Sequential(Block(), Block(), Block(), nn.Upsample(scale_factor=2), conv(bias=False))
        self.encoder += nn.Sequential(conv(WIDTH, LATENT))
        self.decoder += nn.Sequential(Block(), conv(WIDTH, 3))

    def encode(self, x: Tensor) -> Tensor:
        """Sides are padded up to a multiple of eight."""
        x = F.pad(x, (0, -x.shape[-1] % self.factor, 0, -x.shape[-2] % self.factor), mode="replicate")
        return self.encoder((x + 1) / 2)  # the layers work in [0, 1]

    def decode(self, latent: Tensor) -> Tensor:
        return 2 * self.decoder(3 * (latent / 3).tanh()).float() - 1  # a soft clip to the range it was trained on
