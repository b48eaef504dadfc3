import json
import struct
import sys
import zlib
from pathlib import Path, PurePosixPath

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from conftest import CASES, FILE_CASES
from PIL import Image, ImageOps

from stochflow import UserError, formats, read_image
from stochflow.data.transforms import to_array

EXPECTED = json.loads((CASES / "expected.json").read_text("utf-8"))
SINGLE_FILES = [c for c in json.loads((FILE_CASES / "expected.json").read_text("utf-8")) if c["expect"] == "picture"]
RGB = np.array(Image.open(CASES / "reference.png"))[:40]  # not square, so that swapped axes show
DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float16", "float32", "float64"]


def cases(kind):
    return pytest.mark.parametrize("case", [c for c in EXPECTED if c["expect"] == kind], ids=lambda c: c["file"])


def random_image(rng):
    dtype, shape = np.dtype(rng.choice(DTYPES)), (*rng.integers(16, 30, 2), rng.choice([1, 2, 3, 4, 5, 13]))
    if dtype.kind == "f":
        return rng.normal(0, 100, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@cases("picture")
def test_each_way_of_saving_gives_the_picture(case):
    image, reference = read_image(CASES / case["file"]), np.atleast_3d(Image.open(CASES / case["reference"]))
    assert image.shape == (48, 48, case.get("channels", reference.shape[2]))
    assert np.isnan(image).sum() == case.get("nodata_pixels", 0)
    if "levels" in case:
        assert len(np.unique(image[~np.isnan(image)])) == case["levels"]
    low, high = case["range"]
    error = np.abs((image[..., case.get("bands", slice(None))].astype(float) - low) * 255 / (high - low) - reference)
    assert np.nanmax(error) <= case["max_error"]
    assert np.nanmean(error) <= case["mean_error"]


@pytest.mark.parametrize("case", SINGLE_FILES, ids=lambda c: c["file"])
def test_each_scientific_file_gives_the_picture_quietly_and_can_be_written_like(case, tmp_path, caplog, recwarn):
    path, reference = FILE_CASES / case["file"], np.atleast_3d(Image.open(FILE_CASES / case["reference"]))
    whole = read_image(path)
    image = whole[case["index"]] if "index" in case else whole
    assert (
        image.shape == (48, 48, case.get("channels", reference.shape[2])) == formats.header(path)[1:3] + image.shape[2:]
    )
    assert np.isnan(image).any(axis=2).sum() == case.get("nodata_pixels", 0)
    low, high = case["range"]
    error = np.abs((image.astype(float) - low) * 255 / (high - low) - reference)
    assert np.nanmax(error) <= case["max_error"]
    assert np.nanmean(error) <= case["mean_error"]
    written = formats.write_image(tmp_path, "a", whole, like=path)
    assert_same(read_image(written), whole)
    assert formats.header(written).pixel_size == pytest.approx(formats.header(path).pixel_size)
    assert (caplog.text, list(recwarn)) == ("", [])


@pytest.mark.parametrize("path", sorted((CASES / "bad").iterdir()), ids=lambda p: p.name)
def test_a_bad_file_is_named(path):
    with pytest.raises(UserError, match=path.name):
        read_image(path)


def test_any_tiff_or_npy_comes_back_exactly(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(80):
        image = random_image(rng)
        planar = rng.random() < 0.5
        stored = image.transpose(2, 0, 1) if planar else image
        layout = {"planarconfig": "separate" if planar else "contig"} if image.shape[2] > 1 else {}
        options = {"compression": rng.choice([None, "lzw", "zlib", "zstd"]), "tile": [None, (16, 16)][rng.integers(2)]}
        tifffile.imwrite(
            "a.tif", stored.squeeze(), photometric="minisblack", byteorder=rng.choice(["<", ">"]), **layout, **options
        )
        tifffile.imwrite("b.tif", stored, photometric="minisblack")  # as pages, with no word on the axes
        np.save("c.npy", stored)
        formats.write_image(tmp_path, "d", image)
        for name in ["a.tif", "b.tif", "c.npy", "d.png" if formats.viewable(image) else "d.tif"]:
            pages = "bands" if name == "b.tif" else None
            assert_same(read_image(name, pages), image)
            assert formats.header(tmp_path / name, pages)[:5] == (None, *image.shape, None)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_file_cut_anywhere_is_refused_or_whole(name, tmp_path):
    Image.fromarray(RGB).save(name)
    whole = (tmp_path / name).read_bytes()
    for length in np.random.default_rng(0).integers(0, len(whole), 40):
        (tmp_path / name).write_bytes(whole[:length])
        try:
            assert_same(read_image(name), RGB)
        except UserError as error:
            assert name in str(error)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_agree_with_pillow(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save("a.png", exif=exif)
    tifffile.imwrite("a.tif", RGB, extratags=[(274, "H", 1, orientation)])
    expected = np.array(ImageOps.exif_transpose(Image.open("a.png")))
    for name in ("a.png", "a.tif"):
        assert_same(read_image(name), expected)
        assert formats.header(Path(name))[1:4] == expected.shape


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA"])
def test_modes_agree_with_pillow(mode, suffix):
    picture = Image.fromarray(RGB).convert(mode)
    picture.save("a" + suffix)
    assert_same(read_image("a" + suffix), np.atleast_3d(picture.convert("L" if mode in ("1", "LA") else "RGB")))


def test_tiff_inks_and_inversion():
    cmyk = np.random.default_rng(0).integers(0, 256, (9, 7, 4), np.uint8)
    tifffile.imwrite("cmyk.tif", cmyk, photometric="separated")
    assert np.abs(read_image("cmyk.tif") - np.array(Image.open("cmyk.tif").convert("RGB"), int)).max() <= 1
    gray = RGB[..., 0].astype(np.uint16) * 257
    tifffile.imwrite("white.tif", 65535 - gray, photometric="miniswhite")
    assert_same(read_image("white.tif")[..., 0], gray)
    tifffile.imwrite("jpeg.tif", RGB, compression="jpeg")
    assert np.abs(read_image("jpeg.tif") - RGB.astype(int)).mean() < 8


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 3])
def test_transparent_pixels_are_no_data(dtype, channels, tmp_path):
    alpha = np.full((40, 48, 1), np.iinfo(dtype).max, dtype)
    alpha[:5] = 0
    image = np.dstack([RGB[..., :channels], alpha])
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(image))
    photometric = "rgb" if channels == 3 else "minisblack"
    tifffile.imwrite("a.tif", image, photometric=photometric, extrasamples=[2], software="GIMP")
    for name in ("a.png", "a.tif"):
        assert_same(read_image(name), np.where(alpha > 0, RGB[..., :channels], np.nan).astype(np.float32))


