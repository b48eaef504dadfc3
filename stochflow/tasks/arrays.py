"""The arrays of stochflow.fit. They are listed as if they were the files of a folder, and then split like those."""

from dataclasses import replace
from datetime import date
from typing import Any, NamedTuple

from stochflow import UserError
from stochflow.config import Config
from stochflow.data import Dataset, Item, Recipe
from stochflow.data.arrays import items_of
from stochflow.tasks import split_rules


class Arrays(NamedTuple):
    sources: Any
    targets: Any
    labels: Any = None  # a class for each target
    groups: Any = None  # (a value for each source, a value for each target)
    channels_first: bool | None = None
    temporary: bool = False  # whether the run's folder goes when training ends


def load(config: Config, arrays: Arrays) -> Dataset:
    sources = items_of(arrays.sources, "sources", arrays.channels_first)
    targets = items_of(arrays.targets, "targets", arrays.channels_first)
    if config.paired and len(sources) != len(targets):
        raise UserError(f"pairs need arrays of one length, and these have {len(sources)} and {len(targets)} images.")
    if arrays.groups is not None:
        sources, targets = in_groups(sources, targets, arrays.groups, config.coupling == "grouped")
    elif config.coupling == "grouped":
        raise UserError("the grouped coupling needs groups=(a value for each source, a value for each target).")
    if arrays.labels is not None:
        labels = names_for(targets, arrays.labels, "labels")
        targets = [replace(x, name=f"class/{x.name}", label=label) for x, label in zip(targets, labels, strict=True)]
    if config.paired:
        targets = [replace(target, name=source.name) for source, target in zip(sources, targets, strict=True)]
    given = {"train": {"source": sources, "target": targets}, "val": {}, "test": {}}
    return split_rules.split(given, {"source": Recipe(), "target": Recipe()}, config)


def names_for(items: list[Item], values: Any, argument: str) -> list[str]:
    """A name for each item, from a list, array or tensor of names or numbers."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range) or len(values) != len(items):
        raise UserError(f"{argument} needs a list or an array, with a value for each of its {len(items)} images.")
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for i, value in enumerate(values):
        if not isinstance(value, str | int | float | date) or value == "" or value != value:
            raise UserError(f"{argument} has {value!r} for image {i}, where a name or a number is needed.")
    return [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values]


def in_groups(sources: list[Item], targets: list[Item], groups: Any, coupled: bool) -> list[list[Item]]:
    """The items in a numbered subfolder for each group, since splits keep those whole. Its own name is never stored."""
    if not isinstance(groups, list | tuple) or len(groups) != 2:
        raise UserError("groups needs two lists: one with a value for each source, and one for each target.")
    names = names_for(sources, groups[0], "groups[0]"), names_for(targets, groups[1], "groups[1]")
    folders = {name: f"group{i}" for i, name in enumerate(sorted({*names[0], *names[1]}))}
    return [
        [
            replace(item, name=f"{folders[name]}/{item.name}", group=name if coupled else "")
            for item, name in zip(items, own, strict=True)
        ]
        for items, own in zip((sources, targets), names, strict=True)
    ]
