"""DICOM, through pydicom."""

from pathlib import Path
from typing import Any

import numpy as np

from stochflow.cli import need
from stochflow.formats.arrays import calibrated, from_chunks, with_mask
from stochflow.formats.headers import Header, Opened, pixel_size


def frame_tags(tags: Any, index: int, group: str) -> Any:
    """Where a frame's tags of one group are: with that frame, shared by all frames, or else at the top of the file."""
    own, shared = tags.get("PerFrameFunctionalGroupsSequence", []), tags.get("SharedFunctionalGroupsSequence", [])
    return next((groups[group][0] for groups in (*own[index : index + 1], *shared) if groups.get(group)), tags)


def open_dicom(path: Path, pages: str | None) -> Opened:
    """Open a DICOM image, or its frames as a stack, in the modality's units and with white at the high end."""
    pydicom = need("pydicom", "DICOM")
    try:
        tags = pydicom.dcmread(path, stop_before_pixels=True)
    except pydicom.errors.InvalidDicomError:
        raise ValueError("not an image, or not of the kind that its name says") from None
    if not tags.get("Rows") or "PhotometricInterpretation" not in tags:
        raise ValueError("this DICOM file holds no image; move it out of the folder")
    frames, model = int(tags.get("NumberOfFrames") or 1), tags.PhotometricInterpretation
    syntax = tags.file_meta.TransferSyntaxUID
    if not pydicom.pixels.get_decoder(syntax).is_available:
        raise ValueError(f"its compression, {syntax.name}, needs an optional package: pip install python-gdcm")
    spacing = frame_tags(tags, 0, "PixelMeasuresSequence").get("PixelSpacing")
    size = pixel_size(spacing[0], spacing[1], 1e-3) if np.size(spacing) == 2 else None
    gray = model.startswith("MONOCHROME")
    header = Header(frames if frames > 1 else None, tags.Rows, tags.Columns, 1 if gray else 3, size)
    source = pydicom.dcmread(path) if syntax.is_deflated else path  # which has no frames to seek to

    def read(index: int) -> np.ndarray:
        stored = np.atleast_3d(pydicom.pixels.pixel_array(source, index=index))
        if model == "PALETTE COLOR":
            lookup = pydicom.pixels.apply_color_lut
            return from_chunks(header[1:4], lambda rows: lookup(stored[rows, :, 0], tags)[..., :3])
        return in_modality_units(stored, tags, index) if gray else stored

    return Opened(header, read)


def in_modality_units(stored: np.ndarray, tags: Any, index: int) -> np.ndarray:
    """A gray frame rescaled, with its padding as no-data.

    Files of one series differ in their rescaling, and scanners in their sign, so all but plain 8 bits become floats.
    """
    image, scaling = stored, frame_tags(tags, index, "PixelValueTransformationSequence")
    if isinstance(padding := tags.get("PixelPaddingValue"), int):
        ends = [padding, tags.get("PixelPaddingRangeLimit") or padding]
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
