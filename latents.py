"""Between images in their own units and the space in which the flow runs.

    pixels -> normalised by their domain's statistics -> autoencoder -> standardised latents

The injected noises are measured against data of unit variance, which is why each latent channel is standardised.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import devices
import guidance
import views
from cli import UserError
from data import Images, Split, repeat_channels
from files import storage
from scales import Scale, denormalise, normalise
from tiny_vae import TinyAutoencoder
from vae import Autoencoder

LEAST_STD = 1e-3  # a channel that holds nothing but rounding errors must not be blown up to unit variance
STATISTICS_FROM = 256  # images a side


@dataclass(frozen=True)
class Codec:
    scales: dict[str, Scale]  # for "source" and "target"
    channels: int  # a side with fewer has its own repeated
    mean: Tensor  # of each channel of the latents
    std: Tensor
    vae: Autoencoder | TinyAutoencoder | None = None  # None: the flow runs on pixels


@dataclass(frozen=True)
class Latents:
    """One side's images as points of the flow's space."""

    x: Tensor  # (turns, N, C, H, W), on the GPU or mapped from the disk
    labels: Tensor  # (N,) numbers on the CPU, as are the groups
    groups: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor, turn: int = 0) -> Tensor:
        """Pixels can be turned now. A mirrored latent is not the mirrored image's, so those were all encoded."""
        stored, now = (turn, 0) if len(self.x) > 1 else (0, turn)
        return views.turned(devices.send(self.x[stored][devices.send(indices, self.x.device)]), now)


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


def make_codec(
    scales: dict[str, Scale], channels: int, vae: Autoencoder | TinyAutoencoder | None, train: Split
) -> Codec:
    """With an autoencoder, measure its latents over both sides."""
    codec = Codec(scales, channels, torch.tensor(0.0), torch.tensor(1.0), vae)
    if vae is None:
        return codec
    some = {side: x.spread(STATISTICS_FROM).batches(devices.batch_size(x.shape)) for side, x in train.items()}
    x = torch.cat([encode(codec, batch.pixels(), side).cpu() for side, batches in some.items() for batch in batches])
    std, mean = torch.std_mean(x, dim=(0, 2, 3))
    return replace(codec, mean=mean[:, None, None], std=std[:, None, None].clamp(min=LEAST_STD))


def encode_all(codec: Codec, split: Split, flips: bool = False) -> Tensor:
    """(turns, N, C, H, W): the sources, then the targets. Runs on the same images and autoencoder share the work."""
    sets = {side: split[side] for side in ("source", "target")}
    turns, count = views.TURNS if flips and codec.vae else 1, sum(map(len, sets.values()))

    def encoded() -> Iterator[Tensor]:
        with tqdm(desc="encoding", total=turns * count, unit="image", delay=2, mininterval=1, leave=False) as bar:
            for turn, (side, images) in product(range(turns), sets.items()):
                for batch in images.batches(devices.batch_size(images.shape)):
                    yield encode(codec, views.turned(batch.pixels(), turn), side)
                    bar.update(len(batch))

    weights = codec.vae.state_dict() if codec.vae else None
    key = storage.digest(to_plain(codec), weights, turns, [images.fingerprint() for images in sets.values()])
    shape = (turns, count, *encode(codec, sets["target"].first(1).pixels(), "target").shape[1:])
    return devices.resident(storage.cached_array("latents", key, shape, encoded()))


def encode_once(codec: Codec, split: Split, classes: Sequence[str], flips: bool = False) -> tuple[Latents, Latents]:
    """The sources and the targets."""
    sources, targets = split["source"], split["target"]
    x0, x1 = encode_all(codec, split, flips).split([len(sources), len(targets)], dim=1)
    number = {group: i for i, group in enumerate(sorted({"", *sources.groups.values(), *targets.groups.values()}))}

    def describe(x: Tensor, images: Images) -> Latents:
        groups = torch.tensor([number[images.groups.get(name, "")] for name in images.names])
        return Latents(x, guidance.numbers(images, classes), groups)

    return describe(x0, sources), describe(x1, targets)


def to_plain(codec: Codec) -> dict[str, Any]:
    scales = {side: asdict(scale) for side, scale in codec.scales.items()}
    return {"scales": scales, "channels": codec.channels, "mean": codec.mean, "std": codec.std}


def from_plain(plain: dict[str, Any], vae: Autoencoder | TinyAutoencoder | None) -> Codec:
    scales = {side: Scale(**scale) for side, scale in plain["scales"].items()}
    return Codec(scales, plain["channels"], plain["mean"], plain["std"], vae)
