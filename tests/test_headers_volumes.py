"""What FITS, NIfTI and DICOM files say about themselves, and how much of it their outputs may repeat."""

import io
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from PIL import Image
from pydicom import uid
from test_formats_volumes import AFFINE, HERE, SKY, assert_same, dataset, noise, save_dicom

from stochflow import UserError, read_image
from stochflow.data import Recipe
from stochflow.data.descriptions import turn_onto
from stochflow.data.folders import items_at
from stochflow.formats import decode, header, write_image
from stochflow.formats.fits import note_passed_over

pytestmark = pytest.mark.filterwarnings("ignore::astropy.wcs.FITSFixedWarning")

SCALED_SKY = SKY | {"CD1_1": -0.01, "CD2_2": 0.01}
PLACED = {"ImagePositionPatient": [10, 20, 30], "ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "PixelSpacing": [2, 3]}


def translated_header(cards, stored, output):
    """The header of an output of shape `output`, whose input has those cards and the shape `stored`."""
    fits.writeto("a.fits", noise(*stored), fits.Header(cards), overwrite=True)
    return fits.getheader(write_image(HERE, "b", noise(*output), Path("a.fits")))


def assert_same_sky(new, old):
    new, old = (WCS(cards, naxis=2).calc_footprint(cards, center=False) for cards in (new, old))
    np.testing.assert_allclose(new, old, rtol=0, atol=1e-8)


def save_extensions(names, name="a.fits"):
    """A file with a different image and place on the sky under each name. PRIMARY names the primary array."""
    units = [] if names[0] == "PRIMARY" else [fits.PrimaryHDU(header=fits.Header({"OBJECT": "M31", "FILTER": "u"}))]
    for number, extension in enumerate(names):
        data, cards = noise(8, 6, dtype="uint16") + number, fits.Header(SCALED_SKY | {"CRVAL1": 150 + number})
        units.append(fits.ImageHDU(data, cards, extension or None) if units else fits.PrimaryHDU(data, cards))
    fits.HDUList(units).writeto(name)
    return Path(name)


def test_fits_outputs_keep_the_sky_and_the_credits_but_nothing_of_the_instrument():
    names = "FILTER FILTNAM1 MAGZP MAGZERO ZP PHOTFLAM GAIN EGAIN SATURATE BUNIT EXPTIME INSTRUME BMAJ RESTFRQ WAVELNTH"
    instrument = dict.fromkeys([*names.split(), "HIERARCH ESO DET GAIN"], 1.5) | {"HISTORY": "CLEAN BMAJ=1.5"}
    true = SCALED_SKY | {"OBJECT": "M31", "DATE-OBS": "2020-01-02", "ORIGIN": "ESO", "COMMENT": "Copyright ESO"}
    written = translated_header(instrument | true, (8, 6), (8, 6, 1))
    assert "1.5" not in written.tostring()
    assert {key: str(written[key]) for key in true} == {key: str(value) for key, value in true.items()}


def test_a_rest_frequency_goes_with_its_axis():
    cards = SCALED_SKY | {"CTYPE3": "VRAD", "RESTFRQ": 1e9, "SPECSYS": "LSRK"}
    assert translated_header(cards, (3, 8, 6), (8, 6, 3))["RESTFRQ"] == 1e9
    assert not {"CTYPE3", "RESTFRQ", "SPECSYS"} & set(translated_header(cards, (3, 8, 6), (8, 6, 2)))


def test_keywords_that_count_pixels_last_only_while_the_size_does():
    cards = {"PIXSCALE": 0.4, "SECPIX1": 0.4, "DATASEC": "[1:6,1:8]", "LTV1": 3}
    assert set(cards) <= set(translated_header(cards, (8, 6), (8, 6, 1)))
    assert not set(cards) & set(translated_header(cards, (8, 6), (4, 3, 1)))


@pytest.mark.parametrize("size", [(80, 60), (40, 90)])
def test_a_plate_solution_covers_the_same_sky(size):
    plate = {"PLTRAH": 14, "PLTRAM": 37, "PLTRAS": 46.9, "PLTDECSN": "-", "PLTDECD": 60, "PLTDECM": 12, "PLTDECS": 59.3}
    plate |= {"CNPIX1": 8861, "CNPIX2": 1709, "XPIXELSZ": 25.3, "YPIXELSZ": 25.3, "EQUINOX": 2000.0}
    plate |= {f"PPO{n}": 0.0 for n in range(1, 7)} | {"PPO3": 176617.0, "PPO6": 177193.0}
    for axis in "XY":
        plate |= {f"AMD{axis}{n}": {1: 67.2, 2: 0.2, 3: 1.1, 4: 1e-5, 8: 2e-6}.get(n, 0.0) for n in range(1, 21)}
    written = translated_header(plate, (80, 60), (*size, 1))
    assert WCS(written).has_celestial
    assert_same_sky(written, fits.getheader("a.fits"))


def test_a_change_of_band_count_keeps_the_parameters_of_a_projection():
    cards = SCALED_SKY | {"CTYPE1": "RA---TPV", "CTYPE2": "DEC--TPV", "PV1_1": 1.0, "PV2_1": 1.0}
    cards |= {"PV1_4": 0.1, "PV2_9": 0.2, "PV1_10": 0.3}
    third_axis = {"CTYPE3": "FREQ", "CD3_3": 1.0, "CD1_3": 0.0, "PV3_1": 1.0}
    written = translated_header(cards | third_axis, (3, 8, 6), (8, 6, 1))
    assert {key: written.get(key) for key in cards} == cards
    assert not set(third_axis) & set(written)


@pytest.mark.parametrize(
    ("names", "pages", "science"),
    [
        (["SCI", "ERR", "DQ", "SCI", "ERR", "DQ"], None, [0, 3]),
        (["CCD1", "CCD1.WEIGHT", "CCD2", "CCD10"], None, [0, 2, 3]),
        (["EXP1", "MASK1", "EXP2"], None, [0, 2]),
        (["N1", "S1"], "slices", [0, 1]),
        (["PRIMARY", ""], "slices", [0, 1]),
    ],
)
@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz"])
def test_detectors_are_a_stack_and_keep_their_own_coordinates(names, pages, science, name):
    path = save_extensions(names, name)
    stack = np.stack([noise(8, 6, 1, dtype="uint16")[::-1] + number for number in science])
    assert_same(read_image(path, pages), stack)
    assert_same(decode(path, pages, 1).data, stack[1])
    output = noise(len(science), 4, 9, 2, dtype="uint16")
    written = write_image(HERE, "b", output, path, pages)
    assert_same(read_image(written, pages), output)
    with fits.open(written) as new, fits.open(path) as old:
        new.verify("exception")
        for unit, number in zip(new[1:], science, strict=True):
            source = old[number - len(names)].header
            assert_same_sky(unit.header, source)
            assert unit.header.get("EXTNAME") == source.get("EXTNAME")
            assert unit.header.get("OBJECT") == old[0].header.get("OBJECT")
            assert "FILTER" not in unit.header


def test_detectors_each_have_their_own_scale():
    units = [fits.ImageHDU(noise(8, 6), name="SCI") for _ in range(2)]
    units[1].header["BSCALE"] = 0.5
    fits.HDUList([fits.PrimaryHDU(), *units]).writeto("a.fits")
    assert_same(read_image("a.fits")[:, ::-1, :, 0], np.float32([noise(8, 6), noise(8, 6) / 2]))


@pytest.mark.parametrize(
    "names",
    [["SCI", "ERR", "DQ", "AREA"], ["PRIMARY", "MASK", "UNCERT"], ["IMAGE", "VARIANCE"], ["WHT"], ["ERR", "SCI"]],
)
def test_errors_weights_and_masks_are_not_images(names):
    first = names.index("SCI") if "SCI" in names else 0
    assert_same(read_image(save_extensions(names)), noise(8, 6, 1, dtype="uint16")[::-1] + first)


@pytest.mark.parametrize("names", [["PRIMARY", ""], ["PRIMARY", "SCI"], ["", ""], ["FUV", "NUV"]])
def test_further_images_of_unknown_meaning_are_refused(names):
    with pytest.raises(UserError, match=r"several images.*--pages slices"):
        header(save_extensions(names))


def test_extensions_that_are_passed_over_are_named_once(capsys):
    note_passed_over.cache_clear()
    for number, names in enumerate([["SCI", "ERR"], ["SCI", "MODEL", "DQ"], ["SCI", "MODEL"], ["SCI", "SKY", "MODEL"]]):
        read_image(save_extensions(names, f"{number}.fits"))
    first, second = capsys.readouterr().err.splitlines()
    assert "(MODEL)" in first and "(MODEL, SKY)" in second


@pytest.mark.parametrize(
    ("fine", "coarse", "name"),
    [("float32", "uint8", None), ("uint16", "uint8", None), ("float32", "int32", "APERTURE")],
)
def test_an_extension_of_coarser_numbers_is_no_detector(fine, coarse, name):
    image, mask = noise(8, 6, dtype=fine), np.ones((8, 6), coarse)
    fits.HDUList([fits.PrimaryHDU(image), fits.ImageHDU(mask, name=name)]).writeto("a.fits")
    assert_same(read_image("a.fits")[::-1, :, 0], image)
    fits.HDUList([fits.PrimaryHDU(mask), fits.ImageHDU(image)]).writeto("b.fits")
    with pytest.raises(UserError, match="several images"):
        header(Path("b.fits"))


def on_sky(name, side, degrees, **changes):
    """The item of a square image that is that many degrees wide."""
    cards = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 0.0, "CRVAL2": 70.0}
    cards |= {"CRPIX1": side / 4 + 0.5, "CRPIX2": side / 2 + 0.5, "CDELT1": -degrees / side, "CDELT2": degrees / side}
    fits.writeto(name, noise(side, side), fits.Header(cards | changes), overwrite=True)
    return items_at(Path(name), Recipe())[0]


