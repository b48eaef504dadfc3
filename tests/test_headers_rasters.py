"""What TIFFs, rasters and pictures say of themselves: their grid, band names, pixel size, no-data and companions."""

import json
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
from stochflow.formats import decode, header, is_sidecar, ome, read_palette, sidecars, write_image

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
    assert_same(read_palette(path)[1].data, colours[indices])
    if suffix in (".png", ".gif"):
        picture.save(path, transparency=1)
        assert_same(np.isnan(read_image(path)), np.dstack([indices == 1] * bands))


def save_ome_planes(stacks, holder):
    """A file for each plane of each stack. The file `holder` has the XML, and all others only point to it."""
    images = ""
    for s, stack in enumerate(stacks):
        link = '<TiffData FirstZ="{1}" PlaneCount="1"><UUID FileName="{0}{1}.tif">urn:uuid:{0}{1}</UUID></TiffData>'
        sizes = f'DimensionOrder="XYZCT" Type="uint16" SizeX="6" SizeY="8" SizeC="1" SizeZ="{len(stack)}" SizeT="1"'
        images += f"<Image><Pixels {sizes}>{''.join(link.format(s, z) for z in range(len(stack)))}</Pixels></Image>"
    xml = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">{}</OME>'
    Path(holder).write_text(xml.format("companion", images))
    for s, z in np.ndindex(stacks.shape[:2]):
        content = images if holder == f"{s}{z}.tif" else f'<BinaryOnly MetadataFile="{holder}"/>'
        tifffile.imwrite(f"{s}{z}.tif", stacks[s, z], description=xml.format(f"{s}{z}", content), metadata=None)


@pytest.mark.parametrize(("holder", "count"), [("00.tif", 1), ("02.tif", 1), ("a.companion.ome", 2), ("00.tif", 2)])
def test_a_stack_in_many_files_begins_in_one_of_them(holder, count, caplog):
    stacks = noise(count, 3, 8, 6)
    save_ome_planes(stacks, holder)
    for s, z in np.ndindex(count, 3):
        path = Path(f"{s}{z}.tif")
        assert header(path).continues == (z > 0)
        assert_same(read_image(path)[..., 0], stacks[s])
    assert header(write_image(HERE, "b", stacks[0, ..., None], Path("00.tif"))).slices == 3
    assert is_sidecar(Path("a.companion.ome")) and not caplog.text


def test_a_companion_is_parsed_once_until_it_changes():
    for count in (3, 4):
        stacks, before = noise(count, 2, 8, 6), ome.read_index.cache_info().misses
        save_ome_planes(stacks, "a.companion.ome")
        for s in range(count):
            assert_same(read_image(f"{s}0.tif")[..., 0], stacks[s])
        assert ome.read_index.cache_info().misses == before + 1


def test_a_well_takes_from_its_plate_only_its_image_and_added_axes():
    companion = Path("a.companion.ome")
    save_ome_planes(noise(3, 2, 8, 6), companion.name)
    annotations = '<XMLAnnotation Namespace="openmicroscopy.org/omero/dimension/modulo"/><MapAnnotation/>'
    extras = f"<Plate><Well/></Plate><StructuredAnnotations>{annotations}</StructuredAnnotations></OME>"
    companion.write_text(companion.read_text().replace("</OME>", extras))
    with tifffile.TiffFile("10.tif") as file:
        xml = ome.main_xml(file)
    assert [xml.count(word) for word in ("SizeX", "modulo", "Well", "MapAnnotation")] == [1, 1, 0, 0]


def test_a_plane_whose_xml_is_elsewhere_stands_alone():
    save_ome_planes(noise(1, 3, 8, 6), "00.tif")
    Path("00.tif").unlink()
    assert not header(Path("01.tif")).continues
    assert_same(read_image("01.tif")[..., 0], noise(3, 8, 6)[1])


def test_a_slides_thumbnail_may_be_as_large_as_the_slide():
    image = noise(32, 32, 3, dtype="uint8")
    with tifffile.TiffWriter("a.svs") as file:
        file.write(image, tile=(16, 16), description="Aperio Image Library\nbase", metadata=None)
        file.write(255 - image, description="Aperio Image Library\nthumbnail", metadata=None)
    assert_same(read_image("a.svs"), image)


