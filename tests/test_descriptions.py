"""What files say of themselves decides how they are paired, split and checked."""

import re
import shutil
from contextlib import nullcontext
from itertools import product

import nibabel
import numpy as np
import pydicom
import pytest
import rasterio
import torch
from conftest import fit, make_floats, make_pairs, save_png
from PIL import Image
from pydicom import uid
from scipy import ndimage

import stochflow
from stochflow import UserError, read_image, sample, tasks, train
from stochflow.data import channel_files
from stochflow.pixels import fill_small_gaps
from stochflow.run import checkpoints

PLACE = np.array([[2.0, 0, 0, -30], [0, 2, 0, 12], [0, 0, 3, 5], [0, 0, 0, 1]])


def smooth(rng, *shape, sigma=1):
    x = ndimage.gaussian_filter(rng.normal(size=shape), sigma)
    return (500 + 100 * x / x.std()).astype("f4")


def load(root, **flags):
    return tasks.load(tasks.configure({"data": str(root), **flags}))


def save_volume(path, volume, orientation=((0, 1), (1, 1), (2, 1)), affine=PLACE):
    """The same volume in the same place, with its axes stored in that order and direction."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(volume, affine).as_reoriented(np.array(orientation)), path)


def save_raster(path, image, left=500_000, crs="EPSG:32633", names=None, pixel=(10, 10)):
    path.parent.mkdir(parents=True, exist_ok=True)
    place = {"crs": crs, "transform": rasterio.Affine(pixel[1], 0, left, 0, -pixel[0], 4e6)}
    with rasterio.open(
        path, "w", "GTiff", image.shape[2], image.shape[1], len(image), dtype="float32", **place
    ) as file:
        file.write(image)
        file.descriptions = names or [None] * len(image)


def save_slice(path, image, patient, **tags):
    file = pydicom.Dataset()
    file.set_pixel_data(image.astype("u2"), "MONOCHROME2", 16)
    file.update({"SOPClassUID": uid.CTImageStorage, "Modality": "CT", "PatientID": patient, **tags})
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)


def translate(run, path, *flags):
    sample.main([str(run), "--out", "out", "--input", str(path), *flags])


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
@pytest.mark.parametrize("signs", [(-1, 1, 1), (1, -1, -1), (-1, -1, 1)])
@pytest.mark.parametrize("affine", [PLACE, np.eye(4)])
def test_a_partner_and_a_mask_are_turned_onto_their_source(axes, signs, affine, tmp_path):
    rng, stored = np.random.default_rng(0), list(zip((*axes, 2), signs, strict=True))
    for i in range(4):
        volume = smooth(rng, 8, 10, 4)
        save_volume(tmp_path / f"data/trainA/{i}.nii", volume, affine=affine)
        save_volume(tmp_path / f"data/trainB/{i}.nii", 2 * volume, stored, affine)
        save_volume(tmp_path / f"data/trainMasks/{i}.nii", (volume > 500).astype("f4"), stored, affine)
    for split in load("data", paired=True, size=8).values():
        torch.testing.assert_close(2 * split["source"].pixels(), split["target"].pixels())
    for images in load("data", paired=True, patch=8)["train"].values():
        for item in images.whole:
            assert item.mask().bool().equal(item.read() > (500 if item.read().mean() < 750 else 1000))


def test_unpaired_volumes_face_one_way_and_a_run_refuses_other_planes(tmp_path):
    rng, ramp = np.random.default_rng(0), 100 * np.arange(8, dtype="f4")[:, None, None]
    for i in range(4):
        save_volume(tmp_path / f"data/trainA/a{i}.nii", smooth(rng, 8, 8, 8) + ramp)
        save_volume(tmp_path / f"data/trainB/b{i}.nii", smooth(rng, 8, 8, 8) + ramp, [(0, -1), (1, 1), (2, 1)])
    for images in load("data")["train"].values():
        assert images.pixels()[..., -1].mean() > images.pixels()[..., 0].mean() + 400
    run, sagittal = fit("--data", "data", "--no-invert"), [(2, 1), (0, 1), (1, 1)]
    save_volume(tmp_path / "new.nii", smooth(rng, 8, 8, 8) + ramp, sagittal)
    with pytest.raises(UserError, match=r"new.nii has sagittal slices.*trained on axial"):
        translate(run, "new.nii")
    translate(run, "new.nii", "--any-units")
    translate(run, "data/trainA")
    for path in tmp_path.glob("data/trainB/*"):
        save_volume(path, smooth(rng, 8, 8, 8), sagittal)
    with pytest.raises(UserError, match=r"sources are axial.*are sagittal"):
        load("data")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"left": 500_030}, "3.0 px apart"),
        ({"pixel": (20, 20)}, "same region"),
        ({"crs": "EPSG:32634"}, "32633 and EPSG:32634"),
    ],
)
def test_partners_and_channel_files_on_other_ground_are_refused(change, cause, tmp_path):
    rng = np.random.default_rng(0)
    for i in range(10):
        for name in (f"pairs/trainA/{i}.tif", f"bands/trainA/{i}_VV.tif", f"bands/trainB/{i}_VV.tif"):
            save_raster(tmp_path / name, smooth(rng, 1, 8, 8))
        for name in (f"pairs/trainB/{i}.tif", f"bands/trainA/{i}_VH.tif"):  # coarser, and off by a rounding error
            save_raster(tmp_path / name, smooth(rng, 1, 4, 4), left=500_000.2, pixel=(20, 20))
    loads = {"pairs/trainB/3.tif": {"paired": True}, "bands/trainA/3_VH.tif": {"channel_files": ("VV", "VH")}}
    for name, flags in loads.items():
        load(name[:5], **flags)
        save_raster(tmp_path / name, smooth(rng, 1, 8, 8), **change)
        with pytest.raises(UserError, match=f"trainA/3.*{name}.*{cause}"):
            load(name[:5], **flags)
        load(name[:5], headers=False, **flags)


def test_band_names_counts_and_pixel_widths_are_compared(tmp_path):
    rng, names = np.random.default_rng(0), ["VV", "VH", "angle", "height"]
    for i in range(10):
        for side in "AB":
            save_raster(tmp_path / f"data/train{side}/{i}.tif", smooth(rng, 4, 8, 8), names=names)
    save_raster(tmp_path / "data/trainA/0.tif", smooth(rng, 4, 8, 8), names=["HH", "HV", *names[2:]])
    run = fit("--data", "data", "--bands", "0,1", "--no-invert")
    for bands, described, cause in [
        (4, {"names": ["VH", "VV", *names[2:]]}, "bands vh, vv, and the run was trained on vv, vh"),
        (3, {}, "3 bands, and the run picked its own from 4"),
        (4, {"pixel": (10, 20)}, "pixels of 10 m by 20 m"),
    ]:
        save_raster(tmp_path / "new.tif", smooth(rng, bands, 8, 8), **described)
        with pytest.raises(UserError, match=cause):
            translate(run, "new.tif")
    with pytest.raises(UserError, match="5 bands"):
        stochflow.load(run)(smooth(rng, 16, 16, 5))
    save_raster(tmp_path / "new.tif", smooth(rng, 2, 8, 8), names=["vv", "vh"])  # the names show that it fits
    translate(run, "new.tif")
    save_raster(tmp_path / "data/trainA/odd.tif", smooth(rng, 4, 8, 8), names=names[::-1])
    with pytest.raises(UserError, match="one order"):
        load("data")
    save_raster(tmp_path / "data/trainA/odd.tif", smooth(rng, 5, 8, 8))
    with pytest.raises(UserError, match=r"4 bands and \S+odd.tif has 5"):
        load("data", bands=(0, 1))


def apart(dataset, unit):
    found = [{unit(name) for images in split.values() for name in images.names} for split in dataset.values()]
    return sum(map(len, found)) == len(set().union(*found))


@pytest.mark.parametrize("folder", ["", "visit{i}/"])
def test_a_patient_stays_in_one_split_and_is_never_stored(folder, tmp_path, capsys):
    rng = np.random.default_rng(0)
    for side in "AB":
        for patient in range(6):
            for i in range(4):
                path = tmp_path / f"data/train{side}/{folder.format(i=i)}{patient}-{i}.dcm"
                save_slice(path, smooth(rng, 8, 8), f"SECRET{patient}")
    save_slice(
        tmp_path / "data/trainB/9-9.dcm", smooth(rng, 8, 8), "SECRET0", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]
    )
    dataset = load("data")
    assert apart(dataset, lambda name: name[-7]) and sum(len(split["target"]) for split in dataset.values()) == 24
    fit("--data", "data", "--no-invert", "--out", "run")
    said = capsys.readouterr().err
    assert "9-9.dcm, which is a CT scout" in said and "by patient" in said and "SECRET" not in said
    kept = [path for name in ("run", "cache") for path in (tmp_path / name).rglob("*") if path.is_file()]
    assert not any(b"SECRET" in path.read_bytes() for path in kept)


def test_unpaired_volumes_of_one_name_stay_together_and_an_older_run_keeps_its_split(tmp_path):
    rng = np.random.default_rng(0)
    for name in (f"{side}/p{i}.nii" for side in ("trainA", "trainB") for i in range(6)):
        save_volume(tmp_path / "data" / name, smooth(rng, 8, 8, 3))
    assert apart(load("data"), lambda name: name[:2]) and not apart(load("data", headers=False), lambda x: x[:2])
    run = train.train({"data": "data", "out": "run", "steps": 1, "width": 8, "headers": False, "invert": False})
    older = checkpoints.load(run)
    del older["options"]["headers"]
    torch.save(older | {"format": 3}, run / checkpoints.FILE)
    assert checkpoints.load(train.main(["--out", "run", "--steps", "2"]))["step"] == 2


@pytest.mark.parametrize(
    "names", [("{}_S1Hand", "{}_S2Hand", "{}_LabelHand"), ("ct_{}", "mr_{}", "{}"), ("{}", "hr{}_x2", "m-{}")]
)
def test_partners_may_differ_by_a_fixed_prefix_or_suffix(names, tmp_path):
    root = make_pairs(tmp_path / "data", test=0)
    for part, name in zip(("A", "B", "Masks"), names, strict=True):
        for path in list(root.glob(f"train{part}/*")):
            path.rename(path.with_stem(name.format(path.stem[1:])))
    next(root.glob("trainB/*")).unlink()
    splits = load(root, paired=True, crop=0.0).values()
    assert sum(len(split["source"]) for split in splits) == 23
    for source, target in (pair for split in splits for pair in zip(*split.values(), strict=True)):
        assert (source.read() + target.read() == 255).all() and (target.mask() > 0).equal(target.read() > 127)


def test_names_are_matched_no_more_loosely_than_they_must_be(tmp_path):
    image = np.zeros((8, 8), "u1")
    for i in range(12):
        for name in ("trainA/summer_{}", "trainB/winter_{}", "trainMasks/summer_{}_mask"):
            save_png(tmp_path / f"data/{name.format(i)}.png", image + i)
    assert [all(item.mask is None for item in images) for images in load("data")["train"].values()] == [False, True]
    for names, match in [(("x_1_radar", "x_1_optical"), True), (("paris", "tokyo"), False), (("x_1", "x_2"), False)]:
        shutil.rmtree("data/test", ignore_errors=True)
        for side, name in zip("AB", names, strict=True):
            save_png(tmp_path / f"data/test/{side}/{name}.png", image + 99)
        with nullcontext() if match else pytest.raises(UserError, match="share a stem"):
            assert len(load("data", paired=True)["test"]["target"]) == 1


def test_studies_stay_whole_where_all_files_name_one_patient(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for side, study, i in product("AB", range(5), range(4)):
        save_slice(
            tmp_path / f"data/train{side}/{study}-{i}.dcm", smooth(rng, 8, 8), "123", StudyInstanceUID=f"1.{study}"
        )
    assert apart(load("data"), lambda name: name[0]) and "fewer than 3 patients" in capsys.readouterr().err


def test_a_placeholder_affine_says_nothing_and_held_out_planes_are_checked(tmp_path):
    rng = np.random.default_rng(0)
    for i in range(4):
        save_volume(tmp_path / f"data/trainA/{i}.nii", smooth(rng, 8, 8, 8))
        save_volume(tmp_path / f"data/trainB/{i}.nii", smooth(rng, 8, 8, 8), affine=np.diag([-1.0, -1, 1, 1]))
    assert load("data", paired=True)["train"]["target"].paired
    save_volume(tmp_path / "data/testA/new.nii", smooth(rng, 8, 8, 8), [(2, 1), (0, 1), (1, 1)])
    with pytest.raises(UserError, match=r"new\.nii has sagittal"):
        load("data")


def test_divided_ct_values_are_refused():
    rng, radius = np.random.default_rng(0), np.hypot(*np.mgrid[-12:12, -12:12])
    scans = [
        np.where(radius < r, smooth(rng, 24, 24) / 2 - 200, -1000) + rng.normal(0, 8, (24, 24))
        for r in rng.uniform(8, 13, 21)
    ]
    flow = stochflow.fit(scans[1:], scans[1:], steps=1, width=8, nodata="none")
    assert flow(scans[0], steps=1).shape == (24, 24)
    with pytest.raises(UserError, match="the run has seen"):
        flow(scans[0] / 10)


def test_a_slice_and_a_file_of_one_name_get_a_message(folder):
    np.save(folder / "trainA/c.npy", np.zeros((2, 8, 8, 3), "u1"))
    np.save(folder / "trainA/c#0001.npy", np.zeros((8, 8, 3), "u1"))
    with pytest.raises(UserError, match="Rename one"):
        load(folder)


def test_a_batch_size_does_not_lift_the_limit_on_bands():
    with pytest.raises(UserError, match="301 bands is past the limit"):
        stochflow.fit(*np.random.default_rng(0).random((2, 6, 4, 4, 301)), batch=8, channels_first=False)


def test_notes_say_when_targets_look_like_classes_or_lose_their_detail(tmp_path, capsys):
    rng = np.random.default_rng(0)
    make_floats(tmp_path / "masks", lambda _: smooth(rng, 8, 8, 1), lambda _, x: 10 * (x > 500))
    make_floats(tmp_path / "finer", lambda _: smooth(rng, 8, 8, 1), lambda *_: smooth(rng, 16, 16, 1))
    load("masks", paired=True)
    assert "only 0, 10, and so look like classes" in capsys.readouterr().err
    load("finer", paired=True)
    said = capsys.readouterr().err
    assert "--size 16 keeps it" in said and "classes" not in said


# Values.


def well(rng, cells, ground):
    """Simulated: fluorescent cells over a camera's offset and noise, in 16 bits."""
    spots = np.zeros((32, 32))
    spots[tuple(rng.integers(32, size=(2, cells)))] = rng.uniform(1e5, 3e5, cells)
    return (ground + ndimage.gaussian_filter(spots, 2) + rng.normal(0, 6, spots.shape)).clip(0).astype("u2")


