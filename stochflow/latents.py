"""Between images in their own units and the space in which the flow runs.

    pixels -> normalised by their domain's statistics -> autoencoder -> centred and scaled latents

The injected noises are measured against data of unit variance. But our autoencoders' channels range from the picture
itself to its faintest detail, and unit variance in each would give both the same weight, in the loss and in the noise.
So they are whitened halfway: divided by the root of their deviation, and then all by one number.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from stochflow import class_labels, devices, nodata, storage, views
from stochflow.checkpoints import CodecState
from stochflow.cli import UserError
from stochflow.data import Images, Split, in_memory
from stochflow.normalisation import Scale, denormalise, normalise
from stochflow.transforms import repeat_channels

LEAST_STD = 1e-3  # a channel that holds nothing but rounding errors must not be blown up
LEAST_VALID = 0.05  # share of a side's latent positions that must be free of no-data
STATISTICS_FROM = 256  # images a side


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

    def state(self) -> CodecState:
        """The statistics, as a checkpoint keeps them."""
        scales = {side: asdict(scale) for side, scale in self.scales.items()}
        return {"scales": scales, "channels": self.channels, "mean": self.mean, "std": self.std}


@dataclass(frozen=True)
class Latents:
    """One side's images as points of the flow's space."""

    x: Tensor  # (turns, N, C, H, W), on the GPU or mapped from the disk; NaN for no-data
    labels: Tensor  # (N,) numbers on the CPU, as are the groups
    groups: Tensor
    std: Tensor | float = 1.0  # the codec's, on the device

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> torch.Size:
        """(C, H, W) of one latent."""
        return self.x.shape[2:]

    def unwhitened(self, indices: Tensor) -> Tensor:
        """Those images' latents before whitening, with 0 for no-data. Our own keep the pixels' distances."""
        return self.take(indices).mul_(self.std).nan_to_num_()

    def take(self, indices: Tensor, turn: int = 0) -> Tensor:
        """Those images' latents on the device, under one of the eight flips and rotations."""
        # Pixels can be turned now. A mirrored latent is not the mirrored image's, so those were all encoded.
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


def decode_batch(codec: Codec, latents: Tensor, inputs: Images, dtype: str, side: str = "target") -> Images:
    """The latents that a batch of `inputs` was moved to, as that side's images with the inputs' names and no-data."""
    pixels = decode(codec, latents, inputs.shape[1:], side)
    return in_memory(pixels.masked_fill_(nodata.where_missing(inputs.pixels()), torch.nan), inputs.names, dtype)


def encode_for_training(codec: Codec, pixels: Tensor, side: str) -> Tensor:
    """A batch's latents, with NaN where its images have no data."""
    return nodata.mark_latents(encode(codec, pixels, side), pixels, codec.vae.factor if codec.vae else 1)


def fit_codec(
    scales: dict[str, Scale], channels: int, vae: Autoencoder | None, train: Split, whitening: float
) -> Codec:
    """A codec whose latents have a mean variance of 1, after each channel is divided by its deviation ** whitening."""
    codec = Codec(scales, channels, torch.tensor(0.0), torch.tensor(1.0), vae)
    if vae is None:
        return codec
    found = []
    for side, images in train.items():
        batches = images.spread(STATISTICS_FROM).batches(devices.batch_size(images.shape))
        x = torch.cat([encode_for_training(codec, batch.pixels(), side).cpu() for batch in batches])
        found.append(x.movedim(1, 3)[~x[:, 0].isnan()])  # (positions, C)
    std, mean = torch.std_mean(torch.cat(found), dim=0)
    std = std.clamp(min=LEAST_STD)
    divisor = std**whitening * (std ** (1 - whitening)).square().mean().sqrt()
    return replace(codec, mean=mean[:, None, None], std=divisor[:, None, None])


def encode_all(codec: Codec, split: Split, flips: bool = False) -> Tensor:
    """The latents (turns, N, C, H, W) of the sources and then the targets, from the cache if a run has made them."""
    sets = {side: split[side] for side in ("source", "target")}
    turns, count = views.TURNS if flips and codec.vae else 1, sum(map(len, sets.values()))

    def encoded() -> Iterator[Tensor]:
        with tqdm(desc="encoding", total=turns * count, unit="image", delay=2, mininterval=1, leave=False) as bar:
            for turn, (side, images) in product(range(turns), sets.items()):
                for batch in images.batches(devices.batch_size(images.shape)):
                    yield encode_for_training(codec, views.turned(batch.pixels(), turn), side)
                    bar.update(len(batch))

    weights = codec.vae.state_dict() if codec.vae else None
    key = storage.digest(
        "NaN for no-data", codec.state(), weights, turns, [images.fingerprint() for images in sets.values()]
    )
    shape = (turns, count, *encode(codec, sets["target"].first(1).pixels(), "target").shape[1:])
    return devices.resident(storage.cached_array("latents", key, shape, encoded()))


def encode_split(codec: Codec, split: Split, classes: Sequence[str], flips: bool = False) -> tuple[Latents, Latents]:
    """The latents of a split's sources and of its targets, with their labels and groups."""
    sources, targets = split["source"], split["target"]
    x0, x1 = encode_all(codec, split, flips).split([len(sources), len(targets)], dim=1)
    for side, x in (("source", x0), ("target", x1)):
        if codec.vae and x[0, :: len(x[0]) // STATISTICS_FROM + 1, 0].isfinite().float().mean() < LEAST_VALID:
            raise UserError(
                f"nearly every block of {codec.vae.factor} x {codec.vae.factor} {side} pixels has some no-data, and "
                "could not be learned from. Train on the pixels themselves, with --vae none."
            )
    number = {group: i for i, group in enumerate(sorted({"", *sources.groups.values(), *targets.groups.values()}))}

    def describe(x: Tensor, images: Images) -> Latents:
        groups = torch.tensor([number[images.groups.get(name, "")] for name in images.names])
        return Latents(x, class_labels.numbers(images, classes), groups, devices.send(codec.std))

    return describe(x0, sources), describe(x1, targets)


def load_codec(state: CodecState, vae: Autoencoder | None) -> Codec:
    """The codec with a checkpoint's statistics and that autoencoder."""
    scales = {side: Scale(**scale) for side, scale in state["scales"].items()}
    return Codec(scales, state["channels"], state["mean"], state["std"], vae)
