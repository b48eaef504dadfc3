"""Applying the kernels of `interpolants.fit_filter` to images, and undoing that."""

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from stochflow import devices

DAMPING = 1e-3  # of the inverse, whose gain then stays below 16


def mirrored(x: Tensor, top: int, bottom: int, left: int, right: int) -> Tensor:
    """(B, C, H, W) with margins that mirror it. Unlike in `F.pad`, they may be wider than the image."""

    def indices(length: int, before: int, after: int) -> Tensor:
        places = torch.arange(-before, length + after, device=x.device) % (2 * length)
        return places.minimum(2 * length - 1 - places)

    return x.index_select(2, indices(x.shape[2], top, bottom)).index_select(3, indices(x.shape[3], left, right))


def convolve(x: Tensor, kernel: Tensor) -> Tensor:
    """Images (B, C, H, W) under a kernel (C, K, K) that sums to 1, each channel by itself. No-data stays as it is."""
    radius, weights = kernel.shape[-1] // 2, devices.send(kernel[:, None], x.device)

    def plain(x: Tensor) -> Tensor:
        with devices.full_precision():
            return F.conv2d(mirrored(x, radius, radius, radius, radius), weights, groups=len(weights))

    missing = x.isnan()
    if x.is_cpu and not missing.any():  # the usual case. A GPU would have to be waited for.
        return plain(x)
    # A missing neighbour counts as the pixel itself.
    return plain(x.masked_fill(missing, 0)) + x * plain(missing.float())


def deconvolve(x: Tensor, kernel: Tensor) -> Tensor:
    """The inverse of `convolve`, on the CPU. Detail that the kernel all but erased does not come back."""
    (height, width), radius = x.shape[2:], kernel.shape[-1] // 2
    margin = 8 * radius  # the inverse reaches farther than the kernel
    size = [next_fast_len(length + 2 * margin, real=True) for length in (height, width)]
    padded = mirrored(x.double(), margin, size[0] - height - margin, margin, size[1] - width - margin)
    spread = F.pad(kernel.double(), (0, size[1] - kernel.shape[2], 0, size[0] - kernel.shape[1]))
    gain = torch.fft.rfft2(spread.roll((-radius, -radius), dims=(1, 2))).real
    restored = torch.fft.irfft2(torch.fft.rfft2(padded) * gain * (1 + DAMPING) / (gain**2 + DAMPING), size)
    return restored[..., margin : margin + height, margin : margin + width].float()
