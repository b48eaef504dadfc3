"""Which class each source is to become."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stochflow import UserError
from stochflow.data import ImageSet, Split
from stochflow.hashing import seed_from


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


def assign(sources: ImageSet, counts: Mapping[str, int], chosen: str | None, seed: int) -> ImageSet:
    """Label each source with the class to become: the chosen one, or one at random in the targets' `counts`.

    The slices of a stack all get the same.
    """
    names = list(dict.fromkeys(item.stack or item.name for item in sources))
    labels = dict.fromkeys(names, chosen) if chosen else in_proportion(names, counts, seed)
    return sources.of(replace(item, label=labels.get(item.stack or item.name, "")) for item in sources)


def assign_to_split(split: Split, chosen: str | None, seed: int) -> ImageSet:
    """A split's sources, each labelled with the class to become. One that has a partner gets its partner's."""
    sources, targets = split["source"], split["target"]
    if targets.paired:
        return sources.of(replace(source, label=target.label) for source, target in zip(sources, targets, strict=True))
    return assign(sources, targets.class_counts(), chosen, seed)
