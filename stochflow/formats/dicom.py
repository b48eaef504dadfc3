"""DICOM, through pydicom: a file's pixels. What its tags say about them is in `dicom_tags.py`."""

import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from stochflow.cli import need
from stochflow.formats.arrays import calibrated, from_chunks, with_mask
from stochflow.formats.dicom_tags import find_grid, find_patient, find_pixel_size, frame_tags, why_aside
from stochflow.formats.headers import Header, Opened

FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")  # how a file without a preamble begins, in either byte order

# pydicom warns of tags that are encoded otherwise than their file says, and then reads them correctly.
warnings.filterwarnings("ignore", r"Expected \w+ VR, but found", module="pydicom")


def read_dataset(path: Path, with_pixels: bool) -> Any:
    """A file's pydicom data set. Old files lack the preamble, and the transfer syntax that follows it."""
    pydicom = need("pydicom", "DICOM")
    with path.open("rb") as file:
        start = file.read(132)
    has_preamble = start[128:] == b"DICM"
    tags = None
    if has_preamble or start.startswith(FIRST_GROUPS):
        tags = pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)
    if tags is None or not (has_preamble or "SOPClassUID" in tags or "Rows" in tags):
        raise ValueError("not an image, or not of the kind that its name says")
    if not tags.file_meta.get("TransferSyntaxUID"):
        _, little_endian = tags.original_encoding  # the byte order is all that uncompressed pixels depend on
        uid = pydicom.uid
        tags.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
    return tags


def open_dicom(path: Path, pages: str | None) -> Opened:
    """Open a DICOM image, or its frames as a stack, in the modality's units and with white at the high end."""
    pydicom, tags = need("pydicom", "DICOM"), read_dataset(path, with_pixels=False)
    seekable = can_seek_frames(tags)
    if not tags.get("Rows") or "PhotometricInterpretation" not in tags:
        return without_image(tags)
    frames, model = int(tags.get("NumberOfFrames") or 1), tags.PhotometricInterpretation
    gray = model.startswith("MONOCHROME")
    header = Header(frames if frames > 1 else None, tags.Rows, tags.Columns, 1 if gray else 3, find_pixel_size(tags))
    header = header._replace(
        grid=find_grid(tags, frames),
        patient=find_patient(tags),
        study_and_series=(str(tags.get("StudyInstanceUID") or ""), str(tags.get("SeriesInstanceUID") or "")),
        aside=why_aside(tags),
    )

    @cache
    def source() -> Any:
        require_decoder(tags.file_meta.TransferSyntaxUID)
        return path if seekable else read_dataset(path, with_pixels=True)

    def read(index: int) -> np.ndarray:
        stored = np.atleast_3d(pydicom.pixels.pixel_array(source(), index=index))
        if model == "PALETTE COLOR":
            lookup = pydicom.pixels.apply_color_lut
            return from_chunks(header[1:4], lambda rows: lookup(stored[rows, :, 0], tags)[..., :3])
        return in_modality_units(stored, tags, index) if gray else stored

    return Opened(header, read)


def can_seek_frames(tags: Any) -> bool:
    """Can pydicom find one frame without loading the file? Only if it is encoded as it says, and not deflated."""
    syntax = tags.file_meta.TransferSyntaxUID
    inferred = len(tags.file_meta) == 1  # `read_dataset` put it there
    if inferred or not syntax.is_transfer_syntax or syntax.is_deflated:
        return False
    return all(element.is_implicit_VR == syntax.is_implicit_VR for element in tags.values() if element.is_raw)


def without_image(tags: Any) -> Opened:
    """A file such as a report or a disc's index. Its header says to put it aside, and has a nominal size of 1."""
    kind = tags.get("SOPClassUID") or tags.file_meta.get("MediaStorageSOPClassUID")
    if not kind or "Image Storage" in kind.name:
        raise ValueError("this DICOM file is truncated or has lost its image; copy it again, or move it away")

    def read(index: int) -> np.ndarray:
        raise ValueError("this DICOM file holds no image; move it out of the folder")

    return Opened(Header(None, 1, 1, 1, aside="a DICOM file without an image"), read)


def require_decoder(syntax: Any) -> None:
    """Refuse a compression that pydicom cannot decode as it is installed, and name the packages that would let it."""
    if not need("pydicom.pixels", "DICOM").get_decoder(syntax).is_available:
        packages = "pylibjpeg pylibjpeg-openjpeg" if "JPEG 2000" in syntax.name else "python-gdcm"
        raise ValueError(f"its compression, {syntax.name}, needs an optional package: pip install {packages}")


def in_modality_units(stored: np.ndarray, tags: Any, index: int) -> np.ndarray:
    """A gray frame rescaled, with its padding as no-data.

    Files of one series differ in their rescaling, and scanners in their sign, so all but plain 8 bits become floats.
    """
    image, scaling = stored, frame_tags(tags, index, "PixelValueTransformationSequence")
    if isinstance(padding := tags.get("PixelPaddingValue"), int):
        limit = tags.get("PixelPaddingRangeLimit")
        ends = [padding, limit if isinstance(limit, int) else padding]
        low, high = np.sort(np.array(ends).astype(stored.dtype))  # some files give a signed value as unsigned
        image = with_mask(stored, lambda rows: (low <= stored[rows]) & (stored[rows] <= high))
    mirror = -1 if stored.dtype.kind != "u" else 2**tags.BitsStored - 1  # the lowest value plus the highest
    if scaling.get("ModalityLUTSequence"):
        lookup = need("pydicom.pixels", "DICOM").apply_modality_lut
        looked_up = from_chunks(stored.shape, lambda rows: lookup(stored[rows], scaling))
        image = np.ma.array(looked_up, mask=np.ma.getmask(image))
        mirror = 2 ** scaling.ModalityLUTSequence[0].LUTDescriptor[2] - 1
    if tags.PhotometricInterpretation == "MONOCHROME1":  # the lowest value is white
        np.subtract(mirror, np.ma.getdata(image), out=np.ma.getdata(image))
    slope, intercept = scaling.get("RescaleSlope") or tags.get("DoseGridScaling"), scaling.get("RescaleIntercept")
    if image.dtype == np.uint8 and slope is None:
        return image
    return calibrated(image, [float(intercept or 0), float(slope or 1)])
