"""NIfTI, through nibabel. It stores (x, y, z, time, channel), with x fastest and y upwards."""

import gzip
import math
from pathlib import Path
from typing import Any

import numpy as np

from stochflow.cli import need
from stochflow.formats import packed
from stochflow.formats.arrays import calibrated, from_chunks
from stochflow.formats.headers import Grid, Opened, header_of, pixel_size
from stochflow.formats.planes import slice_axes, stored_chunks

METRES = {1: 1, 2: 1e-3, 3: 1e-6}  # by the code of the unit
NIFTI1_LONGEST = 32767


def read_fields(path: Path) -> tuple[Any, tuple[int, ...]]:
    """A file's NIfTI-1 or NIfTI-2 header, and its shape in five axes."""
    nibabel = need("nibabel", "NIfTI")
    with packed.stream(path) as file:
        start = file.read(540)
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if kind.may_contain_header(start):
            fields = kind(start[: kind.sizeof_hdr], check=False)
            shape = fields.get_data_shape()
            if len(shape) < 2 or math.prod(shape[5:]) > 1:
                raise ValueError(f"its shape {shape} is neither an image nor a volume")
            repair_qform(fields)
            return fields, (*shape, 1, 1, 1)[:5]
    raise ValueError("not an image, or not of the kind that its name says")


def repair_qform(fields: Any) -> None:
    """Mend the faults in a header that other programs overlook, and for which nibabel would compute no qform."""
    fields["pixdim"][0] = -1 if fields["pixdim"][0] < 0 else 1  # the direction of z, which many programs leave at 0
    fields["pixdim"][1:4] = np.abs(fields["pixdim"][1:4])
    try:
        fields.get_qform_quaternion()
    except ValueError:  # it is no rotation
        fields["qform_code"] = 0


def find_grid(fields: Any, shape: tuple[int, ...]) -> Grid | None:
    """Where the decoded pixels lie, by the sform or else the qform. An affine without a unit is in millimetres.

    Several volumes in one file have no step `onward`, because their slices start again with each volume.
    """
    if not fields["sform_code"] and not fields["qform_code"]:
        return None
    millimetres = 1000 * METRES.get(int(fields["xyzt_units"]) % 8, 1e-3)
    affine = millimetres * fields.get_best_affine()[:3]
    x, y, z, corner = affine.T
    if not np.isfinite(affine).all() or not np.cross(x, y).any():
        return None
    top_left = corner + (shape[1] - 1) * y
    onward = tuple(z.tolist()) if shape[2] > 1 and shape[3] == 1 and z.any() else None
    return Grid("RAS", tuple(top_left.tolist()), tuple((-y).tolist()), tuple(x.tolist()), onward)


def open_nifti(path: Path, pages: str | None) -> Opened:
    """Open a NIfTI file, top row first. Any file of a series may have a scale, so all but plain 8 bits are floats."""
    (fields, shape), contents = read_fields(path), packed.unpacking_once(path)
    dtype, (slope, intercept) = fields.get_data_dtype(), fields.get_slope_inter()
    size = pixel_size(fields["pixdim"][2], fields["pixdim"][1], METRES.get(int(fields["xyzt_units"]) % 8, 0))
    header = header_of(shape, "XYZTC")._replace(pixel_size=size, grid=find_grid(fields, shape))
    header = header._replace(bands=3) if dtype.names else header
    offset = max(fields.get_data_offset(), fields.single_vox_offset)

    def read(index: int) -> np.ndarray:
        time, z = divmod(index, shape[2])
        with contents() as file:
            volume = need("nibabel", "NIfTI").arrayproxy.ArrayProxy(file, (shape, dtype, offset), mmap=False)

            def chunk(rows: slice) -> np.ndarray:
                stored = volume[:, header.height - rows.stop : header.height - rows.start, z, time]
                stored = stored.swapaxes(0, 1)[::-1]
                if dtype.names:
                    return np.dstack([stored[colour] for colour in "RGB"])
                if dtype.kind != "c" and (slope, intercept) not in ((None, None), (1, 0)):
                    return calibrated(stored.copy(), [intercept, slope])
                return stored if dtype == np.uint8 else stored.astype(np.promote_types(dtype, np.float32))

            return from_chunks(header[1:4], chunk)

    return Opened(header, read)


def write_nifti(base: Path, image: np.ndarray, like: Path, pages: str | None) -> Path:
    """Save base.nii or base.nii.gz in the space of `like`. NIfTI has only NaN for no-data, so that takes floats."""
    (fields, old), (height, width, channels) = read_fields(like), image.shape[-3:]
    axes = [("C", channels), *slice_axes(image, [("T", old[3]), ("Z", old[2])])]
    shape = (width, height, dict(axes).get("Z", 1), dict(axes).get("T", 1), channels)
    dimensions = max(min(len(fields.get_data_shape()), 4), *(i + 1 for i, n in enumerate(shape) if n > 1), 2)
    if max(shape) > NIFTI1_LONGEST:
        fields = need("nibabel", "NIfTI").Nifti2Header.from_header(fields, check=False)
        fields["sizeof_hdr"], fields["magic"] = fields.sizeof_hdr, fields.single_magic
    masked = np.ma.is_masked(image)
    dtype = np.promote_types(image.dtype, np.float32) if masked or image.dtype.kind == "f" else image.dtype
    fields.set_data_shape(shape[:dimensions])
    fields.set_data_dtype(dtype)
    fields.set_slope_inter(1, 0)
    fields.set_intent("vector" if channels > 1 else "none")
    fields["cal_min"] = fields["cal_max"] = fields["vox_offset"] = 0
    if shape[:2] != old[:2]:
        zoom_affines(fields, old[0] / width, old[1] / height)
    path = Path(f"{base}.nii.gz" if packed.is_packed(like) else f"{base}.nii")
    with gzip.GzipFile(path, "wb", compresslevel=1, mtime=0) if path.suffix == ".gz" else path.open("wb") as file:
        fields.write_to(file)
        for chunk in stored_chunks(image[..., ::-1, :, :], axes, fields.get_data_dtype(), math.nan if masked else None):
            file.write(chunk.tobytes())
    return path


def zoom_affines(fields: Any, x: float, y: float) -> None:
    """Adjust both of a header's affines for voxels that are x and y times as large. They map voxels' centres."""
    zoom = np.array([[x, 0, 0, (x - 1) / 2], [0, y, 0, (y - 1) / 2], [0, 0, 1, 0], [0, 0, 0, 1]])
    if fields["sform_code"]:
        fields.set_sform(fields.get_sform() @ zoom, int(fields["sform_code"]))
    if fields["qform_code"]:
        fields["qoffset_x"], fields["qoffset_y"], fields["qoffset_z"] = (fields.get_qform() @ zoom)[:3, 3]
    fields["pixdim"][1:3] *= x, y
