"""How good are a segmenter's masks, or a classifier's labels? All scores are in percent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

IGNORED = -1  # a pixel whose true class is not known


def confusion(truth: Tensor, logits: Tensor) -> Tensor:
    """(K, K): how many pixels of each true class (rows) were given each class (columns)."""
    k, known = logits.shape[1], truth != IGNORED
    return (k * truth[known] + logits.argmax(dim=1)[known]).bincount(minlength=k * k).reshape(k, k)


def percent(x: Tensor) -> float | None:
    return None if x.isnan() else 100 * float(x)


def segmentation(counts: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """From the whole split's confusion matrix. A class whose score would be 0 / 0 stays out of the mean."""
    right, true, predicted = counts.diag().double(), counts.sum(dim=1), counts.sum(dim=0)
    iou, accuracy = right / (true + predicted - right), right / true
    by_class = {name: {"iou": percent(iou[k]), "acc": percent(accuracy[k])} for k, name in enumerate(classes)}
    return {"miou": percent(iou.nanmean()), "macc": percent(accuracy.nanmean()), "classes": by_class}


def average_precision(truth: Tensor, logits: Tensor) -> Tensor:
    """For each true case, the share of true ones among all that score at least as high; then the mean of those."""

    def at_least_as_high(among: Tensor) -> Tensor:
        return len(among) - torch.searchsorted(among.sort().values, logits[truth])

    return (at_least_as_high(logits[truth]).double() / at_least_as_high(logits)).mean()


def f1(truth: Tensor, logits: Tensor) -> Tensor:
    """A label is given if its probability is above one half."""
    return 2 * (truth & (logits > 0)).sum().double() / (truth.sum() + (logits > 0).sum())


def classification(truth: Tensor, logits: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """Both are (N, K). Micro pools all the labels; macro averages over the classes."""
    scores: dict[str, Any] = {"classes": {name: {} for name in classes}}
    for key, score in [("ap", average_precision), ("f1", f1)]:
        each = torch.stack([score(*column) for column in zip(truth.T, logits.T, strict=True)])
        scores |= {
            f"{key}_micro": percent(score(truth.flatten(), logits.flatten())),
            f"{key}_macro": percent(each.nanmean()),
        }
        for name, value in zip(classes, each, strict=True):
            scores["classes"][name][key] = percent(value)
    return scores