def test_a_fourth_band_that_a_writer_tagged_as_alpha_is_kept():
    image = np.random.default_rng(0).integers(0, 10_000, (20, 30, 4), np.uint16)
    image[:15, :, 3] = 0  # mostly empty, as a stain or the edge of a scene is
    tifffile.imwrite("rgbn.tif", image, photometric="rgb", extrasamples=[2])
    assert_same(read_image("rgbn.tif"), image)


@pytest.mark.parametrize(
    ("dtype", "tag"),
    [
        ("int16", "-9999"),
        ("uint16", "0"),
        ("float32", "-3.4028234663852886e+38"),
        ("float32", "-99.9"),
        ("float32", "nan"),
    ],
)
def test_the_no_data_tag_gives_nan(dtype, tag):
    image = np.arange(1, 21).reshape(4, 5).astype(dtype)
    image[1, 2] = float(tag)
    tifffile.imwrite("a.tif", image, extratags=[(42113, "s", 0, tag)])
    read = read_image("a.tif")[..., 0]
    assert np.argwhere(np.isnan(read)).tolist() == [[1, 2]]
    assert np.nansum(read) == 210 - 8


@pytest.mark.parametrize("channels", [1, 3])
def test_a_tiff_mask_page_marks_no_data(channels):
    valid = RGB[..., 0] > 100
    with tifffile.TiffWriter("a.tif") as file:
        file.write(RGB[..., :channels].squeeze(), metadata=None)
        file.write(valid, subfiletype=4, photometric="mask", metadata=None)
    assert_same(np.isnan(read_image("a.tif")), np.dstack([~valid] * channels))


@pytest.mark.parametrize(("dtype", "name"), [("uint8", "a.png"), ("uint16", "a.tif"), ("int16", "a.tif")])
def test_no_data_in_integers_is_written_as_no_data(dtype, name, tmp_path):
    image = torch.arange(6.0).reshape(1, 2, 3)
    image[0, 1, 1] = torch.nan
    formats.write_image(tmp_path, "a", to_array(image, dtype))
    assert_same(read_image(name), image.permute(1, 2, 0).numpy())


def test_overviews_are_not_images_of_their_own():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(RGB, metadata=None)
        file.write(RGB[::2, ::2], subfiletype=1, metadata=None)
    assert_same(read_image("a.tif"), RGB)


