"""Stacks, microscopes' TIFFs and rasters, checked against tifffile and rasterio."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from conftest import FILE_CASES
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer

from stochflow import UserError, read_image
from stochflow.data import Recipe
from stochflow.data.folders import items_at
from stochflow.formats import decode, header, headers, read_palette, sidecars, tiff_output, write_image

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Use `@` matmul")
UTM = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 500_000, 0, -20, 5_000_000)}
HERE = Path()


def noise(*shape, dtype="uint16"):
    return np.random.default_rng(0).integers(1, 250, shape).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def save_raster(name, image, driver="GTiff", tags=None, scales=None, **options):
    height, width, count = image.shape
    with rasterio.open(name, "w", driver, width, height, count, dtype=image.dtype, **options) as file:
        file.write(image.transpose(2, 0, 1))
        file.update_tags(**tags or {})
        file.scales = scales or file.scales
    return Path(name)


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"compression": "zlib"}, "appended"], ids=str)
def test_untagged_pages_are_bands_up_to_four_and_then_ask(options):
    for count in (2, 4, 5, 30):
        pages = noise(count, 40, 40)
        with tifffile.TiffWriter("a.tif") as file:
            for part in pages if options == "appended" else [pages]:
                file.write(part, photometric="minisblack", **({} if options == "appended" else options))
        assert_same(read_image("a.tif", "slices"), pages[..., None])
        assert_same(read_image("a.tif", "bands" if count > 4 else None), pages.transpose(1, 2, 0))
    for path in (Path("a.tif"), FILE_CASES / "stack_as_bands/pages.tif"):
        with pytest.raises(UserError, match="--pages bands or --pages slices"):
            header(path)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("kind", "axes"),
    [("imagej", "TZCYX"), ("imagej", "ZYXS"), ("imagej", "TYX"), ("ome", "CZTYX"), ("ome", "ZCTYX"), ("ome", "TYXS"),
     ("shaped", "TZYX"), ("shaped", "YXZ")],
)  # fmt: skip
def test_a_tagged_stack_is_read_by_slice_and_written_with_its_axes(kind, axes, compression):
    stored = noise(*({"T": 2, "Z": 5, "C": 4, "Y": 9, "X": 7, "S": 3}[a] for a in axes), dtype="uint8")
    options = {"photometric": "rgb" if "S" in axes else "minisblack"} | ({} if kind == "shaped" else {kind: True})
    tifffile.imwrite("a.tif", stored, metadata={"axes": axes}, compression=compression, **options)
    order = [i for letters in ("TZ", "Y", "X", "CS") for i, a in enumerate(axes) if a in letters]
    stack = stored.transpose(order).reshape(-1, 9, 7, 4 if "C" in axes else 3 if "S" in axes else 1)
    assert header(Path("a.tif"), "bands")[:5] == (*stack.shape, None)
    assert_same(read_image("a.tif"), stack)
    assert_same(decode(Path("a.tif"), index=1).data, stack[1])
    with tifffile.TiffFile(write_image(HERE, "b", stack, Path("a.tif"))) as file:
        assert file.series[0].kind == kind
        if axes != "YXZ":
            assert file.series[0].axes == axes
            assert_same(file.asarray(), stored)


def test_untagged_pages_that_have_bands_always_ask():
    for stack, photometric in [(noise(2, 20, 24, 3), "rgb"), (noise(2, 20, 24, 2), "minisblack")]:
        tifffile.imwrite("a.tif", stack, photometric=photometric)
        assert_same(read_image("a.tif", "slices"), stack)
        with pytest.raises(UserError, match="--pages"):
            read_image("a.tif")


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float64"])
@pytest.mark.parametrize("options", [{}, {"photometric": "miniswhite"}, {"compression": "lzma"}], ids=str)
def test_georeferencing_changes_no_value_or_number_type(dtype, options):
    image, nodata = (noise(9, 7) % 5).astype(dtype), (42113, "s", 0, "3")
    tifffile.imwrite("a.tif", image, extratags=[nodata], **options)
    tifffile.imwrite("b.tif", image, extratags=[nodata, (33550, "d", 3, (1, 2, 0))], **options)
    assert decode(Path("a.tif")).dtype == decode(Path("b.tif")).dtype
    assert_same(read_image("b.tif"), read_image("a.tif"))


def test_npy_stacks():
    stack = noise(3, 20, 24, 2)
    for stored in (stack, stack.transpose(0, 3, 1, 2), np.asfortranarray(stack), stack.astype(">u2")):
        np.save("a.npy", stored)
        assert_same(read_image("a.npy"), stack)
    np.save("a.npy", stack[..., 0])
    assert_same(read_image("a.npy", "slices"), stack[..., :1])
    assert header(Path("a.npy"))[:5] == (None, 20, 24, 3, None)
    with pytest.raises(UserError, match="no slice 3"):
        decode(Path("a.npy"), "slices", 3)


def test_imagej_gives_its_measurements():
    values = noise(9, 7, dtype="uint8")
    tifffile.imwrite("lut.tif", values, imagej=True, colormap=noise(3, 256) * 256)
    tifffile.imwrite("white.tif", values, photometric="miniswhite", description="ImageJ=1.54f\n", metadata=None)
    for name in ("lut.tif", "white.tif"):
        assert_same(read_image(name)[..., 0], values)
        assert read_palette(Path(name)) is None
    tifffile.imwrite("a.tif", values, imagej=True, metadata={"cf": 1, "c0": -5, "c1": 0.5, "c2": 2})
    assert_same(read_image("a.tif")[..., 0], np.float32(-5 + 0.5 * values + 2.0 * values * values))
    tifffile.imwrite("a.tif", values, imagej=True, metadata={"cf": 7, "c0": 1, "c1": 1})
    with pytest.raises(UserError, match="32-bit"):
        read_image("a.tif")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_imagej_keeps_its_geometry(dtype):
    metadata = {"axes": "TZYX", "unit": "\\u00B5m", "spacing": 3.0, "finterval": 0.5}
    tifffile.imwrite("a.tif", noise(2, 3, 8, 6), imagej=True, resolution=(4, 2), metadata=metadata)
    assert header(Path("a.tif")).pixel_size == pytest.approx((0.5e-6, 0.25e-6))
    path = write_image(HERE, "b", noise(6, 4, 12, 2, dtype=dtype), Path("a.tif"))
    assert header(path).pixel_size == pytest.approx((1e-6, 0.125e-6))
    with tifffile.TiffFile(path) as file:
        assert (file.series[0].axes, file.series[0].shape) == ("TZCYX", (2, 3, 2, 4, 12))
        if dtype == "float32":
            assert (file.imagej_metadata["spacing"], file.imagej_metadata["finterval"]) == (3, 0.5)
        else:  # which ImageJ cannot hold
            pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
            assert (pixels["PhysicalSizeZ"], pixels["TimeIncrement"]) == pytest.approx((3, 0.5))


def test_ome_keeps_its_geometry():
    sizes = {"PhysicalSizeX": 200, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.4, "PhysicalSizeZ": 2}
    tifffile.imwrite("a.ome.tif", noise(5, 8, 6), metadata={"axes": "ZYX", "TimeIncrement": 7} | sizes)
    assert header(Path("a.ome.tif")).pixel_size == pytest.approx((0.4e-6, 0.2e-6))
    with tifffile.TiffFile(write_image(HERE, "b.ome", noise(5, 4, 3, 1), Path("a.ome.tif"))) as file:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    assert [pixels[key] for key in [*sizes, "TimeIncrement"]] == [400, "nm", 0.8, 2, 7]


def test_a_print_resolution_is_no_pixel_size():
    tifffile.imwrite("a.tif", noise(8, 6), resolution=(72, 72), resolutionunit="inch")
    tifffile.imwrite("b.tif", noise(8, 6), resolution=(72, 72), imagej=True, metadata={"unit": "inch"})
    assert header(Path("a.tif")).pixel_size is header(Path("b.tif")).pixel_size is None


def test_an_incomplete_microscope_file_is_refused(caplog):
    planes = noise(2, 8, 6)
    links = "".join(
        f'<TiffData FirstC="{c}" PlaneCount="1"><UUID FileName="{c}.tif">urn:uuid:{c}</UUID></TiffData>' for c in "01"
    )
    sizes = 'DimensionOrder="XYCZT" Type="uint16" SizeX="6" SizeY="8" SizeC="2" SizeZ="1" SizeT="1"'
    for c in (0, 1):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{c}"><Image><Pixels {sizes}>{links}</Pixels></Image></OME>'
        tifffile.imwrite(f"{c}.tif", planes[c], description=xml, metadata=None)
    assert_same(read_image("0.tif"), planes.transpose(1, 2, 0))
    assert [item.name for item in items_at(Path(), Recipe())] == ["0.tif"]
    Path("1.tif").unlink()
    with pytest.raises(UserError, match=r"companion file 1\.tif is missing"):
        read_image("0.tif")
    with tifffile.TiffWriter("a.ome.tif") as file:
        file.write(noise(8, 6))
        file.write(noise(5, 7))
    with pytest.raises(UserError, match="holds 2 images"):
        read_image("a.ome.tif")
    assert not caplog.text
    Path("cut.tif").write_bytes((FILE_CASES / "tagged_stack/imagej_z5.tif").read_bytes()[:12_000])
    with pytest.raises(UserError, match="truncated"):
        read_image("cut.tif")


def test_a_slide_gives_its_full_resolution():
    image = noise(64, 48, 3, dtype="uint8")
    with tifffile.TiffWriter("a.SVS") as file:
        file.write(image, tile=(16, 16), description="Aperio Image Library v12\n48x64|MPP = 0.5", metadata=None)
        file.write(image[::4, ::4], description="Aperio Image Library v12\n48x64 -> 12x16", metadata=None)
    assert_same(read_image("a.SVS"), image)


@pytest.mark.parametrize(("dtype", "on"), [("uint8", 255), ("uint16", 65535), ("uint16", 255), ("float32", 1)])
@pytest.mark.parametrize("rows", [0, 2, 19])
def test_a_blank_or_binary_fourth_channel_is_kept(dtype, on, rows):
    image = noise(20, 30, 4, dtype=dtype)
    image[..., 3] = 0
    image[:rows, :, 3] = on
    tifffile.imwrite("a.tif", image, photometric="rgb")
    tifffile.imwrite("b.tif", image.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    assert_same(read_image("a.tif"), image)
    assert_same(read_image("b.tif"), image)


def test_gdal_alpha_is_no_data_unless_it_is_blank():
    image = noise(20, 30, 4)
    image[..., 3] = 0
    assert_same(read_image(save_raster("a.tif", image, photometric="rgb", alpha="yes", **UTM)), image)
    image[:5, :, 3] = 255
    picked = decode(save_raster("a.tif", image, photometric="rgb", alpha="yes", **UTM), bands=[2])
    assert_same(picked.mask, image[..., 3:] == 0)
    assert header(Path("a.tif")).bands == 3


def test_gdal_scales_and_no_data_follow_the_bands_that_are_picked():
    image = noise(6, 8, 3)
    image[0, 0], image[1, 1, 0] = (7, 8, 9), 7
    path = save_raster("a.tif", image, tags={"NODATA_VALUES": "7 8 9"}, scales=(1, 0.5, 2), **UTM)
    picked = decode(path, bands=[2, 0, 0])
    assert_same(picked.data, np.float32(image[..., [2, 0, 0]] * [2, 1, 1]))
    assert np.argwhere(picked.mask.any(axis=2)).tolist() == [[0, 0]]
    assert decode(path, bands=[0]).dtype == np.float32
    with rasterio.open(write_image(HERE, "b", image, like=path)) as file:
        assert (file.scales, file.nodata, file.tags().get("NODATA_VALUES")) == ((1, 1, 1), None, None)


def test_a_geotiff_whose_metadata_gdal_cannot_reach_is_refused():
    place = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 1, 1, 0))]
    tifffile.imwrite("a.tif", noise(16, 16, 3, dtype="uint8"), compression="png", extratags=place)
    with pytest.raises(UserError, match="Save it with LZW"):
        read_image("a.tif")


def test_sidecars_are_read():
    image = noise(16, 16, 3, dtype="uint8")
    tifffile.imwrite("a.tif", image, compression="jpeg")
    plain = read_image("a.tif")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open("a.tif", "r+") as file:
        file.write_mask(image[..., 0] > 100)
    band = '<PAMRasterBand band="1"><Scale>2</Scale></PAMRasterBand>'
    Path("a.tif.aux.xml").write_text(f"<PAMDataset><SRS>EPSG:32631</SRS>{band}</PAMDataset>")
    Path("a.tfw").write_text("30\n0\n0\n-30\n15\n-15\n")
    assert [path.name for path in sidecars(Path("a.tif"))] == ["a.tif.msk", "a.tif.aux.xml", "a.tfw"]
    assert_same(read_image("a.tif"), np.float32(np.where(image[..., :1] > 100, plain * [2, 1, 1], np.nan)))
    assert header(Path("a.tif")).pixel_size == (30, 30)


def test_a_file_cannot_lead_gdal_to_another():
    save_raster("other.tif", noise(6, 8, 1))
    source = '<SimpleSource><SourceFilename relativeToVRT="1">other.tif</SourceFilename></SimpleSource>'
    band = f'<VRTRasterBand dataType="Byte">{source}</VRTRasterBand>'
    vrt = f'<VRTDataset rasterXSize="8" rasterYSize="6">{band}</VRTDataset>'
    Path("link.jp2").write_text(vrt)
    save_raster("a.tif", noise(6, 8, 1), **UTM)
    Path("a.tif.msk").write_text(vrt)
    with rasterio.open(save_raster("b.tif", noise(6, 8, 1), **UTM), "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE="other.tif")
    for name, cause in {"link.jp2": "not recognized", "a.tif": "not recognized", "b.tif": "another file"}.items():
        with pytest.raises(UserError, match=cause):
            read_image(name)


def test_only_the_values_that_are_read_count_against_the_limit(monkeypatch):
    path, stack = save_raster("a.tif", noise(10, 10, 13), **UTM), write_image(HERE, "b", noise(5, 10, 10, 1))
    monkeypatch.setattr(headers, "MAX_VALUES", 300)
    assert header(path).bands == 13
    assert_same(decode(path, bands=[12, 3, 1]).data, noise(10, 10, 13)[..., [12, 3, 1]])
    assert decode(stack, index=4).shape == (10, 10, 1)
    for whole in (path, stack):
        with pytest.raises(UserError, match="limit"):
            decode(whole)


@pytest.mark.parametrize(
    ("crs", "step", "expected"),
    [
        ("EPSG:32631", 10, (10, 10)),
        ("EPSG:2263", 10, (3.048, 3.048)),
        ("EPSG:4326", 1e-4, (11.14, 5.58)),
        (None, 2, None),
    ],
)
def test_pixel_sizes_are_in_metres(crs, step, expected):
    path = save_raster("a.tif", noise(6, 8, 1), crs=crs, transform=rasterio.Affine(step, 0, 5, 0, -step, 60))
    assert header(path).pixel_size == (expected and pytest.approx(expected, rel=0.005))


@pytest.mark.parametrize("shape", [(48, 48, 3), (12, 96, 1)])
def test_a_geotiff_covers_its_input(shape):
    turned = UTM | {"transform": rasterio.Affine(8, 6, 500_000, 6, -8, 5_000_000)}
    jpeg2000 = save_raster("a.jp2", noise(48, 48, 1), "JP2OpenJPEG", **UTM)
    image = np.ma.masked_greater(noise(*shape[:2], 1, dtype="uint8").repeat(shape[2], 2), 200)
    for like in (FILE_CASES / "gdal/accented_crs.tif", save_raster("a.tif", noise(49, 7, 2), **turned), jpeg2000):
        with rasterio.open(like) as old, rasterio.open(write_image(HERE, "b", image, like)) as new:
            assert (new.driver, new.crs) == ("GTiff", old.crs)
            assert new.crs.to_wkt().split('"')[1] == old.crs.to_wkt().split('"')[1]
            assert new.bounds == pytest.approx(old.bounds, abs=1e-6)
            assert new.shape != old.shape or new.transform == old.transform
            assert_same(new.read(masked=True).transpose(1, 2, 0).filled(0), image.filled(0))


def test_control_points_and_rpcs_follow_the_size():
    points = [GroundControlPoint(r, c, 5 + c / 100, 50 - r / 100) for r, c in [(0, 0), (0, 8), (6, 0), (3, 5)]]
    one, east, north = np.eye(20)[:3].tolist()
    rpcs = RPC(0, 100, 50, 0.1, one, north, 3, 3, 5, 0.1, one, east, 4, 4)
    like = save_raster("a.tif", noise(6, 8, 1), gcps=points, crs="EPSG:4326", rpcs=rpcs)
    with rasterio.open(write_image(HERE, "b", noise(12, 4, 1), like)) as file:
        assert [(p.row, p.col, p.x, p.y) for p in file.gcps[0]] == [(2 * p.row, p.col / 2, p.x, p.y) for p in points]
        assert file.gcps[1] == "EPSG:4326"
        with RPCTransformer(rpcs) as old, RPCTransformer(file.rpcs) as new:
            assert new.rowcol(5.03, 50.02, op=float) == pytest.approx(
                np.multiply(old.rowcol(5.03, 50.02, op=float), (2, 0.5))
            )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_file_that_is_stored_turned_keeps_each_pixel_in_its_place(orientation):
    stored, turned = np.arange(12, dtype=np.uint16).reshape(3, 4), (274, "H", 1, orientation)
    tifffile.imwrite(
        "a.tif", stored, extratags=[turned, (33550, "d", 3, (1, 2, 0)), (33922, "d", 6, (0, 0, 0, 5, 9, 0))]
    )
    with (
        rasterio.open("a.tif") as old,
        rasterio.open(write_image(HERE, "b", read_image("a.tif"), Path("a.tif"))) as new,
    ):
        assert [v.item() for v in new.sample(old.xy(*at) for at in np.ndindex(3, 4))] == list(range(12))
    tifffile.imwrite("a.tif", stored, imagej=True, extratags=[turned])
    assert_same(tifffile.imread(write_image(HERE, "b", read_image("a.tif"), Path("a.tif"))), stored)
    assert_same(read_image("b.tif"), read_image("a.tif"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_raster_may_have_a_name_that_is_not_utf8():
    path = save_raster("a.tif", noise(6, 8, 1), **UTM).rename(os.fsdecode(b"caf\xe9.tif"))
    assert header(write_image(HERE, os.fsdecode(b"th\xe9"), read_image(path), path))[:5] == (None, 6, 8, 1, (20, 10))


def test_a_plain_jpeg2000_is_read_with_its_alpha_and_comes_out_as_png():
    image = np.dstack([noise(40, 48, 3), 255 * (noise(40, 48) > 50)]).astype(np.uint8)
    Image.fromarray(image).save("a.jp2")
    assert_same(read_image("a.jp2"), np.float32(np.where(image[..., 3:], image[..., :3], np.nan)))
    assert write_image(HERE, "b", image[..., :3], Path("a.jp2")).suffix == ".png"


def test_a_large_file_is_a_bigtiff(monkeypatch):
    monkeypatch.setattr(tiff_output, "BIGTIFF_BYTES", 50)
    for like in (None, save_raster("a.tif", noise(6, 8, 1), **UTM)):
        with tifffile.TiffFile(write_image(HERE, "b", noise(6, 8, 1), like)) as file:
            assert file.is_bigtiff
