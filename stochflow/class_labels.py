"""Classes: their names, the numbers that the network knows them by, and which class each source is to become."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stochflow import UserError
from stochflow.data import Images, Split
from stochflow.storage import seed_from


def numbers(images: Images, classes: Sequence[str]) -> Tensor:
    """Each image's label for the network: its class's place among `classes`, counted from 1, or 0 for none."""
    number = {name: i for i, name in enumerate(classes, 1)}
    return torch.tensor([number.get(images.labels.get(name, ""), 0) for name in images.names])


def find_class(name: str | None, classes: Sequence[str]) -> str | None:
    """The run's class that the user means, in whatever letter case, or None if they named none."""
    if name is None:
        return None
    if not classes:
        raise UserError("--class needs a run that was trained with --classes.")
    for known in classes:
        if known.casefold() == str(name).strip().casefold():
            return known
    raise UserError(f"--class {name} is not one of the run's: {', '.join(classes)}.")


def in_proportion(names: Sequence[str], counts: Mapping[str, int], seed: int) -> dict[str, str]:
    """A class for each name, at random but in the proportions of `counts`, so that the two sets can be compared."""
    shares = {label: divmod(count * len(names), sum(counts.values())) for label, count in sorted(counts.items())}
    labels = [label for label, (whole, _) in shares.items() for _ in range(whole)]
    labels += sorted(shares, key=lambda label: -shares[label][1])  # what is left goes to the largest remainders
    return dict(zip(sorted(names, key=lambda name: seed_from(seed, "class", name)), labels, strict=False))


def assign(sources: Images, counts: Mapping[str, int], chosen: str | None, seed: int) -> Images:
    """Label each source with the class to become: the chosen one, or one at random in the targets' `counts`.

    The slices of a stack all get the same.
    """
    whole = {name: sources.stacks.get(name, name) for name in sources.names}
    names = list(dict.fromkeys(whole.values()))
    labels = dict.fromkeys(names, chosen) if chosen else in_proportion(names, counts, seed)
    return replace(sources, labels={name: labels[own] for name, own in whole.items() if own in labels})


def assign_to_split(split: Split, chosen: str | None, seed: int) -> Images:
    """A split's sources, each labelled with the class to become. One that has a partner gets its partner's."""
    if split["target"].paired:
        return replace(split["source"], labels=split["target"].labels)
    return assign(split["source"], split["target"].class_counts(), chosen, seed)
