"""The two networks that pix2pix, CycleGAN, StegoGAN and UNSB share. Images are in [-1, 1].

At a width of 64 they are the papers': a ResNet generator of nine blocks, and a PatchGAN that judges 70 x 70 px at a
time. Narrower, they are shallower too: three blocks, and 34 x 34 px.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PAPER_WIDTH = 64


def smallest_size(width: int) -> int:
    return 32 if width >= PAPER_WIDTH else 16


def norm(x: Tensor) -> Tensor:
    """Instance norm, with no weights of its own: each channel of each image gets zero mean and unit variance."""
    return F.group_norm(x, x.shape[1])


def mirrored(c_in: int, c_out: int, kernel: int = 3) -> nn.Conv2d:
    return nn.Conv2d(c_in, c_out, kernel, padding=kernel // 2, padding_mode="reflect")


def halve_smoothly(x: Tensor) -> Tensor:
    """Blur with (1, 2, 1) / 4 along each axis, and keep every second position (Zhang 2019)."""
    return F.avg_pool2d(F.avg_pool2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), 2, stride=1), 2)


class Residual(nn.Module):
    def __init__(self, channels: int, c_condition: int = 0) -> None:
        super().__init__()
        self.conv1, self.conv2 = mirrored(channels, channels), mirrored(channels, channels)
        self.style = nn.Linear(c_condition, 2 * channels) if c_condition else None

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        h = norm(self.conv1(x))
        if self.style is not None:  # after the norm, which would cancel it
            scale, shift = self.style(condition)[:, :, None, None].chunk(2, dim=1)
            h = h * (1 + scale) + shift
        return x + norm(self.conv2(F.relu(h)))


class Generator(nn.Module):
    """Down to a quarter of the size, through the blocks, and up again. UNSB's is `smooth`, and takes a condition."""

    def __init__(self, channels: int, w: int, c_condition: int = 0, smooth: bool = False) -> None:
        super().__init__()
        self.smooth, self.stem, self.head = smooth, mirrored(channels, w, 7), mirrored(w, channels, 7)
        self.down = nn.ModuleList(nn.Conv2d(c, 2 * c, 3, 1 if smooth else 2, 1) for c in (w, 2 * w))
        self.blocks = nn.ModuleList(Residual(4 * w, c_condition) for _ in range(9 if w >= PAPER_WIDTH else 3))
        self.up = nn.ModuleList(
            nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(2 * c, c, 3, 1, 1))
            if smooth
            else nn.ConvTranspose2d(2 * c, c, 3, 2, 1, output_padding=1)
            for c in (2 * w, w)
        )

    def features(self, x: Tensor, condition: Tensor | None = None) -> list[Tensor]:
        """The input, and what each of the two halvings and each block makes of it."""
        found, h = [x], F.relu(norm(self.stem(x)))
        for conv in self.down:
            found.append(conv(h))
            h = F.relu(norm(found[-1]))
            h = halve_smoothly(h) if self.smooth else h  # either way, an odd side rounds up
        for block in self.blocks:
            found.append(h := block(h, condition))
        return found

    def decode(self, h: Tensor, like: Tensor) -> Tensor:
        for layer in self.up:
            h = F.relu(norm(layer(h)))
        return self.head(h).tanh()[..., : like.shape[2], : like.shape[3]]

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        return self.decode(self.features(x, condition)[-1], x)


class PatchGAN(nn.Module):
    """One verdict for each patch. UNSB's also hears which of its `steps` the image comes from."""

    def __init__(self, channels: int, w: int, steps: int = 0) -> None:
        super().__init__()
        widths = [w * 2**level for level in range(4 if w >= PAPER_WIDTH else 3)]
        self.convs = nn.ModuleList(
            nn.Conv2d(c_in, c_out, 4, 1 if c_out == widths[-1] else 2, 1)
            for c_in, c_out in zip([channels, *widths], widths, strict=False)
        )
        self.shifts = nn.ModuleList(nn.Embedding(steps, c) for c in widths if steps)
        self.head = nn.Conv2d(widths[-1], 1, 4, 1, 1)

    def forward(self, x: Tensor, step: Tensor | None = None) -> Tensor:
        for level, conv in enumerate(self.convs):
            x = norm(conv(x)) if level else conv(x)
            x = F.leaky_relu(x + self.shifts[level](step)[:, :, None, None] if self.shifts else x, 0.2)
        return self.head(x)


@torch.no_grad()
def initialise(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Embedding):
            layer.weight.normal_(0, 0.02)
            if (bias := getattr(layer, "bias", None)) is not None:
                bias.zero_()
