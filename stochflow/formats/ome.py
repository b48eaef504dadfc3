"""The XML of an OME-TIFF: where it is kept, and which of the images in it a file stands for."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from stochflow.cli import need
from stochflow.formats.names import format_of

ASSOCIATED = re.compile(r"(thumbnail|label|macro|overview|preview)([ _]image)?", re.I)  # a slide's small extra pictures


class Index(NamedTuple):
    """What an XML says of its images other than thumbnails and labels. Many files may share it, so it never changes."""

    images: list[ElementTree.Element]
    by_file: dict[str | None, list[int]]  # the images that have a plane in each UUID; under "", those that name none
    modulos: list[ElementTree.Element]  # the annotations that add axes to images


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
    shared = shared_index(root, Path(file.filehandle.dirname))
    index = shared or index_of(root)
    numbers = {*index.by_file.get(root.get("UUID"), []), *index.by_file.get("", [])}
    main = [index.images[number] for number in sorted(numbers)]
    if not main or (shared is None and main == root.findall("{*}Image")):
        return None
    root[:] = main
    ElementTree.SubElement(root, root.tag.removesuffix("OME") + "StructuredAnnotations").extend(index.modulos)
    return ElementTree.tostring(root, encoding="unicode")


def index_of(root: ElementTree.Element) -> Index:
    """Sort the main images of an XML by the files that hold their planes."""
    images = root.findall("{*}Image")
    main = [image for image in images if not ASSOCIATED.fullmatch(image.get("Name", ""))] or images
    by_file: dict[str | None, list[int]] = {}
    for number, image in enumerate(main):
        for uuid in {holder.text for holder in image.iterfind(".//{*}UUID")} or {""}:
            by_file.setdefault(uuid, []).append(number)
    annotations = root.iterfind("{*}StructuredAnnotations/*")
    return Index(main, by_file, [one for one in annotations if one.get("Namespace", "").endswith("modulo")])


def shared_index(own: ElementTree.Element, folder: Path) -> Index | None:
    """The index of the XML that a "binary only" file points to. None if that is not in the folder."""
    link = own.find("{*}BinaryOnly")
    if link is None:
        return None
    path = folder / Path(link.get("MetadataFile", "")).name
    if not path.is_file():
        return None
    stat = path.stat()
    return read_index(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=8)
def read_index(path: Path, version: tuple[int, ...]) -> Index:
    """The index of the XML in a companion file or a TIFF. It is parsed once for each `version` of the file."""
    if format_of(path) != "tiff":
        return index_of(ElementTree.fromstring(path.read_bytes()))
    with need("tifffile", "TIFF").TiffFile(path) as file:
        return index_of(ElementTree.fromstring(file.ome_metadata or "<OME/>"))
