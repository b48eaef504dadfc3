"""The XML of an OME-TIFF: where it is kept, and which of the images in it a file stands for."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from stochflow.cli import need
from stochflow.formats.names import format_of

ASSOCIATED = re.compile(r"(thumbnail|label|macro|overview|preview)([ _]image)?", re.I)  # a slide's small extra pictures


def pixels_element(file: Any) -> ElementTree.Element:
    """The Pixels element of a file's first image, with attributes such as PhysicalSizeX. Empty if it has none."""
    pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
    return ElementTree.Element("Pixels") if pixels is None else pixels


def main_xml(file: Any) -> str | None:
    """The XML that describes a file's own images, less thumbnails and labels. None if the file's own XML will do."""
    try:
        root = ElementTree.fromstring(file.ome_metadata or "")
    except ElementTree.ParseError:
        return None
    shared = shared_xml(root, Path(file.filehandle.dirname))
    root = root if shared is None else shared
    images = root.findall("{*}Image")
    main = [image for image in images if not ASSOCIATED.fullmatch(image.get("Name", ""))] or images
    main = [image for image in main if has_plane_in(image, root.get("UUID"))]
    if not main or (shared is None and main == images):
        return None
    root[:] = [element for element in root if element in main or not element.tag.endswith("Image")]
    return ElementTree.tostring(root, encoding="unicode")


def has_plane_in(image: ElementTree.Element, uuid: str | None) -> bool:
    """Does the file with that UUID hold any of an image's planes? An image that names no file lies in this one."""
    holders = {holder.text for holder in image.iterfind(".//{*}UUID")}
    return not holders or uuid in holders


def shared_xml(own: ElementTree.Element, folder: Path) -> ElementTree.Element | None:
    """The XML that a "binary only" file points to, under that file's UUID. None if it is not in the folder."""
    link = own.find("{*}BinaryOnly")
    if link is None:
        return None
    path = folder / Path(link.get("MetadataFile", "")).name
    if not path.is_file():
        return None
    if format_of(path) == "tiff":
        with need("tifffile", "TIFF").TiffFile(path) as file:
            root = ElementTree.fromstring(file.ome_metadata or "<OME/>")
    else:
        root = ElementTree.fromstring(path.read_bytes())
    root.set("UUID", own.get("UUID", ""))
    return root
