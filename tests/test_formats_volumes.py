"""FITS, NIfTI and DICOM, checked against astropy, nibabel and pydicom; and round trips through every format."""

import gzip
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from astropy.io import fits
from astropy.wcs import WCS
from conftest import FILE_CASES

from stochflow import UserError, read_image
from stochflow.formats import arrays, decode, header, headers, is_image, with_nan, write_image

HERE = Path()
SKY = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 150, "CRVAL2": 2, "CRPIX1": 3, "CRPIX2": 5.5}
AFFINE = np.array([[0, -2, 0, 10], [1.5, 0, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1]])


def noise(*shape, dtype="int16"):
    return np.random.default_rng(0).integers(1, 250, shape).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def dataset(**tags):
    made = pydicom.Dataset()
    made.update(tags)
    return made


def save_dicom(name, pixels, model="MONOCHROME2", bits=12, syntax=None, **tags):
    file = dataset(SOPClassUID=pydicom.uid.CTImageStorage, PatientName="Doe^Jane")
    file.set_pixel_data(pixels, model, bits)
    file.update(tags)
    if syntax == pydicom.uid.RLELossless:
        file.compress(syntax)
    elif syntax:
        file.file_meta.TransferSyntaxUID = syntax
    file.save_as(name, enforce_file_format=True)
    return Path(name)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "uint32", "float32", "float64"])
def test_fits_is_read_from_any_extension(dtype):
    data, table = noise(9, 7, dtype=dtype), fits.BinTableHDU.from_columns([fits.Column("a", "E", array=[1.0])])
    fits.writeto("a.FIT", data)
    fits.HDUList([fits.PrimaryHDU(), table, fits.ImageHDU(data, name="SCI"), fits.ImageHDU(0 * data)]).writeto(
        "b.fits.gz"
    )
    fits.CompImageHDU(data, compression_type="GZIP_1", quantize_level=0).writeto("c.fits.fz")
    for name in ("a.FIT", "b.fits.gz", "c.fits.fz"):
        assert header(Path(name))[:5] == (None, 9, 7, 1, None)
        assert_same(read_image(name), data[::-1, :, None])
        assert_same(fits.getdata(write_image(HERE, "d", read_image(name), Path(name))).astype(dtype), data)


def test_fits_scale_and_blank_are_applied_and_not_passed_on():
    unit = fits.PrimaryHDU(noise(9, 7))
    unit.header.update(BSCALE=0.5, BZERO=-3, BLANK=int(unit.data[2, 3]), BUNIT="Jy", OBJECT="M31")
    unit.writeto("a.fits")
    assert np.isnan(read_image("a.fits")).any()
    assert_same(read_image("a.fits")[::-1, :, 0], fits.getdata("a.fits"))
    with fits.open(write_image(HERE, "b", noise(9, 7, 1, dtype="float32"), Path("a.fits"))) as file:
        file.verify("exception")
        assert {"BSCALE", "BZERO", "BLANK", "BUNIT", "OBJECT"} & set(file[0].header) == {"OBJECT"}


def test_fits_cubes_ask_and_keep_their_third_axis():
    cube = noise(6, 9, 7)
    fits.writeto("a.fits", cube, fits.Header(SKY | {"CTYPE3": "FREQ", "CRVAL3": 1e9}))
    with pytest.raises(UserError, match="--pages"):
        header(Path("a.fits"))
    assert_same(read_image("a.fits", "bands"), cube.transpose(1, 2, 0)[::-1])
    assert_same(read_image("a.fits", "slices"), cube[:, ::-1, :, None])
    for pages, shape, third in [
        ("slices", (6, 9, 7, 2), "FREQ"),
        ("bands", (9, 7, 6), "FREQ"),
        ("bands", (9, 7, 2), None),
    ]:
        assert fits.getheader(write_image(HERE, "b", noise(*shape), Path("a.fits"), pages)).get("CTYPE3") == third


def test_a_fits_file_without_one_image_is_refused():
    fits.HDUList([fits.PrimaryHDU(), *(fits.ImageHDU(noise(4, 4), name=name) for name in "QU")]).writeto("two.fits")
    fits.writeto("spectrum.fits", noise(9))
    for name, cause in {"two.fits": "several images", "spectrum.fits": "no image"}.items():
        with pytest.raises(UserError, match=cause):
            header(Path(name))