@pytest.mark.parametrize("degrees", [1e-4, 0.1, 40])
def test_fits_partners_must_cover_the_same_sky(degrees):
    source = on_sky("a.fits", 200, degrees)
    assert turn_onto(on_sky("b.fits", 600, degrees), source) == 0
    assert turn_onto(on_sky("b.fits", 200, degrees, CRPIX1=50.7), source) == 0
    assert turn_onto(on_sky("b.fits", 200, degrees, CRPIX1=51.5), source) is None
    assert turn_onto(on_sky("b.fits", 200, degrees, CRVAL1=180.0), source) is None
    assert turn_onto(on_sky("b.fits", 200, degrees, CDELT2=-degrees / 200), source) not in (0, None)


def test_a_sky_grid_begins_at_the_top_left_pixel():
    x, y, z = on_sky("a.fits", 8, 0.01).header.grid.origin
    expected = WCS(fits.getheader("a.fits")).wcs_pix2world(0, 7, 0)
    np.testing.assert_allclose(np.degrees([np.arctan2(y, x), np.arcsin(z)]), expected, atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [{"CTYPE1": "LINEAR"}, {"EQUINOX": 1950.0}, {"A_ORDER": 2}, {"PV1_1": 1.0}, {"CDELT1": 0.0}, {"CRVAL1": "none"},
     {"CD1_1": -0.01, "CD2_2": 0.01, "PC1_1": 1.0}],
)  # fmt: skip
def test_unusual_or_broken_coordinates_give_no_grid(changes):
    assert on_sky("a.fits", 8, 0.01, **changes).header.grid is None


