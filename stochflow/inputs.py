"""New images for a trained run, from --input or from a NumPy array: checked against its sources, and prepared alike."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from stochflow import formats, survey, transforms
from stochflow.cli import UserError, note
from stochflow.config import nodata_codes
from stochflow.data import Domain, Images
from stochflow.image_sets import as_images
from stochflow.survey import Entry

MAX_ASPECT = 32  # attention's cost grows with the square of an image's length


def from_files(path: Path, domain: Domain, nodata: tuple[float, ...] | None = None) -> list[Images]:
    """The images of a file or folder, as one set for each shape. `nodata` replaces the run's own codes."""
    sets = prepare(survey.entries_at(path), with_nodata(domain, nodata))
    note(f"Each image is translated whole, with its shorter side at the run's {domain.shape[-1]} px.")
    return sets


def from_array(array: np.ndarray, domain: Domain, nodata: object = None) -> tuple[Images, list[str]]:
    """The distinct images of an array (H, W), (H, W, C) or (N, H, W, C), and the name of each of its N.

    They are named after their pixels, so that an image's noise does not depend on what comes with it.
    """
    if not isinstance(array, np.ndarray):
        raise UserError(f"a flow takes a NumPy array, not a {type(array).__name__}. stochflow.read_image reads a file.")
    if array.ndim not in (2, 3, 4) or not array.size:
        raise UserError(f"the array's shape is {array.shape}, where (H, W), (H, W, C) or (N, H, W, C) is needed.")
    stack, name = array if array.ndim == 4 else np.ma.atleast_3d(array)[None], f"the array of {array.shape}"
    try:
        formats.check_size(*stack.shape[1:])
        codes = None if nodata is None else nodata_codes(",".join(map(str, np.ravel(np.asarray(nodata)))))
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None

    def read(image: np.ndarray) -> transforms.Loaded:
        pixels, dtype = transforms.to_tensor(formats.as_numbers(image, name))
        # Integers cannot hold NaN, so read_image gives such a file's no-data as floats.
        was_integer = stack_has_nan and pixels.nan_to_num().frac().eq(0).all()
        return pixels, np.dtype(domain.recipe.file_dtype or domain.dtype) if was_integer else dtype

    stack_has_nan = stack.dtype.kind == "f" and np.isnan(stack).any()
    (images,) = prepare(
        [Entry(str(i), (Path(name),), partial(read, x)) for i, x in enumerate(stack)], with_nodata(domain, codes)
    )
    names = [images.digests[index] for index in images.names]
    index = dict(zip(names, images.names, strict=True))
    return replace(images, names=list(index), read=lambda digest: images.read(index[digest])), names


def prepare(entries: Sequence[Entry], domain: Domain) -> list[Images]:
    """The entries uncropped, at the domain's scale and with its kind of pixels, as one set for each shape."""
    (channels, size, _), recipe, by_shape = domain.shape, domain.recipe, defaultdict(list)
    found = list(zip(entries, survey.examine_all([(entry, recipe) for entry in entries]), strict=True))
    survey.require_alike(found, channels, recipe.file_dtype or domain.dtype, "the run's source")
    strips = [entry.files[0] for entry, f in found if max(f.height, f.width) > MAX_ASPECT * min(f.height, f.width)]
    survey.refuse([f"{file}: one side is over {MAX_ASPECT} times the other; cut it into pieces" for file in strips])
    for entry, f in found:
        shape = (size, size) if recipe.squash else transforms.resized_shape((f.height, f.width), size)
        by_shape[shape].append((entry, f))
    resize = transforms.resize
    sets = [as_images(x, partial(resize, size=shape), channels, domain.dtype, recipe) for shape, x in by_shape.items()]
    require_same_units(found, sets, domain)
    return sets


def with_nodata(domain: Domain, codes: tuple[float, ...] | None) -> Domain:
    """The domain with those no-data codes in place of its own, if any are given."""
    return domain if codes is None else replace(domain, recipe=replace(domain.recipe, nodata=codes))


def require_same_units(found: Sequence[tuple[Entry, survey.Facts]], sets: Sequence[Images], domain: Domain) -> None:
    """Refuse inputs with an untagged code for no-data, or in other units than the run's. 8 bits have only one."""
    if domain.dtype != "uint8":
        survey.require_tagged(found, domain.recipe, domain.shape[0], domain.black_white)
        survey.refuse([problem for images in sets for problem in other_units(images, domain)])


def other_units(images: Images, domain: Domain) -> Iterator[str]:
    """A complaint about each image whose values plainly lie outside what the run has seen."""
    black, white = domain.black_white.flatten(1)  # nearly all of the training values lie between them
    width = white - black
    for name in images.names:
        x = images.read(name).flatten(1)
        low, high = x.nan_to_num(math.inf).amin(dim=1), x.nan_to_num(-math.inf).amax(dim=1)
        median = x.nanmedian(dim=1).values
        typical_deviation = (x - median[:, None]).abs().nanmedian(dim=1).values
        strange = (high > low) & (  # a blank image is in no units
            (high < black) | (low > white) | ((median - (black + white) / 2).abs() > width)  # shifted
            | (typical_deviation > 10 * width)  # stretched
            | ((low >= -1) & (high <= 1) & (width > 100))  # scaled to 1, for a run in counts
            | ((low >= 0) & (black + white < 0) & (typical_deviation < width / 50))  # linear, for a run in decibels
        )  # fmt: skip
        for band in torch.where(strange)[0][:1]:
            yield (
                f"{images.files[name][0]}: band {band} runs from {low[band]:.4g} to {high[band]:.4g}, and the run has "
                f"seen {black[band]:.4g} to {white[band]:.4g}. Convert it to the units of the training images."
            )
