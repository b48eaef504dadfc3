"""Between images in their own units and the space in which the flow runs.

    pixels -> filtered, if sources -> normalised by their domain's statistics -> autoencoder -> centred, scaled latents

The injected noises are measured against data of unit variance. But our autoencoders' channels range from the picture
itself to its faintest detail, and unit variance in each would give both the same weight, in the loss and in the noise.
So they are whitened halfway: divided by the root of their deviation, and then all by one number.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from stochflow import UserError, class_labels, devices, filters, nodata, storage, views
from stochflow.checkpoints import Checkpoint, CodecState
from stochflow.data import Images, Patches, Split, in_memory
from stochflow.normalisation import Scale, denormalise, normalise, tails_of
from stochflow.transforms import repeat_channels
from stochflow.views import View

ZERO, ONE = torch.tensor(0.0), torch.tensor(1.0)
LEAST_STD = 1e-3  # a channel that holds nothing but rounding errors must not be blown up
LEAST_VALID = 0.05  # share of a side's latent positions that must be free of no-data
CHECKED = 32  # images a side, for that and other rough measures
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
    mean: Tensor = ZERO  # of each channel of the latents
    std: Tensor = ONE  # what each is divided by
    vae: Autoencoder | None = None  # None: the flow runs on pixels
    kernel: Tensor | None = None  # (C, K, K): the filter that makes the sources as sharp as the targets
    keeps_brightness: bool = False  # whether outputs get the mean of their inputs' domain, and not that of their own
    keeps_tails: bool = False  # whether an input's extreme values go around the flow, and are added to its output

    @property
    def factor(self) -> int:
        """The pixels in one position of the flow's space, along each side."""
        return self.vae.factor if self.vae else 1

    def state(self) -> CodecState:
        """The statistics, as a checkpoint keeps them."""
        scales = {side: asdict(scale) for side, scale in self.scales.items()}
        return {
            "scales": scales,
            "channels": self.channels,
            "mean": self.mean,
            "std": self.std,
            "kernel": self.kernel,
            "keeps_brightness": self.keeps_brightness,
            "keeps_tails": self.keeps_tails,
        }


@dataclass(frozen=True)
class Latents:
    """One side's images, or patches, as points of the flow's space."""

    take: Callable[[Tensor, View], Tensor]  # (indices, a view) -> those latents on the device, with NaN for no-data
    shape: tuple[int, ...]  # (C, H, W) of one
    labels: Tensor  # (N,) numbers on the CPU, as are the groups
    groups: Tensor
    std: Tensor | float = 1.0  # the codec's, on the device
    shifts: bool = False  # whether `take` applies a view's shift

    def __len__(self) -> int:
        return len(self.labels)

    def spread(self, count: int, size: int) -> "Latents":
        """At most that many, from all over the set, cut to `size` positions a side."""
        count = min(count, len(self))
        chosen = torch.arange(count) * len(self) // count

        def take(indices: Tensor, view: View) -> Tensor:
            return self.take(chosen[indices], view)[..., :size, :size]

        shape = (self.shape[0], size, size)
        return replace(self, take=take, shape=shape, labels=self.labels[chosen], groups=self.groups[chosen])

    def examples(self) -> Tensor:
        """A fixed batch from all over the set, with 0 for no-data."""
        few = self.spread(CHECKED, self.shape[-1])
        return few.take(torch.arange(len(few)), View(0, torch.full((len(few), 2), 0.5))).nan_to_num()

    def draw(self, count: int, flips: bool = False) -> Tensor:
        """A random batch, with 0 for no-data."""
        return self.take(torch.randint(len(self), (count,)), views.draw_view(count, flips)).nan_to_num()


def lookup(x: Tensor, indices: Tensor, view: View) -> Tensor:
    """The `take` of latents x (turns, N, C, H, W) that were encoded beforehand, on the GPU or mapped from the disk."""
    # Pixels can be turned now. A mirrored latent is not the mirrored image's, so those were all encoded.
    stored, now = (view.turn, 0) if len(x) > 1 else (0, view.turn)
    return views.turned(devices.send(x[stored][devices.send(indices, x.device)]), now)