def test_detectors_of_two_shapes_are_refused():
    fits.HDUList([fits.PrimaryHDU(), *(fits.ImageHDU(noise(n, 4), name=f"CCD{n}") for n in (4, 5))]).writeto("a.fits")
    with pytest.raises(UserError, match=r"CCD4, CCD5.*differ in shape; save each"):
        header(Path("a.fits"), "slices")


def test_bytes_after_the_last_fits_image_are_ignored():
    path = Path("a.fits")
    fits.writeto(path, noise(8, 6))
    path.write_bytes(path.read_bytes() + b" " * 2880)
    assert read_image(path).shape == (8, 6, 1)


def save_nifti(data, **fields):
    """A file with AFFINE as its sform and qform, and then those fields set without any of nibabel's checks."""
    volume = nibabel.Nifti1Image(data, AFFINE)
    volume.set_qform(AFFINE, 1)
    volume.to_filename("a.nii")
    with Path("a.nii").open("r+b") as file:
        stored = nibabel.Nifti1Header(file.read(348))
        for name, value in fields.items():
            stored[name] = value
        file.seek(0)
        file.write(stored.binaryblock)
    return Path("a.nii")


@pytest.mark.parametrize(
    ("fields", "millimetres"),
    [({}, 1), ({"sform_code": 0}, 1), ({"qoffset_x": 99}, 1), ({"quatern_b": 5}, 1), ({"xyzt_units": 1}, 1000)],
)
def test_a_nifti_grid_places_every_decoded_pixel(fields, millimetres):
    data = np.arange(6 * 8 * 3, dtype="int16").reshape(6, 8, 3)
    path = save_nifti(data, **fields)
    grid, stack = header(path).grid, read_image(path)[..., 0]
    assert grid.system == "RAS"
    for place in np.ndindex(stack.shape):
        voxel = np.argwhere(data == stack[place])[0]
        found = grid.origin + np.dot(place, [grid.onward, grid.down, grid.right])
        np.testing.assert_allclose(found / millimetres, (AFFINE @ [*voxel, 1])[:3], atol=1e-5)


