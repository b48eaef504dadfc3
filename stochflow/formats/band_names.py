"""The names of an image's bands, told apart from the placeholders that programs write in their stead."""

import re
from collections.abc import Sequence

from stochflow.formats.alpha import AlphaTag, Take, transparency
from stochflow.formats.headers import Header, check_size

# Such as "Band 1", "Channel:0:1", "ch2" or "3". Sentinel's "B1" and a wavelength such as "488" are real names.
PLACEHOLDER = re.compile(r"(band|channel|chan|ch|c|layer)[\W_\d]*|\d{0,2}|default|none|unknown|undefined|unnamed", re.I)


def real_names(names: Sequence[str], count: int) -> tuple[str, ...] | None:
    """The names without spaces around them, or None unless each of `count` bands has a real name of its own."""
    names = tuple(name.strip() for name in names)
    distinct = len(names) == len({name.lower() for name in names}) == count
    return names if distinct and not any(map(PLACEHOLDER.fullmatch, names)) else None


def with_band_names(header: Header, names: Sequence[str], alpha: AlphaTag | None, take: Take) -> Header:
    """The header with the names of the decoded bands, given those of the stored ones.

    Only its pixels tell whether a band that is tagged as alpha is dropped. They are read if the other bands have names.
    """
    if alpha is None:
        return header._replace(band_names=real_names(names, header.bands))
    others = [name for band, name in enumerate(names) if band != alpha.band]
    if len(others) == len(names) or not real_names(others, len(others)):
        return header
    check_size(header.height, header.width, 1)
    kept = names if transparency(take, alpha) is None else others
    return header._replace(bands=len(kept), band_names=real_names(kept, len(kept)))
