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