def test_a_nifti_grid_says_only_what_is_known():
    assert header(save_nifti(noise(6, 8, 3), sform_code=0, qform_code=0)).grid is None
    assert header(save_nifti(noise(6, 8, 3), srow_x=0, srow_y=0, srow_z=0)).grid is None
    assert header(save_nifti(noise(6, 8))).grid.onward is None
    assert header(save_nifti(noise(6, 8, 3, 2))).grid.onward is None


@pytest.mark.parametrize("start", [(0, 1.5), (1, -1.5)])
def test_a_careless_pixdim_survives_resizing(start):
    path = save_nifti(noise(6, 8, 3), pixdim=[*start, 2, 3, 1, 1, 1, 1])
    small = nibabel.load(write_image(HERE, "b", noise(3, 4, 2, 1), path))
    np.testing.assert_allclose(small.get_qform() @ (1.5, 3.5, 2, 1), AFFINE @ (5.5, 7.5, 2, 1), atol=1e-5)


def dicom_header(**tags):
    return header(save_dicom("a.dcm", noise(8, 6), **tags))


def test_a_dicom_grid_is_in_ras():
    assert dicom_header(**PLACED).grid == ("RAS", (-10, -20, 30), (0, 0, -2), (0, -3, 0), None)
    for name, value in [*((name, None) for name in PLACED), ("ImageOrientationPatient", [0] * 6), ("PixelSpacing", 1)]:
        assert dicom_header(**PLACED | {name: value}).grid is None


@pytest.mark.parametrize(("xs", "onward"), [((1, 3, 5), (-2, 0, 0)), ((1, 3, 9), None), ((1, 1, 1), None)])
def test_dicom_frames_have_a_step_if_they_are_evenly_spaced(xs, onward):
    own = [dataset(PlanePositionSequence=[dataset(ImagePositionPatient=[x, 0, 0])]) for x in xs]
    shared = dataset(
        PixelMeasuresSequence=[dataset(PixelSpacing=[2, 3])],
        PlaneOrientationSequence=[dataset(ImageOrientationPatient=[0, 1, 0, 0, 0, -1])],
    )
    groups = {"PerFrameFunctionalGroupsSequence": own, "SharedFunctionalGroupsSequence": [shared]}
    grid = header(save_dicom("a.dcm", noise(3, 8, 6), **groups)).grid
    assert grid == ("RAS", (-1, 0, 0), (0, 0, -2), (0, -3, 0), onward)


