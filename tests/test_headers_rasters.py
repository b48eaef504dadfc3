"""What TIFFs, rasters and pictures say of themselves: their grid, band names, pixel size, no-data and companions."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer
from test_formats_tiff import HERE, UTM, assert_same, noise, save_raster

from stochflow import UserError, read_image
from stochflow.formats import decode, header, is_sidecar, read_palette, sidecars, tiff_output, write_image

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Use `@` matmul"
)
TIFF = Path("a.tif")


@pytest.mark.parametrize("dtype", ["uint16", "float64"])
def test_micro_managers_resolution_is_per_centimetre(dtype):
    per_cm = {"resolution": (1e4 / 0.65, 1e4 / 0.65), "resolutionunit": "centimeter"}
    tifffile.imwrite(TIFF, noise(8, 6), imagej=True, metadata={"unit": "um"}, **per_cm)
    assert header(TIFF).pixel_size == pytest.approx((0.65e-6, 0.65e-6))
    output = write_image(HERE, "b", noise(4, 3, 1, dtype=dtype), TIFF)
    assert header(output).pixel_size == pytest.approx((1.3e-6, 1.3e-6))


@pytest.mark.parametrize(("dtype", "step"), [("uint8", 256), ("uint8", 257), ("uint8", 1), ("uint16", 1)])
def test_a_gray_ramp_as_palette_gives_the_stored_values(dtype, step):
    stored, ramp = noise(9, 7, 1, dtype=dtype), np.arange(np.iinfo(dtype).max + 1) * step
    tifffile.imwrite(TIFF, stored[..., 0], photometric="palette", colormap=np.uint16([ramp] * 3))
    assert header(TIFF).bands == 1
    assert_same(read_image(TIFF), stored)


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".gif", ".tif"])
@pytest.mark.parametrize(("last", "bands"), [([90, 90, 90], 1), ([90, 90, 91], 3)])
def test_a_palette_is_one_channel_if_it_is_gray_and_keeps_its_indices(suffix, last, bands):
    indices, colours = noise(9, 7, dtype="uint8") % 3, np.uint8([[255] * 3, [10] * 3, last])
    picture, path = Image.fromarray(indices), Path("a" + suffix)
    picture.putpalette(colours.tobytes())
    picture.save(path)
    assert header(path).bands == bands
    assert_same(read_image(path), colours[indices, :bands])
    assert_same(read_palette(path)[0].data[..., 0], indices)
    if suffix in (".png", ".gif"):
        picture.save(path, transparency=1)
        assert_same(np.isnan(read_image(path)), np.dstack([indices == 1] * bands))
