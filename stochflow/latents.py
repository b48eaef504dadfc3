"""Between images in their own units and the space in which the flow runs.

    pixels -> normalised by their domain's statistics -> autoencoder -> centred and scaled latents

The injected noises are measured against data of unit variance. But our autoencoders' channels range from the picture
itself to its faintest detail, and unit variance in each would give both the same weight, in the loss and in the noise.
So they are whitened halfway: divided by the root of their deviation, and then all by one number.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from stochflow import class_labels, devices, nodata, storage, views
from stochflow.checkpoints import Checkpoint, CodecState
from stochflow.cli import UserError
from stochflow.data import Images, Patches, Split, in_memory
from stochflow.normalisation import Scale, denormalise, normalise
from stochflow.transforms import repeat_channels
from stochflow.views import View

LEAST_STD = 1e-3  # a channel that holds nothing but rounding errors must not be blown up
LEAST_VALID = 0.05  # share of a side's latent positions that must be free of no-data
CHECKED = 32  # images a side, for that
STATISTICS_FROM, STATISTICS_VALUES = 256, 2**25  # images a side, unless they would have more values


class Autoencoder(Protocol):
    """What this file needs of an autoencoder: `vae.Autoencoder` and TAESD3 both have it."""

    factor: int  # pixels per latent position, along each side

    def encode(self, x: Tensor) -> Tensor: ...
    def decode(self, latent: Tensor) -> Tensor: ...
    def state_dict(self) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Codec:
    """All that `encode` and `decode` need to know."""

    scales: dict[str, Scale]  # for "source" and "target"
    channels: int  # a side with fewer has its own repeated
    mean: Tensor  # of each channel of the latents
    std: Tensor  # what each is divided by
    vae: Autoencoder | None = None  # None: the flow runs on pixels

    @property
    def factor(self) -> int:
        """The pixels in one position of the flow's space, along each side."""
        return self.vae.factor if self.vae else 1

    def state(self) -> CodecState:
        """The statistics, as a checkpoint keeps them."""
        scales = {side: asdict(scale) for side, scale in self.scales.items()}
        return {"scales": scales, "channels": self.channels, "mean": self.mean, "std": self.std}


@dataclass(frozen=True)
class Latents:
    """One side's images, or patches, as points of the flow's space."""

    take: Callable[[Tensor, View], Tensor]  # (indices, a view) -> those latents on the device, with NaN for no-data
    shape: tuple[int, ...]  # (C, H, W) of one
    labels: Tensor  # (N,) numbers on the CPU, as are the groups
    groups: Tensor
    std: Tensor | float = 1.0  # the codec's, on the device

    def __len__(self) -> int:
        return len(self.labels)

    def draw(self, count: int, flips: bool = False) -> Tensor:
        """A random batch, with 0 for no-data."""
        return self.take(torch.randint(len(self), (count,)), views.draw_view(count, flips)).nan_to_num()


def lookup(x: Tensor, indices: Tensor, view: View) -> Tensor:
    """The `take` of latents x (turns, N, C, H, W) that were encoded beforehand, on the GPU or mapped from the disk."""
    # Pixels can be turned now. A mirrored latent is not the mirrored image's, so those were all encoded.
    stored, now = (view.turn, 0) if len(x) > 1 else (0, view.turn)
    return views.turned(devices.send(x[stored][devices.send(indices, x.device)]), now)


@torch.no_grad()
def encode(codec: Codec, pixels: Tensor, side: str) -> Tensor:
    """A batch of one side's images, (B, C, H, W), to points of the flow's space on the device."""
    x = normalise(pixels.to(devices.precise()), codec.scales[side]).to(devices.pick())
    x = repeat_channels(x, codec.channels)
    if codec.vae is not None:
        with devices.mixed_precision():
            x = codec.vae.encode(x).float()
    return (x - codec.mean.to(x.device)) / codec.std.to(x.device)


@torch.no_grad()
def decode(codec: Codec, latents: Tensor, size: Sequence[int], side: str = "target") -> Tensor:
    """Points of the flow's space to images of that height and width, in a side's units and channels, on the CPU."""
    if not latents.isfinite().all():
        raise UserError("the flow's output is not finite. Sample with more --steps, or train with a smaller --lr.")
    x, scale = latents * codec.std.to(latents.device) + codec.mean.to(latents.device), codec.scales[side]
    if codec.vae is not None:
        with devices.mixed_precision():
            x = codec.vae.decode(x)
    x = x.mean(dim=1, keepdim=True) if len(scale.mean) == 1 else x[:, : len(scale.mean)]  # undo the repetition
    return denormalise(x[..., : size[0], : size[1]].to(devices.precise()), scale).cpu()


def decode_batch(codec: Codec, latents: Tensor, inputs: Images, dtype: str, side: str = "target") -> Images:
    """The latents that a batch of `inputs` was moved to, as that side's images with the inputs' names and no-data."""
    pixels = decode(codec, latents, inputs.shape[1:], side)
    return in_memory(pixels.masked_fill_(nodata.where_missing(inputs.pixels()), torch.nan), inputs.names, dtype)


