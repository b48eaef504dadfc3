"""Held-out images that were also trained on, and would flatter every score: exact copies, and recompressed ones."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from stochflow import storage
from stochflow.cli import note
from stochflow.data import Dataset, Images
from stochflow.transforms import centre_square

SIDE = 32  # images are compared in gray, at this many pixels a side or fewer
NEIGHBOURS = 4  # a copy is much nearer to its original than to the last of this many nearest images
LUMA = torch.tensor([0.299, 0.587, 0.114])[:, None, None]


def mark_duplicates(dataset: Dataset) -> None:
    """Tell each held-out set which of its images are duplicates. In pairs, a duplicate's partner is one too."""
    trained = {images.digests[name] for images in dataset["train"].values() for name in images.names}
    copies = {side: trained | near_copies(dataset, side) for side in dataset["train"]}
    for name in ("val", "test"):
        split = dataset[name]
        found = {  # strips are other regions of the training images themselves
            side: [n for n in x.names if not x.strips and x.digests[n] in copies.get(side, trained)]
            for side, x in split.items()
        }
        for side, x in split.items():
            if found[side]:
                note(
                    f"{len(found[side])} of the {len(x)} {name} {side} images duplicate a training image "
                    f"(such as {found[side][0]}), and will be left out of scores."
                )
            duplicates = sorted({*found["source"], *found["target"]}) if x.paired else found[side]
            split[side] = replace(x, duplicates=tuple(duplicates))


def near_copies(dataset: Dataset, side: str) -> set[str]:
    """The digests of a side's held-out images that are its training images saved again. The search is cached."""
    train, *held = (dataset[name][side] for name in ("train", "val", "test"))
    if not (held := [images for images in held if images.files and not images.strips]):
        return set()
    key = storage.digest([images.origin() for images in held], train.origin(), train.shape)
    return set(storage.cached("duplicates", key, partial(search, held, train)))


def search(held: list[Images], train: Images) -> list[str]:
    """Images that merely look alike have other neighbours about as near, and differ in their noise. A copy does not."""
    side, members = min(SIDE, *train.shape[1:]), [(images, name) for images in held for name in images.names]
    x = torch.cat([thumbnails(batch, side) for images in held for batch in images.batches()])
    distances, nearest, done = torch.empty(len(x), 0), torch.empty(len(x), 0, dtype=torch.long), 0
    for batch in train.batches():
        new = torch.cdist(x.flatten(1), thumbnails(batch, side).flatten(1))
        distances, best = torch.cat([distances, new], dim=1).topk(min(NEIGHBOURS, done + len(batch)), largest=False)
        nearest = torch.cat([nearest, torch.arange(done, done + len(batch)).expand(len(x), -1)], dim=1).gather(1, best)
        done += len(batch)
    copies, ratios = [], distances[:, 0] / distances[:, -1]
    for i in torch.where(ratios < 0.5)[0].tolist():
        (images, name), original = members[i], train.take([int(nearest[i, 0])])
        (y,), lossy = thumbnails(original, side), images.is_lossy(name) or original.is_lossy(original.names[0])
        error = (x[i] - y).square().mean().sqrt() / y.std()
        same_noise = (detail(x[i]).sign() * detail(y).sign()).mean() > 0.35
        stands_out = ratios[i] < 0.25
        if error < 0.5 and ((same_noise and (lossy or stands_out)) or (lossy and stands_out and error < 0.15)):
            copies.append(images.digests[name])
    return copies


def thumbnails(images: Images, side: int) -> Tensor:
    """(N, 1, side, side) in float64, of the central squares. Colour is reduced to luma, which JPEG harms least."""

    def thumbnail(name: str) -> Tensor:
        x = centre_square(images.read(name))
        x = x[:, :: x.shape[1] // 1024 + 1, :: x.shape[1] // 1024 + 1]
        if x.sum().isnan():  # gaps of one shape must not pass for a likeness
            x = x.where(~x.isnan(), x.nanmean(dim=(1, 2), keepdim=True))
        x = (x * LUMA if len(x) == 3 else x).nansum(dim=0, keepdim=True)
        return F.adaptive_avg_pool2d(x, side).double()

    return torch.stack([thumbnail(name) for name in images.names])


def detail(x: Tensor) -> Tensor:
    """An image less its 3 x 3 blur."""
    return x - F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