def test_a_study_or_series_stands_in_for_an_unknown_patient():
    uids = {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.3"}
    for real in ("P17", "anon17", "0010"):
        assert dicom_header(PatientID=real, **uids).patient == real
    for placeholder in ("", "Anonymous", "ANON_ID", "000000", "N/A", "XXXX", "Patient ID", "***"):
        assert dicom_header(PatientID=placeholder, **uids).patient == "1.2"
    assert dicom_header(SeriesInstanceUID="1.3").patient == "1.3"
    assert dicom_header().patient == ""


CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ImageType": ["DERIVED", "SECONDARY"]}


@pytest.mark.parametrize(
    ("tags", "aside"),
    [
        ({"Modality": "CT", "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "a CT scout"),
        ({"Modality": "MR", "SeriesDescription": "3-plane localizer"}, "an MR scout"),
        ({"Modality": "CT", "ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, "a screen capture"),
        (CAPTURE | {"Modality": "CT", "SeriesDescription": "Dose Report"}, "a screen capture"),
        (CAPTURE | {"Modality": "MR", "BurnedInAnnotation": "YES"}, "a screen capture"),
        ({"Modality": "CT", "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"], "SeriesDescription": "Low dose"}, ""),
        (CAPTURE | {"Modality": "CT", "ConversionType": "WSD"}, ""),
        (CAPTURE | {"Modality": "CR", "BurnedInAnnotation": "YES", "SeriesDescription": "Screening"}, ""),
        (CAPTURE | {"Modality": "SM", "SamplesPerPixel": 3}, ""),
    ],
)
def test_scouts_and_screen_captures_are_put_aside(tags, aside):
    assert dicom_header(**tags).aside == aside


def save_without_pixels(name, kind):
    file = dataset(SOPClassUID=kind, SOPInstanceUID="1.2")
    file.file_meta = pydicom.dataset.FileMetaDataset()
    file.save_as(name, implicit_vr=True, enforce_file_format=True)
    return Path(name)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("DICOMDIR", uid.MediaStorageDirectoryStorage),
        ("DIRFILE", uid.MediaStorageDirectoryStorage),
        ("report.dcm", uid.BasicTextSRStorage),
        ("PS1", uid.GrayscaleSoftcopyPresentationStateStorage),
    ],
)
def test_a_dicom_file_without_pixels_is_put_aside_and_cannot_be_decoded(name, kind):
    path = save_without_pixels(name, kind)
    assert header(path).aside == "a DICOM file without an image"
    with pytest.raises(UserError, match=f"{name}: .*holds no image"):
        decode(path)


def test_a_truncated_dicom_image_is_not_passed_over():
    with pytest.raises(UserError, match="truncated"):
        header(save_without_pixels("a.dcm", uid.CTImageStorage))


def test_a_radiograph_has_its_detectors_pixel_size():
    assert dicom_header(ImagerPixelSpacing=[0.5, 0.25]).pixel_size == (0.5e-3, 0.25e-3)
    assert dicom_header(ImagerPixelSpacing=[0.5, 0.25], PixelSpacing=[2, 1]).pixel_size == (2e-3, 1e-3)


def test_a_range_of_padding_may_end_at_zero():
    pixels = np.int16([[-9, -5, -2, 0, 1]])
    path = save_dicom("a.dcm", pixels, PixelPaddingValue=-5, PixelPaddingRangeLimit=0)
    assert decode(path).mask.ravel().tolist() == [False, True, True, True, False]


@pytest.mark.parametrize(("implicit", "little"), [(True, True), (False, True), (False, False)])
def test_dicom_without_a_preamble(implicit, little):
    pixels = noise(8, 6)
    file = pydicom.Dataset(pydicom.dcmread(save_dicom("a.dcm", pixels, RescaleIntercept=-1024)))
    bare = dataset(**{element.keyword: element.value for element in file})
    bare.PixelData = pixels.astype("<i2" if little else ">i2").tobytes()
    bare.save_as("old.dcm", implicit_vr=implicit, little_endian=little)
    assert b"DICM" not in Path("old.dcm").read_bytes()
    assert_same(read_image("old.dcm")[..., 0], np.float32(pixels - 1024))


def save_compressed(syntax, implicit=False, **tags):
    """A JPEG in a DICOM file that claims that transfer syntax, and the pixels of the JPEG."""
    pixels, jpeg = noise(8, 6, dtype="uint8"), io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG")
    file = pydicom.dcmread(save_dicom("a.dcm", pixels, bits=8, **tags))
    file.file_meta.TransferSyntaxUID = syntax
    file.PixelData = pydicom.encaps.encapsulate([jpeg.getvalue()])
    file["PixelData"].is_undefined_length = True
    pydicom.dcmwrite("a.dcm", file, implicit_vr=implicit, little_endian=True, force_encoding=True)
    return Path("a.dcm"), np.array(Image.open(jpeg))


@pytest.mark.filterwarnings("ignore:Expected explicit VR")
def test_jpeg_in_an_implicit_data_set():
    path, pixels = save_compressed(uid.JPEGBaseline8Bit, implicit=True)
    assert_same(read_image(path)[..., 0], pixels)


@pytest.mark.skipif(pydicom.pixels.get_decoder(uid.HTJ2K).is_available, reason="its decoder is installed")
def test_a_missing_decoder_is_named_and_does_not_hide_a_scout():
    path, _ = save_compressed(uid.HTJ2KLossless, Modality="CT", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    assert header(path).aside
    with pytest.raises(UserError, match="pip install pylibjpeg pylibjpeg-openjpeg"):
        decode(path)