def filtered(codec: Codec, pixels: Tensor, side: str) -> Tensor:
    """A batch of one side's images as the normalisation meets them: sources have passed the codec's filter."""
    pixels = pixels.to(devices.precise())
    return filters.convolve(pixels, codec.kernel) if side == "source" and codec.kernel is not None else pixels


def encode(codec: Codec, pixels: Tensor, side: str) -> Tensor:
    """A batch of one side's images, (B, C, H, W), to points of the flow's space on the device."""
    x = normalise(filtered(codec, pixels, side), codec.scales[side]).to(devices.pick())
    return encode_normalised(codec, repeat_channels(x, codec.channels))


@torch.no_grad()
def encode_normalised(codec: Codec, x: Tensor) -> Tensor:
    """The second half of `encode`: the autoencoder, and the latents' centre and scale."""
    if codec.vae is not None:
        with devices.mixed_precision():
            x = codec.vae.encode(x).float()
    return (x - devices.send(codec.mean)) / devices.send(codec.std)


@torch.no_grad()
def decode(
    codec: Codec, latents: Tensor, size: Sequence[int], side: str = "target", tails: Tensor | None = None
) -> Tensor:
    """Points of the flow's space to images of that height and width, in a side's units and channels, on the CPU."""
    if not latents.isfinite().all():
        raise UserError("the flow's output is not finite. Sample with more --steps, or train with a smaller --lr.")
    x, scale = latents * codec.std.to(latents.device) + codec.mean.to(latents.device), codec.scales[side]
    if codec.vae is not None:
        with devices.mixed_precision():
            x = codec.vae.decode(x)
    x = x.mean(dim=1, keepdim=True) if len(scale.mean) == 1 else x[:, : len(scale.mean)]  # undo the repetition
    pixels = denormalise(x[..., : size[0], : size[1]].to(devices.precise()), scale, tails).cpu()
    return filters.deconvolve(pixels, codec.kernel) if side == "source" and codec.kernel is not None else pixels


def decode_batch(
    codec: Codec, latents: Tensor, inputs: Images, dtype: str, side: str = "target", start: str = "source"
) -> Images:
    """The latents that `inputs` of the side `start` were moved to, as images with the inputs' names and no-data."""
    given = inputs.pixels()
    tails = tails_of(filtered(codec, given, start), codec.scales[start]) if codec.keeps_tails else None
    if codec.keeps_brightness:
        codec = replace(codec, scales={side: replace(codec.scales[side], mean=codec.scales[start].mean)})
    pixels = decode(codec, latents, inputs.shape[1:], side, tails)
    return in_memory(pixels.masked_fill_(nodata.where_missing(given), torch.nan), inputs.names, dtype)


def encode_for_training(codec: Codec, pixels: Tensor, side: str) -> Tensor:
    """A batch's latents, with NaN where its images have no data."""
    pixels = devices.send(pixels, devices.precise())
    return nodata.mark_latents(encode(codec, pixels, side), pixels, codec.factor)


