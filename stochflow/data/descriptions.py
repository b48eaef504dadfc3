"""Comparing what files say of themselves: where their pixels lie, which way they face, and what their bands are.

A file that does not say is never refused. Training, --input and the Python calls all compare through this module.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError
from stochflow.cli import note
from stochflow.data import Domain, Item, Recipe
from stochflow.data.transforms import Loaded
from stochflow.formats.headers import Grid
from stochflow.latents import TURNS, turned

ALIKE = 1.1  # pixel sizes that differ by less than this factor are the same
SLACK = 0.55  # of a pixel. Tools disagree by half a pixel on whether coordinates name its centre or its corner.
LENGTHS = {"m": 1, "mm": 1e-3, "µm": 1e-6}
PLANES = {"LR": "sagittal", "PA": "coronal", "IS": "axial"}  # by the axis of the body that crosses them
OVERRIDE = "or add --any-units if the file is wrong"


# Where an image lies.


def grid_of(item: Item) -> Grid | None:
    return item.header.grid if item.header else None


def has_placeholder(item: Item) -> bool:
    """Whether a volume's grid is one that programs write when they are given none: nibabel's or ITK's identity."""
    if not (item.header and (grid := item.header.grid)):
        return False
    identity = np.array([(0, item.header.height - 1, 0), (0, -1, 0), (1, 0, 0)])
    return grid.system == "RAS" and any(np.array_equal(grid[1:4], sign * identity) for sign in (1, -1))


def corners(item: Item) -> Tensor:
    """(coordinates, 2, 2): where the four outer corners of an image with a grid lie. It turns as the image does."""
    assert item.header and item.header.grid
    grid = item.header.grid
    origin, down, right = (torch.tensor(x, dtype=torch.float64)[:, None, None] for x in grid[1:4])
    if grid.onward:
        origin = origin + item.index * torch.tensor(grid.onward, dtype=torch.float64)[:, None, None]
    rows, columns = (torch.tensor([-0.5, length - 0.5]) for length in (item.header.height, item.header.width))
    return origin + down * rows[:, None] + right * columns


def turn_onto(item: Item, reference: Item) -> int | None:
    """The turn that lays an image on a reference image, or None if none does. It is 0 if either has no grid."""
    own, other = grid_of(item), grid_of(reference)
    if not own or not other or len(own.origin) != len(other.origin):
        return 0
    if own.system and other.system and own.system != other.system:
        return None
    pixel = max(float(np.linalg.norm(step)) for step in (own.down, own.right, other.down, other.right))
    thickness = float(np.linalg.norm(other.onward or 0))
    axes = torch.nn.functional.normalize(torch.tensor([other.down, other.right], dtype=torch.float64), eps=0)
    ours, theirs = corners(item), corners(reference)
    for turn in range(TURNS):
        offsets = (turned(ours, turn) - theirs).flatten(1)
        within = axes @ offsets
        across = (offsets.square().sum(dim=0) - within.square().sum(dim=0)).clamp(min=0).sqrt()
        if within.abs().max() <= SLACK * pixel and across.max() <= (SLACK * thickness or pixel):
            return turn
    return None


def mismatch(item: Item, reference: Item) -> UserError:
    """The error for two images of one scene that do not lie on each other."""
    own, other = grid_of(item), grid_of(reference)
    assert own and other
    if own.system and other.system and own.system != other.system:
        cause = f"have different coordinate systems ({other.system[:40]} and {own.system[:40]})"
    elif facing(item) and facing(reference) and plane(facing(item)) != plane(facing(reference)):
        cause = f"are stored as {plane(facing(reference))} and as {plane(facing(item))} slices"
    else:
        distance = (corners(item).mean(dim=(1, 2)) - corners(reference).mean(dim=(1, 2))).norm()
        cause = (
            f"do not cover the same region (their centres are {distance / np.linalg.norm(other.right):.1f} px apart)"
        )
    return UserError(
        f"{reference.title} and {item.title} {cause}.\nReorient or resample one onto the other's grid. "
        "If their pixels are aligned and the coordinates are wrong, add --no-headers."
    )


def laid_on(reference: Item, item: Item, stack: Sequence[Item] = ()) -> tuple[Item, int]:
    """The partner that shows what the reference does, and its turn. A `stack` may hold its slices in reverse order."""
    for candidate in (item, *stack[len(stack) - 1 - item.index :][:1]):
        if (turn := turn_onto(candidate, reference)) is not None:
            return candidate, turn
    if (has_placeholder(item) or has_placeholder(reference)) and not is_mirrored(item, reference):
        return item, 0
    raise mismatch(item, reference)


