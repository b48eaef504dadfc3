"""One flow for many kinds of target: tell the network which class to head for.

A label is a number, counted from 1. Training hides it a fifth of the time, so the same network also learns the field
towards all the targets together. Classifier-free guidance (Ho and Salimans 2022) then stretches the difference:

    v = v(no label) + w (v(label) - v(no label))

w = 1 is the plain conditional flow. A larger w gives outputs that are more typical of the class, and less varied.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from data import Images
from files.storage import seed_from
from interpolants import Model

NO_LABEL = 0
LABEL_DROPOUT = 0.2  # appendix D.3


def drop_labels(label: Tensor) -> Tensor:
    return label.masked_fill(torch.rand(len(label), device=label.device) < LABEL_DROPOUT, NO_LABEL)


def guided(model: Model, x: Tensor, t: Tensor, label: Tensor, w: float) -> tuple[Tensor, Tensor]:
    """v and eta under guidance w. The labelled and the unlabelled batch pass through the network together."""
    if w == 1:
        return model(x, t, label)
    v, eta = model(torch.cat([x, x]), t, torch.cat([torch.full_like(label, NO_LABEL), label]))
    n = len(x)
    return v[:n] + w * (v[n:] - v[:n]), eta[:n] + w * (eta[n:] - eta[:n])


def numbers(images: Images, classes: Sequence[str]) -> Tensor:
    number = {name: i for i, name in enumerate(classes, 1)}
    return torch.tensor([number.get(images.labels.get(name, ""), NO_LABEL) for name in images.names])


def in_proportion(names: Sequence[str], targets: Images, seed: int) -> dict[str, str]:
    """A class for each name, at random but in the targets' proportions, so that the two sets can be compared."""
    counts = Counter(targets.labels[name] for name in targets.names)
    shares = {label: divmod(count * len(names), len(targets)) for label, count in sorted(counts.items())}
    labels = [label for label, (whole, _) in shares.items() for _ in range(whole)]
    labels += sorted(shares, key=lambda label: -shares[label][1])  # what is left goes to the largest remainders
    return dict(zip(sorted(names, key=lambda name: seed_from(seed, "class", name)), labels, strict=False))


def aim(sources: list[Images], targets: Images, classes: Sequence[str], chosen: str | None, seed: int) -> list[Images]:
    """Give each source the class to become: the chosen one, its partner's, or one of the targets' at random."""
    if not classes:
        return sources
    names = [name for images in sources for name in images.names]
    if chosen:
        labels = dict.fromkeys(names, chosen)
    elif targets.paired and set(names) <= set(targets.names):
        labels = dict(targets.labels)
    else:
        labels = in_proportion(names, targets, seed)
    return [replace(images, labels=labels) for images in sources]
