"""New images for a trained run, from --input or from a NumPy array: checked against its sources, and prepared alike."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from stochflow import formats, survey, transforms, units
from stochflow.cli import UserError, note
from stochflow.config import nodata_codes
from stochflow.data import Domain, Images
from stochflow.image_sets import as_images
from stochflow.survey import Entry

MAX_ASPECT = 32  # attention's cost grows with the square of an image's length


def from_files(path: Path, domain: Domain, nodata: str | None = None, any_units: bool = False) -> list[Images]:
    """The images of a file or folder, as one set for each shape. The last two arguments are sample.py's flags."""
    sets = prepare(survey.entries_at(path), with_nodata(domain, nodata), any_units)
    note(f"Each image is translated whole, with its shorter side at the run's {domain.shape[-1]} px.")
    return sets


def from_array(array: np.ndarray, domain: Domain, nodata: object, any_units: bool) -> tuple[Images, list[str]]:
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
        domain = with_nodata(domain, None if nodata is None else ",".join(map(str, np.ravel(np.asarray(nodata)))))
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None
    has_nan = stack.dtype.kind == "f" and np.isnan(stack).any()

    def read(image: np.ndarray) -> transforms.Loaded:
        pixels, dtype = transforms.to_tensor(formats.as_numbers(image, name))
        was_integer = has_nan and pixels.nan_to_num().frac().eq(0).all()  # read_image makes floats of one with no-data
        return pixels, np.dtype(domain.recipe.file_dtype or domain.dtype) if was_integer else dtype

    entries = [Entry(str(i), (Path(name),), partial(read, image)) for i, image in enumerate(stack)]
    (images,) = prepare(entries, domain, any_units)
    names = [images.digests[index] for index in images.names]
    index = dict(zip(names, images.names, strict=True))
    return replace(images, names=list(index), read=lambda digest: images.read(index[digest])), names


def with_nodata(domain: Domain, nodata: str | None) -> Domain:
    """The domain with the codes of that --nodata in place of its own, if it gives any."""
    codes = nodata_codes(nodata, "source")
    return domain if codes is None else replace(domain, recipe=replace(domain.recipe, nodata=codes))


def prepare(entries: Sequence[Entry], domain: Domain, any_units: bool) -> list[Images]:
    """The entries uncropped, at the domain's scale and with its kind of pixels, as one set for each shape."""
    (channels, size, _), recipe, by_shape = domain.shape, domain.recipe, defaultdict(list)
    found = list(zip(entries, survey.examine_all([(entry, recipe) for entry in entries]), strict=True))
    survey.require_alike(found, channels, recipe.file_dtype or domain.dtype, "the run's source")
    survey.require_tagged(found, recipe, channels, domain.black_white)
    strips = [entry.files[0] for entry, f in found if max(f.height, f.width) > MAX_ASPECT * min(f.height, f.width)]
    survey.refuse([f"{file}: one side is over {MAX_ASPECT} times the other; cut it into pieces" for file in strips])
    for entry, f in found:
        shape = (size, size) if recipe.squash else transforms.resized_shape((f.height, f.width), size)
        by_shape[shape].append((entry, f))
    resize = transforms.resize
    sets = [as_images(x, partial(resize, size=shape), channels, domain.dtype, recipe) for shape, x in by_shape.items()]
    if not any_units:
        units.require_same(((x.files[name][0], x.read(name)) for x in sets for name in x.names), domain)
    return sets