def test_what_is_not_one_real_image_is_refused_with_its_cause():
    np.save("cube.npy", np.zeros((8, 8, 8)))
    np.save("spectra.npy", np.zeros((60, 50, 200)))
    np.save("batch.npy", np.zeros((2, 5, 8, 8, 3)))
    np.save("complex.npy", np.zeros((8, 8), complex))
    tifffile.imwrite("pages.tif", np.zeros((5, 8, 8), np.uint8))
    Image.fromarray(RGB).save("film.gif", save_all=True, append_images=[Image.fromarray(255 - RGB)])
    causes = {"cube.npy": "axis", "batch.npy": "neither", "complex.npy": "complex", "pages.tif": "--pages"}
    for name, cause in (causes | {"film.gif": "animation", "spectra.npy": "axis"}).items():
        with pytest.raises(UserError, match=f"{name}: .*{cause}"):
            read_image(name)


def test_limits_are_checked_on_the_header(tmp_path):
    png = bytearray((CASES / "reference.png").read_bytes())
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "huge.png").write_bytes(png)
    tifffile.imwrite("huge.tif", shape=(20_000, 20_000), dtype="uint8")  # a sparse file
    np.save("bands.npy", np.zeros((4, 4, formats.MAX_BANDS + 1)))
    for name in ("huge.png", "huge.tif", "bands.npy"):
        with pytest.raises(UserError, match="limit"):
            read_image(name)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tifffile", None)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert read_image(CASES / "everyday/rgb8.png").shape == (48, 48, 3)
    with pytest.raises(UserError, match="pip install tifffile"):
        read_image(CASES / "everyday/lzw.tif")


def test_names():
    stems = {"a/b.c.PNG": "a/b.c", "x.nii.gz": "x", "x.FITS.gz": "x", "x.fits.fz": "x", "x.ome.tif": "x.ome"}
    whole = ["1.2.840.113", "IM0001", "a.tif/b", "a.tar.gz", ".png"]
    assert {name: formats.stem(name) for name in [*stems, *whole]} == stems | dict(zip(whole, whole, strict=True))
    rng = np.random.default_rng(0)
    for _ in range(200):
        name = "".join(rng.choice(["a", ".", "é", "İ", "x/y", ".nii", ".fits", ".ome"], 4))
        name = "b" + name + rng.choice([".png", ".TIF", ".tiff", ".npy", ".Jpeg"])
        assert formats.stem(name) == str(PurePosixPath(name).with_suffix(""))
    assert all(formats.is_image(Path(name)) for name in [*stems, "a.svs", "a.JP2", "a.lsm", "a.fts"])
    for name in ["a.tif.msk", "a.tif.ovr", "a.tif.aux.xml", "a.TFW", "DICOMDIR"]:
        assert formats.is_sidecar(Path(name)) and not formats.is_image(Path(name))
    assert "Unpack" in formats.advice(Path("a.tar.gz")) and "OME-TIFF" in formats.advice(Path("a.CZI"))
    assert formats.advice(Path("a.nii.gz")) is formats.advice(Path("notes.txt")) is None
    Path("a.zip").write_bytes(b"PK")
    with pytest.raises(UserError, match=r"a\.zip: .*Unpack"):
        read_image("a.zip")


@pytest.mark.parametrize("suffix", [".tif", ".jp2", ".fits", ".fits.gz", ".nii", ".nii.gz", ".dcm", ".npy"])
def test_a_file_that_is_not_what_its_name_says_is_named_once(suffix):
    path = Path("a" + suffix)
    for content in (b"", b"<html>" * 200):
        path.write_bytes(content)
        for read in (formats.header, formats.decode):
            with pytest.raises(UserError, match=f"^a{suffix}: (?!a{suffix})"):
                read(path)


def test_bands_are_picked_in_any_order():
    path = CASES / "reference.png"
    assert_same(formats.decode(path, bands=[2, 0, 2]).data, read_image(path)[..., [2, 0, 2]])
    for path in (CASES / "reference.png", FILE_CASES / "gdal/sidecar_mask.tif"):
        with pytest.raises(UserError) as error:
            formats.decode(path, bands=[0, 3])
        assert str(error.value) == f"{path}: it has bands 0 to 2, and no band 3"


def test_no_mask_is_made_where_nothing_is_missing():
    np.save("a.npy", RGB.astype(np.float32))
    tifffile.imwrite("a.tif", RGB, extratags=[(42113, "s", 0, "-9999")])
    for path in (Path("a.npy"), Path("a.tif"), CASES / "everyday/rgba_opaque.png"):
        assert formats.decode(path).mask is np.ma.nomask