def affordable(images: Images, most: int) -> Images:
    """That many images from all over a set, or fewer if they are large."""
    return images.spread(min(most, STATISTICS_VALUES // math.prod(images.shape) + 1))


def whitened(codec: Codec, train: Split, whitening: float, like: Checkpoint | None = None) -> Codec:
    """The codec with latents of mean variance 1, after each channel is divided by its deviation ** whitening.

    If it is to be `like` another run's, it keeps that one's centre and scale.
    """
    if like:
        return replace(codec, mean=like["codec"]["mean"], std=like["codec"]["std"])
    if codec.vae is None:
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


def encode_view(codec: Codec, pixels: Tensor, side: str, turn: int) -> Tensor:
    """`encode_for_training` of turned images. The filter comes before the turn, since a blur may have a direction."""
    pixels = filtered(codec, devices.send(pixels, devices.precise()), side)
    return encode_for_training(replace(codec, kernel=None), views.turned(pixels, turn), side)


def encode_all(codec: Codec, images: Images, side: str, turned: bool = False) -> Tensor:
    """A side's latents (turns, N, C, H, W), from the cache if a run has made them."""
    turns = views.TURNS if turned and codec.vae else 1

    def encoded() -> Iterator[Tensor]:
        with tqdm(desc="encoding", total=turns * len(images), unit="image", delay=2, mininterval=1, leave=False) as bar:
            for turn, batch in product(range(turns), images.batches(devices.batch_size(images.shape))):
                yield encode_view(codec, batch.pixels(), side, turn)
                bar.update(len(batch))

    key = storage.digest(side, codec.state(), codec.vae and codec.vae.state_dict(), turns, images.fingerprint())
    shape = (turns, len(images), *encode(codec, images.first(1).pixels(), side).shape[1:])
    return devices.resident(storage.cached_array("latents", key, shape, encoded()))


def encode_patches(codec: Codec, patches: Patches, side: str, cells: Tensor, view: View) -> Tensor:
    """The `take` of patches, which are cut and encoded anew each time."""
    size = devices.batch_size((codec.channels, patches.side, patches.side))
    parts = zip(cells.split(size), view.places.split(size), strict=True)
    return torch.cat([encode_view(codec, patches.pixels(*part), side, view.turn) for part in parts])


def encode_shifted(codec: Codec, normalised: Tensor, indices: Tensor, view: View) -> Tensor:
    """The `take` of whole `normalised` images (1, N, C, H, W), which are shifted and encoded anew each time."""
    x = views.shifted(lookup(normalised, indices, view), view.shift)
    if x.is_cpu and not x.sum().isnan():  # the usual case. A GPU would have to be waited for.
        return encode_normalised(codec, x)
    return nodata.mark_latents(encode_normalised(codec, x.nan_to_num()), x, codec.factor)


def encode_split(
    codec: Codec, split: Split, classes: Sequence[str], flips: bool = False, shifts: bool = False
) -> tuple[Latents, Latents]:
    """The latents of a split's sources and of its targets, with their labels and groups.

    With `flips`, their `take` can turn them. With `shifts` it can shift whole images too, and encodes at every call.
    """
    groups = sorted({"", *split["source"].groups.values(), *split["target"].groups.values()})
    number = {group: i for i, group in enumerate(groups)}

    def encode_side(side: str) -> Latents:
        images, patches = split[side], split[side].patches
        if patches:
            take, whole, owners = partial(encode_patches, codec, patches, side), patches.images, patches.owners
        else:
            if shifts:
                without_autoencoder = replace(codec, vae=None, mean=ZERO, std=ONE)
                take = partial(encode_shifted, codec, encode_all(without_autoencoder, images, side))
            else:
                take = partial(lookup, encode_all(codec, images, side, flips))
            whole, owners = images, np.arange(len(images))
        x = encode_for_training(codec, affordable(images, CHECKED).pixels(), side)
        if codec.vae and x[:, 0].isfinite().float().mean() < LEAST_VALID:
            raise UserError(
                f"nearly every block of {codec.vae.factor} x {codec.vae.factor} {side} pixels has some no-data, and "
                "could not be learned from. Train on the pixels themselves, with --vae none."
            )
        own_groups = torch.tensor([number[whole.groups.get(name, "")] for name in whole.names])[owners]
        labels = class_labels.numbers(whole, classes)[owners]
        return Latents(take, tuple(x.shape[1:]), labels, own_groups, devices.send(codec.std), shifts and not patches)

    return encode_side("source"), encode_side("target")


def load_codec(state: CodecState, vae: Autoencoder | None) -> Codec:
    """The codec with a checkpoint's statistics and that autoencoder."""
    scales = {side: Scale(**scale) for side, scale in state["scales"].items()}
    fields: dict[str, Any] = {**state, "scales": scales}
    return Codec(**fields, vae=vae)