def is_mirrored(item: Item, reference: Item) -> bool:
    """Whether two slices of a body are seen from opposite sides."""
    own, other = (np.cross(grid.down, grid.right) for grid in (grid_of(item), grid_of(reference)) if grid)
    return bool(own @ other < 0)


def turned_item(item: Item, turn: int) -> Item:
    """An image with a grid, and any mask, turned by one of the square's symmetries."""
    if not turn:
        return item
    assert item.header and item.header.grid

    def decode(*bands: Sequence[int] | None) -> Loaded:
        image, dtype = item.decode(*bands)
        return turned(image, turn), dtype

    def mask() -> Tensor:
        assert item.mask
        return turned(item.mask(), turn)

    header = item.header
    if turn % 2:
        pixel_size = header.pixel_size and header.pixel_size[::-1]
        header = header._replace(height=header.width, width=header.height, pixel_size=pixel_size)
    new = turned(corners(replace(item, index=0)), turn)
    down, right = (new[:, 1, 0] - new[:, 0, 0]) / header.height, (new[:, 0, 1] - new[:, 0, 0]) / header.width
    origin, down_step, right_step = (tuple(x.tolist()) for x in (new[:, 0, 0] + (down + right) / 2, down, right))
    grid = item.header.grid._replace(origin=origin, down=down_step, right=right_step)
    return replace(item, decode=decode, mask=item.mask and mask, header=header._replace(grid=grid))


# Which way a slice of a body faces.


def facing(item: Item) -> str:
    """Two letters for where in the body its rows and its columns run, such as "PR"; or none, if that is not known."""
    grid = grid_of(item)
    if not grid or grid.system != "RAS":
        return ""
    axes = [int(np.abs(step).argmax()) for step in (grid.down, grid.right)]
    return "".join(list(PLANES)[axis][step[axis] > 0] for axis, step in zip(axes, (grid.down, grid.right), strict=True))


def plane(letters: str) -> str:
    return next(name for axis, name in PLANES.items() if not set(axis) & set(letters))


def planes(facings: Sequence[str]) -> str:
    return " or ".join(sorted(set(map(plane, facings))))


def facings_of(items: Sequence[Item]) -> tuple[str, ...]:
    one_of_each_file = {item.files: item for item in items}
    return tuple(sorted(set(map(facing, one_of_each_file.values())) - {""}))


def require_trained_planes(held_out: Sequence[Item], training: Sequence[Item]) -> None:
    """Refuse held-out slices in a plane that no training image has."""
    if seen := facings_of(training):
        for item in {item.files: item for item in held_out}.values():
            if (letters := facing(item)) and plane(letters) not in map(plane, seen):
                raise UserError(
                    f"{item.title} has {plane(letters)} slices, and the training images are {planes(seen)}."
                )


def facing_like(targets: Sequence[Item], wanted: Sequence[str]) -> list[Item]:
    """Unpaired targets, turned to face one of the sources' ways. A flow would otherwise have to mirror each image."""
    own = facings_of(targets)
    if not wanted or not own:
        return list(targets)
    if not set(map(plane, own)) & set(map(plane, wanted)):
        raise UserError(
            f"the sources are {planes(wanted)} slices, and targets such as {targets[0].title} are {planes(own)}. "
            "Save both with their axes in one order."
        )
    examples = {letters: item for item in targets if (letters := facing(item)) and not has_placeholder(item)}
    turns = {
        letters: next((turn for turn in range(TURNS) if facing(turned_item(example, turn)) in wanted), 0)
        for letters, example in examples.items()
    }
    if any(turns.values()):
        note("Some targets are stored facing another way than the sources, and are turned to match them.")
    return [item if has_placeholder(item) else turned_item(item, turns.get(facing(item), 0)) for item in targets]


# What the bands are.


def band_names(item: Item, recipe: Recipe) -> tuple[str, ...]:
    """The names of the bands that the recipe picks, if the file has any."""
    names = item.header.band_names if item.header else None
    if not names or max(recipe.bands or [0]) >= len(names):
        return ()
    return tuple(names[band].strip().casefold() for band in recipe.bands or range(len(names)))


def is_other_count(own: int, usual: int) -> bool:
    return own != usual and {own, usual} != {1, 3}  # gray and RGB mix