@pytest.mark.parametrize("names", [["slide", "thumbnail"], ["label image", "slide", "Macro"], ["slide", "Image1"]])
def test_a_pyramid_is_read_without_its_small_pictures(names, caplog):
    image, path = noise(32, 48, 3, dtype="uint8"), Path("a.ome.tif")
    with tifffile.TiffWriter(path) as file:
        for name in names:
            if name == "slide":
                file.write(image, subifds=1, metadata={"PhysicalSizeX": 2, "PhysicalSizeY": 2})
                file.write(image[::2, ::2], subfiletype=1)
            else:
                file.write(image[:8, :8], metadata={"Name": name})
    assert_same(read_image(path), image)
    assert header(write_image(HERE, "b", image, path)).pixel_size == pytest.approx((2e-6, 2e-6))
    assert not caplog.text


@pytest.mark.parametrize("kind", ["plain", "pages", "geotiff", "jpeg2000"])
@pytest.mark.parametrize(
    ("dtype", "code", "by_band"),
    [("uint16", 0, False), ("int16", 0, False), ("uint8", 255, False), ("uint16", 255, True), ("int16", -9999, True)],
)
def test_a_no_data_code_that_could_be_measured_must_be_in_every_band(kind, dtype, code, by_band):
    image, path, tag = noise(40, 48, 3, dtype=dtype), TIFF, [(42113, "s", 0, str(code))]
    image[0, 0] = image[1, 1, 0] = image[2, 2, :2] = code
    if kind == "plain":
        tifffile.imwrite(path, image, photometric="rgb", extratags=tag)
    elif kind == "pages":
        tifffile.imwrite(path, image.transpose(2, 0, 1), photometric="minisblack", extratags=tag)
    elif kind == "geotiff":
        save_raster(path, image, nodata=code, **UTM)
    else:
        path = save_raster("a.jp2", image, "JP2OpenJPEG", nodata=code, reversible=True, quality=100, **UTM)
    missing = image == code if by_band else np.dstack([(image == code).all(axis=2)] * 3)
    assert_same(decode(path).mask, missing)
    assert_same(decode(path, bands=[1, 0]).mask, missing[..., [1, 0]])


@pytest.mark.parametrize(
    ("dtype", "bands", "empty"), [("uint16", 3, True), ("float32", 2, True), ("uint8", 5, True), ("uint8", 3, False)]
)
def test_a_band_of_nothing_but_its_code_is_no_data_except_in_rgb(dtype, bands, empty):
    image = noise(6, 8, bands, dtype=dtype).clip(1)
    image[..., 1] = 0
    missing = np.zeros(image.shape, bool)
    missing[..., 1] = empty
    path = save_raster(TIFF, image, nodata=0, **UTM)
    assert_same(np.ma.getmaskarray(decode(path)), missing)
    assert_same(np.ma.getmaskarray(decode(path, bands=[1])), missing[..., [1]])
    for output in (np.ma.array(image), np.ma.array(image, mask=missing)):
        found = decode(write_image(HERE, "b", output, path))
        assert_same(np.ma.getmaskarray(found), np.ma.getmaskarray(output))


def test_opaque_alpha_does_not_keep_a_pixel_from_being_no_data():
    image = np.dstack([noise(6, 8, 3, dtype="uint8"), np.full((6, 8), 255, np.uint8)])
    image[0, 0, :3] = image[1, 1, 0] = 0
    path = save_raster(TIFF, image, photometric="rgb", alpha="yes", nodata=0, **UTM)
    assert np.argwhere(decode(path).mask.any(axis=2)).tolist() == [[0, 0]]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("lowest", [0, 1])
def test_an_output_keeps_the_no_data_of_single_bands(dtype, lowest):
    image = np.ma.masked_greater(noise(6, 8, 2, dtype=dtype), 200)
    image[0, 0] = lowest  # the code becomes the type's maximum, or else 0
    for like in (None, save_raster(TIFF, noise(6, 8, 1), **UTM)):
        found = decode(write_image(HERE, "b", image, like))
        assert_same(found.mask, image.mask)
        assert_same(found.filled(0), image.filled(0))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize("empty_rows", [0, 9, 20])
def test_a_measurement_in_a_pngs_alpha_channel_is_kept(dtype, channels, empty_rows):
    image = noise(20, 30, channels, dtype=dtype)
    image[:empty_rows, :, -1] = 0
    Path("a.png").write_bytes(imagecodecs.png_encode(image))
    assert_same(read_image("a.png"), image)
    assert_same(read_image(write_image(HERE, "b", image, Path("a.png"))), image)


