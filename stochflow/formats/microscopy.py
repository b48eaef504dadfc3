"""What ImageJ and OME say about a TIFF: its pixel size, channel names and calibration, and whether it is whole."""

import json
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from stochflow.formats import ome
from stochflow.formats.headers import pixel_size
from stochflow.formats.names import SUFFIXES

# In lower case. Inches are left out: ImageJ takes them from any picture's print resolution.
METRES = {"km": 1e3, "m": 1, "meter": 1, "cm": 1e-2, "mm": 1e-3, "nm": 1e-9, "pm": 1e-12, "å": 1e-10, "\\u00c5": 1e-10}
METRES |= dict.fromkeys(["um", "\u00b5m", "\u03bcm", "\\u00b5m", "micron", "microns", "micrometer"], 1e-6)
IMAGEJ_POLYNOMIALS, IMAGEJ_UNCALIBRATED = (0, 1, 2, 3), 20  # the numbers of its calibration functions
PER_CENTIMETRE = 3  # a value of TIFF's ResolutionUnit


def stated_pixel_size(file: Any) -> tuple[float, float] | None:
    """The height and width of a stored pixel in metres, if ImageJ's or OME's metadata gives them with a unit."""
    if file.series[0].kind == "ome":
        pixels = ome.pixels_element(file)
        sizes = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in "YX"]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "YX"]
    elif file.is_imagej and "XResolution" in file.pages.first.tags:
        sizes = [1 / per_unit if per_unit else 0 for per_unit in file.pages.first.resolution[::-1]]
        unit = file.imagej_metadata.get("unit")
        units = [file.imagej_metadata.get("yunit", unit), unit]
        if unit and file.pages.first.resolutionunit == PER_CENTIMETRE:  # Micro-Manager writes this beside unit=um
            units = ["cm", "cm"]
    else:
        return None
    return pixel_size(*(size * METRES.get(str(unit).lower(), 0) for size, unit in zip(sizes, units, strict=True)))


def channel_names(file: Any) -> list[str]:
    """What OME, Micro-Manager or ImageJ calls each channel, placeholders included. Empty if none of them says."""
    if file.series[0].kind in ("ome", "mmstack") and file.is_ome:
        return [channel.get("Name", "") for channel in ome.pixels_element(file).iterfind("{*}Channel")]
    metadata = file.imagej_metadata or {}
    try:
        return [str(name) for name in json.loads(metadata["Info"])["ChNames"]]  # Micro-Manager's summary
    except (KeyError, TypeError, ValueError):
        return imagej_channel_labels(metadata)


def imagej_channel_labels(metadata: dict[str, Any]) -> list[str]:
    """The labels of an ImageJ file's planes, if they depend on the channel alone and name no file or position."""
    count, labels = metadata.get("channels", 1), metadata.get("Labels")
    if count == 1 or not isinstance(labels, list):
        return []
    labels = [label.partition("\n")[0] for label in labels]  # further lines hold a plane's own metadata
    if any(label != labels[plane % count] for plane, label in enumerate(labels)):
        return []
    if any(re.match(r"c:\d", label) or Path(label).suffix.lower() in SUFFIXES for label in labels[:count]):
        return []  # Bio-Formats writes "c:1/3 - well7.czi", and ImageJ the name of the file that a plane came from
    return labels[:count]


def imagej_calibration(file: Any) -> list[float]:
    """The polynomial from an ImageJ file's stored integers to its measurements, lowest power first. Empty if none."""
    metadata = file.imagej_metadata or {}
    if metadata.get("cf", IMAGEJ_UNCALIBRATED) == IMAGEJ_UNCALIBRATED or file.series[0].dtype.kind == "f":
        return []
    if metadata["cf"] not in IMAGEJ_POLYNOMIALS:
        raise ValueError("its ImageJ calibration is no polynomial; apply it with Image > Type > 32-bit, and save again")
    return [float(metadata.get(f"c{power}", 0)) for power in range(metadata["cf"] + 2)]


def begins_elsewhere(file: Any) -> bool:
    """Does the file's image span several files, as OME's and Micro-Manager's may, with its first plane in another?"""
    series = file.series[0]
    return series.kind in ("ome", "mmstack") and series[0] is not None and series[0].parent is not file


def is_further_image(other: Any, main: Any) -> bool:
    """Is a file's later series an image of its own, and not a thumbnail, label, mask or overview of the first?"""
    if other.keyframe.is_reduced or other.keyframe.is_mask or ome.ASSOCIATED.fullmatch(other.name):
        return False
    if main.kind != "ome":
        return other.shape == main.shape
    smaller = other.keyframe.imagewidth < main.keyframe.imagewidth
    return not (smaller and main.is_pyramidal and not other.is_pyramidal)  # converters often leave them unnamed


def require_whole(file: Any) -> None:
    """Refuse a file that would otherwise be read in part, or with zeros for what is missing."""
    series = file.series[0]
    if file.is_imagej and not file.is_ome and series.kind != "imagej" and file.imagej_metadata.get("images", 1) > 1:
        raise ValueError("it has fewer images than its ImageJ header says; it may be truncated")
    if further := sum(is_further_image(other, series) for other in file.series[1:]):
        raise ValueError(f"it holds {further + 1} images; save each as a file")
    if series.kind == "ome" and any(page is None for page in series):
        named = {uuid.get("FileName") for uuid in ElementTree.fromstring(file.ome_metadata).iterfind(".//{*}UUID")}
        if absent := sorted(name for name in named if name and not Path(file.filehandle.dirname, name).exists()):
            raise ValueError(f"its companion file {absent[0]} is missing; put it in the same folder, under that name")
        raise ValueError("some of its planes are missing; export it again")