def require_same_bands(items: Sequence[Item], recipe: Recipe) -> None:
    """Refuse training files whose bands are the same ones in another order, or are picked from another number."""
    examples = {(item.header.bands, band_names(item, recipe)): item for item in items if item.header}
    places: dict[str, tuple[int, Item]] = {}
    for (count, names), item in examples.items():
        (usual, usual_names), first = next(iter(examples.items()))
        if recipe.bands and is_other_count(count, usual) and not (names and names == usual_names):
            raise UserError(
                f"{first.title} has {usual} bands and {item.title} has {count}, so --bands may not pick the same ones "
                "in both. Save them alike."
            )
        for place, name in enumerate(names):
            other_place, other = places.setdefault(name, (place, item))
            if other_place != place:
                raise UserError(
                    f"{other.title} has the bands {', '.join(band_names(other, recipe))}, and {item.title} has "
                    f"{', '.join(names)}. Save them in one order."
                )


# What a run remembers of its files, and whether a new one agrees with that.


def describe(items: Sequence[Item], recipe: Recipe) -> Recipe:
    """The recipe, with what one side's files say of their pixels' size, their bands and the way that they face."""
    headers = [item.header for item in items if item.header]
    found: dict[str, Any] = {"facings": facings_of(items)}
    if sizes := [header.pixel_size for header in headers if header.pixel_size]:
        heights, widths = zip(*sizes, strict=True)
        found |= {"pixel_sizes": (min(heights), max(heights)), "pixel_widths": (min(widths), max(widths))}
    named = {item.title: names for item in items if (names := band_names(item, recipe))}
    usual, count = Counter(named.values()).most_common(1)[0] if named else ((), 0)
    if 2 * count > len(named):  # names that most files do not share are no names of bands
        found["band_names"] = usual
        if others := [title for title, names in named.items() if names != usual]:
            note(f"{len(others)} files do not have the usual bands, {', '.join(usual)}. Check {others[0]}.")
    if recipe.bands and headers:
        found["file_bands"] = headers[0].bands
    return replace(recipe, **found)


def require_like_training(item: Item, domain: Domain, resized: bool) -> None:
    """Refuse a new image whose bands, plane or pixel size differ from those of the run's training images."""
    recipe, names, letters = domain.recipe, band_names(item, domain.recipe), facing(item)
    if not item.header:
        return
    if names and recipe.band_names:
        if names != recipe.band_names:
            raise UserError(
                f"{item.title} has the bands {', '.join(names)}, and the run was trained on "
                f"{', '.join(recipe.band_names)}. Save it with those, in that order, {OVERRIDE}."
            )
    elif recipe.file_bands and is_other_count(item.header.bands, recipe.file_bands):
        raise UserError(
            f"{item.title} has {item.header.bands} bands, and the run picked its own from {recipe.file_bands}. "
            "Give it the same bands, or add --any-units if the picked ones are in the same places."
        )
    if letters and recipe.facings and letters not in recipe.facings and not has_placeholder(item):
        trained = f"{planes(recipe.facings)} ones that face {' or '.join(recipe.facings)}"
        raise UserError(
            f"{item.title} has {plane(letters)} slices that face {letters} (down, then right), and the run was trained "
            f"on {trained}. Save it with its axes like theirs, {OVERRIDE}."
        )
    require_same_pixels(item, recipe, resized)


def require_same_pixels(item: Item, recipe: Recipe, resized: bool) -> None:
    """Refuse a file whose pixels' height or width differs from the training images' by more than 10%.

    If it is to be `resized`, it is enough that the whole image covers as much as theirs did.
    """
    if not (item.header and item.header.pixel_size):
        return
    zooms = [1.0, min(item.header.height, item.header.width) / (recipe.file_side or 1)] if resized else [1.0]
    ranges = recipe.pixel_sizes, recipe.pixel_widths
    for own, seen in zip(item.header.pixel_size, ranges, strict=True):
        if seen and not any(seen[0] / ALIKE < own * zoom < seen[1] * ALIKE for zoom in zooms):
            ours = " by ".join(dict.fromkeys(map(spelled, item.header.pixel_size)))
            theirs = " by ".join(dict.fromkeys(" to ".join(dict.fromkeys(map(spelled, x))) for x in ranges if x))
            raise UserError(
                f"{item.title} has pixels of {ours}, and the run was trained on {theirs}. Resample it, {OVERRIDE}."
            )


def spelled(metres: float) -> str:
    unit, size = next(((unit, size) for unit, size in LENGTHS.items() if metres >= size / 10), ("nm", 1e-9))
    return f"{metres / size:.3g} {unit}"