@pytest.mark.parametrize(
    "cards",
    [
        {"CDELT1": -0.01, "CDELT2": 0.02, "CROTA2": 30},
        {"CDELT1": -0.01, "CDELT2": 0.02, "PC1_1": 0.8, "PC1_2": 0.6, "PC2_1": -0.6, "PC2_2": 0.8},
        {"PC1_1": 0.01, "PC1_2": 0.002, "PC2_2": 0.01},
        {"CD1_1": -0.01, "CD1_2": 0.003, "CD2_1": 0.002, "CD2_2": 0.01, "A_ORDER": 2, "B_ORDER": 2, "A_1_1": 0.01,
         "B_2_0": 0.02, "CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP"},
    ],
)  # fmt: skip
def test_a_resized_fits_covers_the_same_sky(cards):
    fits.writeto("a.fits", noise(8, 6), fits.Header(SKY | cards))
    old, new = (
        WCS(fits.getheader(path)) for path in ("a.fits", write_image(HERE, "b", noise(4, 18, 1), Path("a.fits")))
    )
    np.testing.assert_allclose(new.calc_footprint(center=False), old.calc_footprint(center=False), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_nifti_keeps_its_space(kind, name):
    volume = kind(noise(6, 8, 3, 2) / 7, AFFINE, dtype="int16")  # which nibabel stores with a slope
    volume.set_qform(AFFINE, 1)
    volume.header.set_xyzt_units("mm", "sec")
    volume.header["pixdim"][4] = 2.5
    volume.to_filename(name)
    data, stack = nibabel.load(name).get_fdata(), read_image(name)
    assert header(Path(name))[:5] == (6, 8, 6, 1, pytest.approx((2e-3, 1.5e-3)))
    np.testing.assert_allclose(stack[4, :, :, 0], data[:, :, 1, 1].T[::-1], rtol=1e-6)
    same = nibabel.load(write_image(HERE, "b", stack, Path(name)))
    np.testing.assert_allclose(same.get_fdata(), data, rtol=1e-6)
    assert (type(same), same.get_filename()) == (kind, "b" + name[1:])
    assert_same(same.affine, AFFINE)
    small = nibabel.load(write_image(HERE, "c", noise(6, 4, 2, 3), Path(name)))
    assert (small.shape, small.header.get_zooms()[:4]) == ((2, 4, 3, 2, 3), (4.5, 4, 3, 2.5))
    for affine in (small.get_sform(), small.get_qform()):
        np.testing.assert_allclose(affine @ (1.5, 3.5, 2, 1), AFFINE @ (5.5, 7.5, 2, 1), atol=1e-5)


def test_nifti_in_colour_or_without_a_unit():
    rgb = noise(6, 8, 1, 3, dtype="uint8")
    nibabel.Nifti1Image(rgb.view([(c, "u1") for c in "RGB"])[..., 0], AFFINE).to_filename("a.nii")
    assert header(Path("a.nii"))[:5] == (None, 8, 6, 3, None)
    assert_same(read_image("a.nii"), rgb[:, :, 0].swapaxes(0, 1)[::-1])


def test_dicom_is_known_by_its_magic():
    for name in ("IM0001", "1.2.840.17", "DICOMDIR", "a.bak"):
        shutil.copy(FILE_CASES / "dicom/ct_rescaled.dcm", name)
    Path("README").write_text("words " * 40)
    assert {path.name for path in HERE.iterdir() if is_image(path)} == {"IM0001", "1.2.840.17"}
    assert_same(read_image("1.2.840.17"), read_image(FILE_CASES / "dicom/ct_rescaled.dcm"))


def test_dicom_values():
    pixels, rgb = noise(9, 7, dtype="uint16"), noise(9, 7, 3, dtype="uint8")
    table = dataset(LUTDescriptor=[256, 0, 16])
    table.add_new("LUTData", "US", [3 * i for i in range(256)])
    cases = [
        ({}, pixels),
        ({"RescaleSlope": 2, "RescaleIntercept": -1024}, 2.0 * pixels - 1024),
        ({"model": "MONOCHROME1"}, 4095 - pixels),
        ({"ModalityLUTSequence": [table]}, 3 * pixels),
        ({"PixelPaddingValue": int(pixels[0, 0])}, np.where(pixels == pixels[0, 0], np.nan, pixels)),
    ]
    for tags, expected in cases:
        assert_same(read_image(save_dicom("a.dcm", pixels, **tags))[..., 0], np.float32(expected))
    assert_same(read_image(save_dicom("a.dcm", rgb, "RGB", 8)), rgb)
    ybr = pydicom.pixels.convert_color_space(rgb, "RGB", "YBR_FULL")
    assert np.abs(read_image(save_dicom("a.dcm", ybr, "YBR_FULL", 8)) - rgb.astype(int)).max() <= 1


@pytest.mark.parametrize("syntax", [None, pydicom.uid.RLELossless, pydicom.uid.DeflatedExplicitVRLittleEndian])
def test_dicom_frames_have_their_own_scale_and_come_out_without_the_patient(syntax):
    frames = noise(3, 8, 6)
    own = [dataset(PixelValueTransformationSequence=[dataset(RescaleSlope=k, RescaleIntercept=0)]) for k in (1, 2, 3)]
    shared = [dataset(PixelMeasuresSequence=[dataset(PixelSpacing=[0.5, 0.25])])]
    path = save_dicom(
        "a.dcm", frames, syntax=syntax, PerFrameFunctionalGroupsSequence=own, SharedFunctionalGroupsSequence=shared
    )
    assert header(path)[:5] == (3, 8, 6, 1, (0.5e-3, 0.25e-3))
    assert_same(read_image(path)[..., 0], np.float32(frames * [[[1]], [[2]], [[3]]]))
    written = write_image(HERE, "b", noise(3, 4, 6, 1, dtype="uint8"), path)
    assert (written.name, header(written)[:5]) == ("b.tif", (3, 4, 6, 1, (1e-3, 0.25e-3)))
    assert b"Doe" not in written.read_bytes()


def save_stacks(stack):
    """One stack (N, H, W) in each format that is compressed."""
    nibabel.Nifti1Image(stack[:, ::-1].T, np.eye(4)).to_filename("a.nii.gz")
    fits.writeto("a.fits.gz", stack[:, ::-1], overwrite=True)
    tifffile.imwrite("a.tif", stack, compression="zlib", metadata={"axes": "ZYX"})
    return [
        Path("a.nii.gz"),
        Path("a.fits.gz"),
        Path("a.tif"),
        save_dicom("a.dcm", stack, syntax=pydicom.uid.RLELossless),
    ]


def test_slices_are_unpacked_once_for_all_threads_and_never_stale(monkeypatch):
    unpacked, order = [], np.random.default_rng(0).permutation(12).tolist()
    copy = shutil.copyfileobj
    monkeypatch.setattr(shutil, "copyfileobj", lambda source, to: (unpacked.append(source.name), copy(source, to)))
    for stack in (noise(12, 9, 7), noise(12, 9, 7)[::-1].copy()):
        for path in save_stacks(stack):
            with ThreadPoolExecutor(4) as pool:
                slices = list(pool.map(lambda i, path=path: decode(path, "slices", i)[..., 0], order))
            np.testing.assert_array_equal(slices, stack[order])
    assert [Path(name).name for name in unpacked] == ["a.nii.gz", "a.fits.gz"] * 2


@pytest.mark.filterwarnings("ignore:File may have been truncated")
def test_limits_hold_from_the_header_and_cut_files_are_refused(monkeypatch):
    paths = save_stacks(noise(12, 30, 20))
    for path in paths:
        content = path.read_bytes()
        cut = gzip.compress(gzip.decompress(content)[:9000]) if path.suffix == ".gz" else content[: len(content) // 2]
        path.write_bytes(cut)
        with pytest.raises(UserError, match=path.name):
            read_image(path, "slices")
    monkeypatch.setattr(headers, "MAX_PIXELS", 599)
    for path in [*paths, FILE_CASES / "other_formats/band_B04.jp2"]:
        with pytest.raises(UserError, match="limit"):
            decode(path, "slices", 0)


def random_output(rng, slices):
    """Any number type, size and channel count, with no-data in no pixel, in whole pixels or in single values."""
    dtype = np.dtype(rng.choice(["u1", "u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]))
    shape = (*([slices] if slices else []), *rng.choice([1, 3, 4, 21, 40], 2), rng.choice([1, 2, 3, 4, 6]))
    missing = np.broadcast_to(rng.random((*shape[:-1], 1)) < rng.choice([0, 0.2, 0.2, 1]), shape)
    if dtype.kind == "f":
        return np.where(missing, np.nan, rng.normal(0, 100, shape)).astype(dtype)
    if shape[-1] != 3 and rng.random() < 0.3:  # a PNG has one alpha for all three
        missing = rng.random(shape) < 0.2
    values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values.flat[0], values.flat[-1] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.ma.array(values, mask=missing)


def test_whatever_is_written_reads_back_equal(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_VALUES", 1000)  # so that small images have several chunks
    rng = np.random.default_rng(0)
    tifffile.imwrite("b.ome.tif", noise(2, 3, 2, 9, 7), metadata={"axes": "ZCTYX"})
    tifffile.imwrite("rgb.tif", noise(9, 7, 3, dtype="uint8"), imagej=True)
    fits.writeto("radio.fits", noise(1, 1, 9, 7))
    tifffile.imwrite(
        "geo.tif", noise(6, 9, 7), extratags=[(33550, "d", 3, (1, 2, 0)), (33922, "d", 6, (0, 0, 0, 5, 9, 0))]
    )
    names = ["fits/uint16_bzero.fits", "nifti/slice.nii.gz", "dicom/ct_rescaled.dcm", "gdal/scale_offset.tif"]
    likes = [FILE_CASES / name for name in [*names, "tagged_stack/imagej_z5.tif", "imagej_lut/green.tif"]]
    for like in [
        None,
        *likes,
        *save_stacks(noise(6, 9, 7)),
        *map(Path, ["b.ome.tif", "rgb.tif", "radio.fits", "geo.tif"]),
    ]:
        for _ in range(14):
            image = random_output(rng, header(like, "slices").slices if like else rng.choice([0, 1, 3]))
            path = write_image(HERE, "out/a.b", image, like, "slices")
            read = read_image(path)
            assert read.shape == image.shape, (like, image.dtype)
            np.testing.assert_array_equal(read, with_nan(image), err_msg=f"{like} {image.dtype} {image.shape}")