def encode_for_training(codec: Codec, pixels: Tensor, side: str) -> Tensor:
    """A batch's latents, with NaN where its images have no data."""
    pixels = devices.send(pixels, devices.precise())
    return nodata.mark_latents(encode(codec, pixels, side), pixels, codec.factor)


def affordable(images: Images, most: int) -> Images:
    """That many images from all over a set, or fewer if they are large."""
    return images.spread(min(most, STATISTICS_VALUES // math.prod(images.shape) + 1))


def fit_codec(
    scales: dict[str, Scale],
    channels: int,
    vae: Autoencoder | None,
    train: Split,
    whitening: float,
    like: Checkpoint | None = None,
) -> Codec:
    """A codec whose latents have a mean variance of 1, after each channel is divided by its deviation ** whitening.

    If it is to be `like` another run's, it keeps that one's centre and scale.
    """
    if like:
        return Codec(scales, channels, like["codec"]["mean"], like["codec"]["std"], vae)
    codec = Codec(scales, channels, torch.tensor(0.0), torch.tensor(1.0), vae)
    if vae is None:
        return codec
    found = []
    for side, images in train.items():
        batches = affordable(images, STATISTICS_FROM).batches(devices.batch_size(images.shape))
        x = torch.cat([encode_for_training(codec, batch.pixels(), side).cpu() for batch in batches])
        found.append(x.movedim(1, 3)[~x[:, 0].isnan()])  # (positions, C)
    std, mean = torch.std_mean(torch.cat(found), dim=0)
    std = std.clamp(min=LEAST_STD)
    divisor = std**whitening * (std ** (1 - whitening)).square().mean().sqrt()
    return replace(codec, mean=mean[:, None, None], std=divisor[:, None, None])


def encode_all(codec: Codec, images: Images, side: str, flips: bool = False) -> Tensor:
    """A side's latents (turns, N, C, H, W), from the cache if a run has made them."""
    turns = views.TURNS if flips and codec.vae else 1

    def encoded() -> Iterator[Tensor]:
        with tqdm(desc="encoding", total=turns * len(images), unit="image", delay=2, mininterval=1, leave=False) as bar:
            for turn, batch in product(range(turns), images.batches(devices.batch_size(images.shape))):
                yield encode_for_training(codec, views.turned(batch.pixels(), turn), side)
                bar.update(len(batch))

    key = storage.digest(side, codec.state(), codec.vae and codec.vae.state_dict(), turns, images.fingerprint())
    shape = (turns, len(images), *encode(codec, images.first(1).pixels(), side).shape[1:])
    return devices.resident(storage.cached_array("latents", key, shape, encoded()))


def encode_patches(codec: Codec, patches: Patches, side: str, cells: Tensor, view: View) -> Tensor:
    """The `take` of patches, which are cut and encoded anew each time."""
    size = devices.batch_size((codec.channels, patches.side, patches.side))
    parts = zip(cells.split(size), view.places.split(size), strict=True)
    return torch.cat([encode_for_training(codec, views.turned(patches.pixels(*p), view.turn), side) for p in parts])


def encode_split(codec: Codec, split: Split, classes: Sequence[str], flips: bool = False) -> tuple[Latents, Latents]:
    """The latents of a split's sources and of its targets, with their labels and groups."""
    groups = sorted({"", *split["source"].groups.values(), *split["target"].groups.values()})
    number = {group: i for i, group in enumerate(groups)}

    def encode_side(side: str) -> Latents:
        images, patches = split[side], split[side].patches
        if patches:
            take, whole, owners = partial(encode_patches, codec, patches, side), patches.images, patches.owners
        else:
            take, whole = partial(lookup, encode_all(codec, images, side, flips)), images
            owners = np.arange(len(images))
        x = encode_for_training(codec, affordable(images, CHECKED).pixels(), side)
        if codec.vae and x[:, 0].isfinite().float().mean() < LEAST_VALID:
            raise UserError(
                f"nearly every block of {codec.vae.factor} x {codec.vae.factor} {side} pixels has some no-data, and "
                "could not be learned from. Train on the pixels themselves, with --vae none."
            )
        own_groups = torch.tensor([number[whole.groups.get(name, "")] for name in whole.names])[owners]
        labels = class_labels.numbers(whole, classes)[owners]
        return Latents(take, tuple(x.shape[1:]), labels, own_groups, devices.send(codec.std))

    return encode_side("source"), encode_side("target")


def load_codec(state: CodecState, vae: Autoencoder | None) -> Codec:
    """The codec with a checkpoint's statistics and that autoencoder."""
    scales = {side: Scale(**scale) for side, scale in state["scales"].items()}
    return Codec(scales, state["channels"], state["mean"], state["std"], vae)
