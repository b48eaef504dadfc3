"""Which images are trained on, and which are held out?

Every choice here follows from the names alone, never from --seed, so all runs on a dataset are judged on the same
images.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from stochflow import UserError
from stochflow.config import Config, nodata_codes
from stochflow.data import Dataset, Item, Listing, Recipe, Sides, descriptions
from stochflow.hashing import seed_from
from stochflow.tasks import assembly

HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 1024  # the second is the size of the paper's test sets

Unit = Callable[[str, Item], Hashable]  # (side, item) -> what must not lie in two splits, such as a patient


def alone(side: str, item: Item) -> Hashable:
    """The unit of unpaired images: each by itself."""
    return side, item.name


def by_name(_: str, item: Item) -> Hashable:
    """The unit of pairs: an image and its partner."""
    return item.name


def kind(item: Item) -> str:
    """An image's class or group. Training needs a target of every class, and a source of every group."""
    return item.label or item.group


def hold_out(sides: Sides, wanted: dict[str, Sequence[str]], unit: Unit = alone, uneven: bool = False) -> Listing:
    """Move a tenth of the items to each `wanted` split, for the sides that it lists. The rest are "train".

    If the units are `uneven`, as subfolders are, very large ones come last, and each class gets one where it can.
    """
    units: dict[Hashable, list[tuple[str, Item]]] = defaultdict(list)
    for side, items in sides.items():
        for item in items:
            units[unit(side, item)].append((side, item))
    quota = {side: held_out_count(len(items)) for side, items in sides.items()}
    left = Counter((side, kind(item)) for side, items in sides.items() for item in items)
    group_sizes = Counter(item.group for items in sides.values() for item in items)

    def overshoot(key: Hashable) -> float:
        """How many times a split's quota this unit would fill. Up to three times is as good as any other."""
        counts = Counter(side for side, _ in units[key])
        return max(3, *(count / quota[side] for side, count in counts.items()))

    def can_leave(key: Hashable, members: Counter[tuple[str, str]]) -> bool:
        """Whether training would still have both sides, and every class and group but one that leaves whole."""
        groups = Counter(item.group for _, item in units[key] if item.group)
        gone = {group for group, count in groups.items() if count == group_sizes[group]}
        after = left - members
        return {side for side, _ in after} == set(sides) and all(m in after or m[1] in gone for m in members)

    listing: Listing = {name: {side: [] for side in its_sides} for name, its_sides in wanted.items()}
    taken, order = set(), sorted(units, key=seed_from)
    for name, split in listing.items():
        lacking = {item.label for side in split for item in sides[side] if item.label and uneven}
        for key in sorted(order, key=overshoot) if uneven else order:
            short = {side for side in split if len(split[side]) < quota[side]}
            if not short and not lacking:
                break
            members = Counter((side, kind(item)) for side, item in units[key])
            if key not in taken and any(s in short or k in lacking for s, k in members) and can_leave(key, members):
                taken.add(key)
                left, lacking = left - members, lacking - {item.label for _, item in units[key]}
                for side, item in units[key]:
                    if side in split and len(split[side]) < HELD_OUT_MOST:  # any others stay unused
                        split[side].append(item)
        for side, items in split.items():
            if not items:
                cure = " and keep whole groups apart. Add more, or give --split-by image" if uneven else ""
                raise UserError(
                    f"too few {side} images ({len(sides[side])}) to hold some out for the {name} split{cure}."
                )
            items.sort(key=lambda item: item.name)
    return {"train": {s: [e for e in items if unit(s, e) not in taken] for s, items in sides.items()}} | listing


def held_out_count(n: int) -> int:
    return max(2 if n >= 8 else 1, min(int(HELD_OUT_SHARE * n), HELD_OUT_MOST))  # a score needs 2


def at_most(items: list[Item], count: int | None) -> list[Item]:
    """A seeded sample, in the order given. It has an image of every kind, and lies within each larger sample."""
    if count is None or count >= len(items):
        return items
    order = sorted(items, key=lambda item: seed_from("sample", item.name))
    one_of_each = {kind(item): item.name for item in reversed(order)}
    chosen = set(list(dict.fromkeys([*one_of_each.values(), *(item.name for item in order)]))[:count])
    return [item for item in items if item.name in chosen]


def finish(
    listing: Listing, config: Config, size: int | None, source: Recipe, target: Recipe, paired: bool = False
) -> Dataset:
    """What every task ends with: apply --max-train, --size and each side's bands, and check the files.

    `size` is the task's own, for its central squares; None keeps each image as it is.
    """
    for name, split in listing.items():
        for side, items in split.items():
            if not items:
                raise UserError(f"--data {config.data} has no {side} images in its {name} split.")
    train = {side: at_most(items, config.max_train) for side, items in listing["train"].items()}
    if paired:
        chosen = {item.name for item in train["target"]}
        train["source"] = [item for item in listing["train"]["source"] if item.name in chosen]
    listing = {"train": train, "val": listing["val"], "test": listing["test"]}
    recipes = {
        side: replace(
            recipe,
            bands=bands or recipe.bands,
            nodata=nodata_codes(config.nodata, side),
            own_resolution=not config.size,
            negative=bool(config.invert),
        )
        for side, recipe, bands in [("source", source, config.source_bands), ("target", target, config.target_bands)]
    }
    for side, recipe in recipes.items() if config.headers else ():
        descriptions.require_same_bands([item for split in listing.values() for item in split[side]], recipe)
    size = config.size or size
    return assembly.build_dataset(listing, size, recipes, paired, square=bool(size) and not config.patch)