def test_a_cut_out_with_a_soft_edge_is_transparent():
    distance = np.hypot(*np.mgrid[-20:20, -20:20])
    alpha = np.clip(80 * (12 - distance), 0, 255).astype(np.uint8)
    Image.fromarray(np.dstack([noise(40, 40, 3, dtype="uint8"), alpha])).save("a.png")
    assert_same(decode(Path("a.png")).mask, np.dstack([alpha == 0] * 3))


@pytest.mark.parametrize("edge", [10, 16])
def test_a_feathered_cut_out_is_transparent(edge):
    alpha = np.clip(255 * (28 - np.hypot(*np.mgrid[-32:32, -32:32])) / edge, 0, 255).astype(np.uint8)
    Image.fromarray(np.dstack([noise(64, 64, 3, dtype="uint8"), alpha])).save("a.png")
    assert_same(decode(Path("a.png")).mask, np.dstack([alpha == 0] * 3))


def test_a_stain_that_saturates_is_no_feathered_cut_out():
    cell = 25 * (28 - np.hypot(*np.mgrid[-32:32, -32:32]))
    stain = np.clip(np.random.default_rng(0).normal(cell, 15), 0, 255).astype(np.uint8)
    image = np.dstack([noise(64, 64, 3, dtype="uint8"), stain])
    Image.fromarray(image).save("a.png")
    assert_same(read_image("a.png"), image)


def test_a_png_output_without_any_data_reads_back_so():
    image = np.ma.array(noise(6, 8, 3, dtype="uint8"), mask=True)
    assert_same(decode(write_image(HERE, "b", image)).mask, image.mask)


def test_a_raster_has_its_grid():
    expected = ("EPSG:32631", (500_005, 4_999_990), (0, -20), (10, 0), None)
    assert header(save_raster(TIFF, noise(6, 8, 1), **UTM)).grid == expected
    assert header(save_raster("a.jp2", noise(48, 48, 1), "JP2OpenJPEG", **UTM)).grid == expected
    assert header(save_raster(TIFF, noise(6, 8, 1), transform=UTM["transform"])).grid == ("", *expected[1:])
    assert header(save_raster(TIFF, noise(6, 8, 1), crs=UTM["crs"])).grid is None


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_the_grid_follows_a_file_that_is_stored_turned(orientation, suffix):
    stored, exif, path = np.arange(12, dtype=np.uint8).reshape(3, 4), Image.Exif(), Path("a" + suffix)
    exif[274] = orientation
    Image.fromarray(stored).save(path, exif=exif)
    Path("a.wld").write_text("1\n0\n0\n4\n100\n0\n")  # x + y - 100 is the stored value
    grid, image = header(path).grid, read_image(path)
    for row, column in np.ndindex(image.shape[:2]):
        assert sum(grid.origin) + row * sum(grid.down) + column * sum(grid.right) - 100 == image[row, column, 0]


def test_a_coordinate_system_has_one_name_however_it_is_spelled():
    def name(spelling):
        return header(save_raster(TIFF, noise(6, 8, 1), **UTM | {"crs": spelling})).grid.system

    assert {name(s) for s in ["EPSG:32633", "+proj=utm +zone=33 +datum=WGS84", "EPSG:32633+5773"]} == {"EPSG:32633"}
    assert {name(s) for s in ["EPSG:4326", "OGC:CRS84", "+proj=longlat +datum=WGS84"]} == {"EPSG:4326"}
    assert name("ESRI:54009") == name("+proj=moll +datum=WGS84") != name("+proj=moll +lon_0=10 +datum=WGS84")


