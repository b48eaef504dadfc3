"""Between images in their own units and the space in which the flow runs.

    pixels -> normalised by their domain's statistics -> autoencoder -> standardised latents

The injected noises are measured against data of unit variance, which is why each latent channel is standardised.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

import loop
import storage
from cli import UserError
from data import Split, repeat_channels
from scales import Scale, denormalise, fit_scale, normalise
from vae import Autoencoder

PIXELS_PER_BATCH = 2**16
LEAST_STD = 1e-3  # a channel that holds nothing but rounding errors must not be blown up to unit variance


@dataclass(frozen=True)
class Codec:
    scales: dict[str, Scale]  # for "source" and "target"
    vae: Autoencoder | None = None  # None: the flow runs on pixels
    mean: Tensor | float = 0.0  # of the latents, for each channel
    std: Tensor | float = 1.0

    @property
    def channels(self) -> int:
        """A flow keeps its dimension, so the side with fewer channels has them repeated."""
        return max(len(scale.mean) for scale in self.scales.values())


def pixel_codec(train: Split) -> Codec:
    return Codec({side: fit_scale(images.pixels) for side, images in train.items()})


def batch_size(image: Tensor) -> int:
    return max(1, PIXELS_PER_BATCH // (image.shape[-2] * image.shape[-1]))


@torch.no_grad()
def encode(codec: Codec, pixels: Tensor, side: str) -> Tensor:
    """Images of one side, (N, C, H, W), to points of the flow's space. Both are on the CPU."""
    latents = []
    for batch in pixels.split(batch_size(pixels)):
        x = repeat_channels(normalise(batch, codec.scales[side]), codec.channels)
        if codec.vae is not None:
            x = codec.vae.encode(x.to(codec.vae.quant_conv.weight.device))[0].cpu()  # the posterior's mean
        latents.append((x - codec.mean) / codec.std)
    return torch.cat(latents)


@torch.no_grad()
def decode(codec: Codec, latents: Tensor, height: int, width: int) -> Tensor:
    """Points of the flow's space to images in the target's units and channels."""
    if not latents.isfinite().all():
        raise UserError("the flow's output is not finite. Sample with more --steps, or train with a smaller --lr.")
    x, target = latents.cpu() * codec.std + codec.mean, codec.scales["target"]
    if codec.vae is not None:
        x = codec.vae.decode(x.to(codec.vae.quant_conv.weight.device)).cpu()
    return denormalise(x[:, : len(target.mean), :height, :width], target)


def encode_once(codec: Codec, train: Split) -> list[Tensor]:
    """The training sources and targets as latents. All runs on the same images and autoencoder share the work."""
    raw = replace(codec, mean=0.0, std=1.0)

    def compute() -> list[Tensor]:
        return [encode(raw, train[side].pixels, side) for side in ("source", "target")]

    if codec.vae is None:
        return compute()
    key = storage.digest(to_plain(raw), codec.vae.state_dict(), train["source"].pixels, train["target"].pixels)
    return [(x - codec.mean) / codec.std for x in storage.cached("latents", key, compute)]


def with_autoencoder(codec: Codec, vae: Autoencoder, train: Split) -> Codec:
    """Add the autoencoder, and the statistics of its latents over both sides."""
    codec = replace(codec, vae=vae)
    std, mean = torch.std_mean(torch.cat(encode_once(codec, train)), dim=(0, 2, 3))
    return replace(codec, mean=mean[:, None, None], std=std[:, None, None].clamp(min=LEAST_STD))


def to_plain(codec: Codec) -> dict[str, Any]:
    return {"scales": {side: asdict(s) for side, s in codec.scales.items()}, "mean": codec.mean, "std": codec.std}


def from_plain(plain: dict[str, Any], autoencoder: dict[str, Any] | None, device: torch.device) -> Codec:
    scales = {side: Scale(**scale) for side, scale in plain["scales"].items()}
    return Codec(scales, build_autoencoder(autoencoder, device) if autoencoder else None, plain["mean"], plain["std"])


def build_autoencoder(saved: dict[str, Any], device: torch.device) -> Autoencoder:
    vae = Autoencoder(**saved["architecture"])
    vae.load_state_dict(saved["weights"])
    loop.place(vae, device)
    return vae
