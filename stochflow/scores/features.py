"""Inception and LPIPS with their weights, as functions of images that may have any number of bands and no-data."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from stochflow import UserError, devices, storage
from stochflow.cli import note
from stochflow.data import ImageSet, transforms
from stochflow.hashing import digest
from stochflow.pixels import where_missing
from stochflow.pretrained import weights
from stochflow.pretrained.inception import Inception, fold_norms
from stochflow.pretrained.lpips import LPIPS

FEATURES_VERSION = "every band"  # change it with `as_rgb`, so that cached features are made again


def as_rgb(x: Tensor) -> Tensor:
    """Images as the pretrained networks take them: on the device, clipped, no-data black, 3 bands at a time."""
    return transforms.rgb_panels(x.clamp(-1, 1).nan_to_num(-1)).flatten(0, 1).to(devices.pick())


def feature_extractor(inception: str) -> Callable[[ImageSet], Tensor]:
    """A function from images in [-1, 1] to features: 2,048 for each three bands. It remembers the sets that it saw."""
    network, device = Inception(standard=inception == "standard"), devices.pick()
    network.load_state_dict(weights.inception(inception))
    identity = digest(network.state_dict())
    devices.place(fold_norms(network))

    @torch.no_grad()
    def compute(images: ImageSet) -> Tensor:
        features, size = [], 4 if device.type == "cpu" else 64
        for batch in tqdm(images.batches(size), "Inception", math.ceil(len(images) / size), leave=False, unit="batch"):
            features.append(network(as_rgb(batch.pixels())).view(len(batch), -1).cpu())
        return torch.cat(features)

    def features(images: ImageSet) -> Tensor:
        content = [digest(batch.pixels()) for batch in images.batches()]
        return storage.cached("features", digest(content, identity, FEATURES_VERSION), lambda: compute(images))

    return features


def lpips_function() -> Callable[[Tensor, Tensor], Tensor] | None:
    """LPIPS between two batches of images in [-1, 1], or None if its weights cannot be had."""
    network = LPIPS()
    try:
        network.load_state_dict(weights.lpips())
    except UserError as error:
        note(f"LPIPS is left out: {error}")
        return None
    devices.place(network)

    def lpips(x: Tensor, y: Tensor) -> Tensor:
        gaps = where_missing(x + y)  # black in both, so that they add next to nothing to the mean
        distances = network(*(as_rgb(z.masked_fill(gaps, torch.nan)) for z in (x, y))).view(len(x), -1).mean(dim=1)
        return distances.cpu().where(~gaps.flatten(1).all(dim=1), torch.nan) / (~gaps).float().mean(dim=(1, 2, 3))

    return lpips