@pytest.mark.parametrize("ground", [100, 10])
@pytest.mark.parametrize("cells", [4, 40])
def test_divided_values_are_refused_and_an_empty_well_is_not(ground, cells):
    rng = np.random.default_rng(0)
    sources, targets = ([well(rng, cells, ground) for _ in range(20)] for _ in range(2))
    flow, new = stochflow.fit(sources, targets, steps=1, width=8, invert=False), well(rng, cells, ground)
    for usual in (new, well(rng, 0, ground), well(rng, 1, ground), new // 2):
        assert flow(usual, steps=1).shape == new.shape
    for divisor in (10, 16):
        with pytest.raises(UserError, match="the run has seen"):
            flow(new // divisor)


def test_every_training_image_is_accepted_alone_and_other_ranges_are_not():
    rng = np.random.default_rng(0)
    images = [rng.random((16, 16)) * top for top in (0.5, *[250] * 200)]
    assert stochflow.fit(images, images[::-1], steps=1, width=8)(images[0], steps=1).shape == (16, 16)
    flow = stochflow.fit(*rng.random((2, 12, 8, 8, 1)), steps=1, width=8)
    with pytest.raises(UserError, match="the run has seen"):
        flow(2 * rng.random((8, 8, 1)) - 1)


def test_an_image_with_one_empty_band_is_refused():
    sources, targets = np.random.default_rng(0).random((2, 12, 8, 8, 2))
    with pytest.raises(UserError, match="band 1 holds nothing but no-data"):
        stochflow.fit(sources, targets, steps=1, width=8)(sources[0] * [1, np.nan])


def test_small_gaps_are_interpolated_and_large_ones_stay():
    ramp = torch.arange(20.0).expand(1, 1, 20, 20)
    x = ramp.clone()
    x[..., 3, 3] = x[..., 8, :] = x[..., 14:, :] = torch.nan
    filled = fill_small_gaps(x)
    torch.testing.assert_close(filled[..., :14, 2:-2], ramp[..., :14, 2:-2])
    assert filled[..., 14:, :].isnan().all()


@pytest.mark.slow
def test_pairs_with_scattered_gaps_are_learned_about_as_well_as_whole_ones():
    rng = np.random.default_rng(0)
    x = np.stack([smooth(rng, 32, 32) for _ in range(220)])
    truth = np.abs(ndimage.gaussian_filter(x, 1, axes=(1, 2)) - 500)
    gappy = [np.where(rng.random(x.shape) < 0.1, np.nan, images) for images in (x, truth)]
    ours = stochflow.fit(gappy[0][:200], gappy[1][:200], paired=True, steps=1000)(gappy[0][200:])
    known = ~np.isnan(gappy[0][200:])
    assert np.array_equal(known, ~np.isnan(ours)) and np.corrcoef(ours[known], truth[200:][known])[0, 1] > 0.93


# False alarms.


@pytest.mark.parametrize(
    "names",
    [
        [f"plate{p}_B{column:02d}.tif" for p in range(3) for column in range(2, 12)],
        [f"plate{p}_{row}{column:02d}.tif" for p in range(3) for row in "BC" for column in range(1, 5)],
        [f"img{i}_c{crop}.png" for i in range(3) for crop in range(1, 41)],
    ],
)
def test_wells_and_crops_are_no_channels(names):
    assert channel_files.guess(names) == ()
    assert len(channel_files.guess([f"tile{i}_B{band:02d}.tif" for i in range(3) for band in range(1, 13)])) == 12


@pytest.mark.parametrize("draw", [lambda x: 65535 * (x > 500), lambda x: np.where(x > 450, x / 10, -1024)])
def test_a_mask_and_the_air_of_a_ct_scan_are_no_codes(draw, tmp_path):
    root = make_floats(
        tmp_path / "data", lambda rng: draw(smooth(rng, 16, 16, 1)), lambda rng, _: smooth(rng, 16, 16, 1)
    )
    assert not load(root)["train"]["source"].pixels().isnan().any()


def test_neighbouring_frames_are_no_copies_and_a_copy_of_a_frame_is(tmp_path):
    rng = np.random.default_rng(0)
    for side in "AB":
        film = (smooth(rng, 60, 32, 32, sigma=(2, 1, 1)) - 500) * 0.4 + 128
        for i, frame in enumerate(film.clip(0, 255).astype("u1")):
            (tmp_path / f"data/train{side}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(frame).save(tmp_path / f"data/train{side}/{i}.jpg", quality=98)
    dataset = load("data")
    assert not any(item.duplicate for split in dataset.values() for images in split.values() for item in images)
    name = dataset["train"]["source"].names[7]
    save_png(
        tmp_path / "data/testA/copy.png",
        read_image(f"data/trainA/{name}")[..., 0] + rng.integers(2, size=(32, 32), dtype="u1"),
    )
    carved = ("testA", "testB", "valA", "valB")
    assert [item.duplicate for item in load("data", carved=carved)["test"]["source"]] == [True]


def test_a_flow_with_classes_must_be_told_which():
    sources, targets = np.random.default_rng(0).integers(256, size=(2, 20, 8, 8, 3), dtype="u1")
    flow = stochflow.fit(sources, targets, labels=["low", "high"] * 10, steps=1, width=8)
    with pytest.raises(UserError, match=re.escape("`label`: high, low")):
        flow(sources)
