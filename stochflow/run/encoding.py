"""A split's images as the latents that training draws from: encoded once and cached, or anew for each batch."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from stochflow import UserError, devices, storage
from stochflow.data import ImageSet, Split, label_numbers
from stochflow.hashing import digest
from stochflow.latents import EXAMPLES, TURNS, Latents, View, lookup, mark_gaps, shifted, turned

LEAST_VALID = 0.05  # share of a side's latent positions that must be free of no-data
SAMPLE_VALUES = 2**25  # a sample of large images for statistics holds no more


class Codec(Protocol):
    """What the support needs of `vae.Codec`, which it does not import."""

    @property
    def vae(self) -> Any: ...
    @property
    def std(self) -> Tensor: ...
    @property
    def channels(self) -> int: ...
    @property
    def factor(self) -> int: ...
    def filter(self, pixels: Tensor, domain: str) -> Tensor: ...
    def normalise(self, pixels: Tensor, domain: str) -> Tensor: ...
    def compress(self, x: Tensor) -> Tensor: ...
    def encode(self, pixels: Tensor, domain: str) -> Tensor: ...
    def decode(self, latents: Tensor, inputs: Tensor, start: str, end: str) -> Tensor: ...
    def statistics(self) -> dict[str, Any]: ...


def encode_split(
    codec: Codec, split: Split, classes: Sequence[str], turns: bool = False, shifts: bool = False
) -> tuple[Latents, Latents]:
    """The latents of a split's sources and of its targets. Their `take` can apply a view's `turns` and `shifts`."""
    groups = sorted({"", *(item.group for side in ("source", "target") for item in split[side].whole)})
    group_number = {group: i for i, group in enumerate(groups)}

    def encode_side(side: str) -> Latents:
        images = split[side]
        if images.cells:
            take = partial(take_patches, codec, images, side)
        elif shifts:
            take = partial(take_shifted, codec, encode_all(codec, images, side, compress=False))
        else:
            take = partial(lookup, encode_all(codec, images, side, turns))
        x = encode_view(codec, images.spread(EXAMPLES, SAMPLE_VALUES).pixels(), side)
        if codec.vae and x[:, 0].isfinite().float().mean() < LEAST_VALID:
            raise UserError(
                f"nearly every block of {codec.factor} x {codec.factor} {side} pixels has some no-data, and "
                "could not be learned from. Train on the pixels themselves, with --vae none."
            )
        owners = torch.from_numpy(images.cells.owners) if images.cells else slice(None)
        labels = label_numbers(images.whole, classes)[owners]
        own_groups = torch.tensor([group_number[item.group] for item in images.whole])[owners]
        std = devices.send(codec.std)
        return Latents(take, tuple(x.shape[1:]), labels, own_groups, std, turns, shifts and not images.cells)

    return encode_side("source"), encode_side("target")


def encode_view(codec: Codec, pixels: Tensor, side: str, turn: int = 0, compress: bool = True) -> Tensor:
    """The latents of turned images, with NaN for no-data. Without `compress`, they stay normalised pixels.

    The filter comes before the turn, since a blur may have a direction.
    """
    pixels = turned(codec.filter(pixels, side), turn)
    x = codec.normalise(pixels, side)
    return mark_gaps(codec.compress(x), pixels, codec.factor) if compress else mark_gaps(x, pixels, 1)


def encode_all(codec: Codec, images: ImageSet, side: str, turns: bool = False, compress: bool = True) -> Tensor:
    """A side's latents (1 or TURNS, N, C, H, W), from the cache if a run has made them."""
    count = TURNS if turns and codec.vae else 1

    def encoded() -> Iterator[Tensor]:
        with tqdm(desc="encoding", total=count * len(images), unit="image", delay=2, mininterval=1, leave=False) as bar:
            for turn, batch in product(range(count), images.batches(devices.batch_size(images.shape))):
                yield encode_view(codec, batch.pixels(), side, turn, compress)
                bar.update(len(batch))

    key = digest(side, codec.statistics(), codec.vae and codec.vae.state_dict(), count, compress, images.fingerprint())
    shape = (count, len(images), *encode_view(codec, images.first(1).pixels(), side, 0, compress).shape[1:])
    return devices.resident(storage.cached_array("latents", key, shape, encoded()))


def take_patches(codec: Codec, images: ImageSet, side: str, cells: Tensor, view: View) -> Tensor:
    """The `take` of patches, which are cut and encoded anew each time."""
    size = devices.batch_size((codec.channels, *images.shape[1:]))
    parts = zip(cells.split(size), view.places.split(size), strict=True)
    return torch.cat([encode_view(codec, images.patches(*part), side, view.turn) for part in parts])


def take_shifted(codec: Codec, normalised: Tensor, indices: Tensor, view: View) -> Tensor:
    """The `take` of whole `normalised` images (1, N, C, H, W), which are shifted and encoded anew each time."""
    x = shifted(lookup(normalised, indices, view), view.shift)
    if x.is_cpu and not x.sum().isnan():  # a shortcut for the usual case. On a GPU, the question would cost a wait.
        return codec.compress(x)
    return mark_gaps(codec.compress(x.nan_to_num()), x, codec.factor)