@pytest.mark.parametrize(
    ("name", "world"),
    [("a.tif", "a.tfw"), ("a.png", "a.pgw"), ("a.JPG", "a.JGW"), ("a.jpeg", "a.wld"), ("a.bmp", "a.bpw")],
)
def test_an_output_keeps_a_world_file_and_its_projection(name, world):
    path = Path(name)
    Image.fromarray(noise(6, 8, 3, dtype="uint8")).save(path)
    assert header(path).grid is None
    Path(world).write_text("10\n0\n0\n-20\n500005\n4999990\n")
    Path("a.prj").write_text(CRS.from_epsg(32631).to_wkt(version="WKT1_ESRI"))
    assert is_sidecar(Path(world)) and {Path(world), Path("a.prj")} <= set(sidecars(path))
    assert header(path).grid == header(save_raster("c.tif", noise(6, 8, 1), **UTM)).grid
    assert header(path).pixel_size == (20, 10)
    with rasterio.open(write_image(HERE, "b", noise(3, 16, 1), path)) as file:
        assert (file.crs, file.bounds) == (UTM["crs"], (500_000, 4_999_880, 500_080, 5_000_000))
    Path("a.prj").write_text("Projection UTM")
    with pytest.raises(UserError, match=r"a\.prj .* WKT"):
        header(path)


@pytest.mark.parametrize("sidecar", ["a_rpc.txt", "a_RPC.TXT", "a_RPC.txt", "a.RPB"])
def test_an_output_keeps_the_rpcs_of_a_sidecar(sidecar):
    one, east, north = np.eye(20)[:3].tolist()
    rpcs = RPC(0, 100, 50, 0.1, one, north, 3, 3, 5, 0.1, one, east, 4, 4)
    save_raster("c.tif", noise(6, 8, 1), rpcs=rpcs, rpb=True, rpctxt=True)
    Path("c.RPB" if sidecar == "a.RPB" else "c_RPC.TXT").rename(sidecar)
    tifffile.imwrite(TIFF, noise(6, 8))
    with rasterio.open(write_image(HERE, "b", noise(12, 4, 1), TIFF)) as file:
        moved = file.rpcs
    with RPCTransformer(rpcs) as old, RPCTransformer(moved) as new:
        row, column = old.rowcol(5.03, 50.02, op=float)
        assert new.rowcol(5.03, 50.02, op=float) == pytest.approx((2 * row, column / 2))


def save_named(path, image, names, driver="GTiff", **options):
    height, width, count = image.shape
    with rasterio.open(path, "w", driver, width, height, count, dtype=image.dtype, **options) as file:
        file.write(image.transpose(2, 0, 1))
        file.descriptions = names
    return Path(path)


@pytest.mark.parametrize(
    ("names", "real"),
    [(("VV", "VH"), True), (("B1", "B8A"), True), (("488", "Cy5"), True), (("DAPI", ""), False), (("a", "A"), False),
     (("Band 1", "Band 2"), False), (("Channel:0:0", "Channel:0:1"), False), (("DAPI", "ch2"), False)],
)  # fmt: skip
def test_bands_have_names_only_if_all_are_real(names, real):
    stack = noise(3, 2, 8, 6)
    save_named("gdal.tif", noise(6, 8, 2), names)
    save_named("a.jp2", noise(48, 48, 2), names, "JP2OpenJPEG")
    tifffile.imwrite("a.ome.tif", stack, metadata={"axes": "ZCYX", "Channel": {"Name": list(names)}})
    tifffile.imwrite("imagej.tif", stack, imagej=True, metadata={"Labels": list(names) * 3})
    tifffile.imwrite("manager.tif", stack, imagej=True, metadata={"Info": json.dumps({"ChNames": names})})
    for name in ("gdal.tif", "a.jp2", "a.ome.tif", "imagej.tif", "manager.tif"):
        assert header(Path(name)).band_names == (names if real else None), name


@pytest.mark.parametrize("labels", [["c:1/2 - x.czi", "c:2/2 - x.czi"] * 2, ["x.tif", "y.tif"] * 2, list("wxyz")])
def test_imagej_labels_of_files_or_planes_name_no_channel(labels):
    tifffile.imwrite(TIFF, noise(2, 2, 8, 6), imagej=True, metadata={"Labels": labels, "Info": "any text"})
    assert header(TIFF).band_names is None


@pytest.mark.parametrize(
    ("fourth", "opaque", "count"), [("alpha", True, 3), ("", True, 3), ("nir", False, 4), ("", False, None)]
)
def test_band_names_are_those_of_the_decoded_bands(fourth, opaque, count):
    image, names = noise(6, 8, 4, dtype="uint8"), ("red", "green", "blue", fourth)
    if opaque:
        image[..., 3] = 255
    found = header(save_named(TIFF, image, names, photometric="rgb", alpha="yes"))
    assert (found.bands, found.band_names) == (read_image(TIFF).shape[2], count and names[:count])
