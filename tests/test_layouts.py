"""Folders as microscopes, scanners and other tools leave them, through training and translating."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from conftest import FILE_CASES, fit, make_folder, save_png

from stochflow import UserError, read_image, sample, tasks
from stochflow.config import ending_list
from stochflow.data import channel_files

EXPECTED = json.loads((FILE_CASES / "expected.json").read_text("utf-8"))
REFERENCE = read_image(FILE_CASES / "reference.png")


def load(root, **flags):
    return tasks.load(tasks.configure({"data": str(root), **flags}))


def by_name(dataset, side):
    """Every image of a side, from all splits, as (H, W, C)."""
    return {item.name: item.read().permute(1, 2, 0).numpy() for split in dataset.values() for item in split[side]}


def translate(run, path, *flags):
    sample.main([str(run), "--input", str(path), "--out", "out", "--fast", *flags])


@pytest.mark.parametrize("case", [c for c in EXPECTED if c["expect"] == "picture"], ids=lambda c: c["file"])
def test_each_kind_of_file_trains_and_comes_back_in_its_shape(case, tmp_path):
    path = FILE_CASES / case["file"]
    for part in ("trainA", "trainB", "valA", "valB", "testA", "testB"):
        shutil.copytree(
            path.parent,
            tmp_path / "data" / part,
            ignore=lambda _, names: [n for n in names if not n.startswith(path.name)],
        )
    translate(fit("--data", "data", "--steps", 1, "--source-noise", 0), path)
    (output,) = (tmp_path / "out/generated").iterdir()
    before, after = read_image(path), read_image(output)
    assert after.dtype == before.dtype  # both sides are this file, and one step changes next to nothing
    np.testing.assert_allclose(after, before, atol=0.02 * np.ptp(case["range"]))


def test_untagged_pages_must_be_explained(tmp_path):
    for side in "AB":
        (tmp_path / f"data/train{side}").mkdir(parents=True)
        for i, stack in enumerate(np.random.default_rng(0).integers(0, 999, (5, 6, 8, 12), np.uint16)):
            tifffile.imwrite(f"data/train{side}/{i}.tif", stack, photometric="minisblack", metadata=None)
    for given in ("data", FILE_CASES / "stack_as_bands"):
        with pytest.raises(UserError, match="--pages") as error:
            load(given) if given == "data" else read_image(given / "pages.tif")
        assert len(str(error.value).splitlines()) == 1
    for pages, shape in [("bands", (8, 12, 6)), ("slices", (6, 8, 12, 1))]:
        translate(fit("--data", "data", "--pages", pages), "data/trainA")
        assert read_image("out/generated/3.tif").shape == shape


@pytest.mark.parametrize("files", [1, 5])
@pytest.mark.parametrize("paired", [False, True])
def test_a_stacks_slices_stay_in_one_split_unless_it_is_the_only_file(files, paired, tmp_path):
    for side in "AB":
        (tmp_path / f"data/train{side}").mkdir(parents=True)
        for i, stack in enumerate(np.random.default_rng(0).integers(0, 255, (files, 10, 8, 8, 3), np.uint8)):
            np.save(f"data/train{side}/{i}.npy", stack)
    dataset = load("data", paired=paired, crop=0.0)
    used = [{name.split("#")[0] for name in split["target"].names} for split in dataset.values()]
    assert list(map(len, used)) == ([1, 1, 1] if files == 1 else [3, 1, 1]) and len(set().union(*used)) == files
    assert np.array_equal(by_name(dataset, "target")[f"{files - 1}#0007.npy"], stack[7])


def test_channel_files_are_noticed_and_joined_in_the_given_order():
    root = FILE_CASES / "file_per_channel"
    with pytest.raises(UserError, match=r"(?s)--channel-files w1,w2,w3.*--channel-files none"):
        load(root)
    assert len(by_name(load(root, channel_files=()), "source")) == 24
    images = by_name(load(root, channel_files=("w3", "W2", "w1")), "source")
    assert len(images) == 8 and np.array_equal(images["well0.tif"][..., ::-1], 16.0 * REFERENCE)
    with pytest.raises(UserError, match="names w4"):
        load(root, channel_files=("w1", "w4"))
    run = fit("--data", root, "--channel-files", "w1,w2,w3")
    translate(run, root / "trainA")
    assert read_image("out/generated/well5.tif").shape == (48, 48, 3)
    with pytest.raises(UserError, match="lacks its channel w2"):
        translate(run, root / "trainA/well0_w1.tif")


def test_each_side_takes_the_channels_that_it_has_at_the_finest_resolution(tmp_path):
    rng = np.random.default_rng(0)
    for i in range(8):
        for name, side in [(f"A/tile{i}/VV", 16), (f"B/tile{i}/B02", 16), (f"B/tile{i}/B8A", 8)]:
            save_png(tmp_path / f"data/train{name}.png", rng.integers(0, 255, (side, side), np.uint8))
    dataset = load("data", paired=True, channel_files=("vv", "B02", "B8A"))
    assert [x.shape for x in dataset["test"].values()] == [(1, 16, 16), (2, 16, 16)]


STYLES = ["{f}_{c}", "{f}-{c}", "{f} {c}", "{f}/{c}", "plate/{f}.{c}", "{f}_{c}_t05", "{c}_{f}", "{f}_{c}{id}"]
CHANNELS = [
    ["w1", "w2", "w3"],
    ["ch00", "ch01"],
    ["C1", "C2", "C10"],
    ["B02", "B8", "B8A"],
    ["DAPI", "GFP"],
    ["VH", "VV"],
    ["w1DAPI", "w2GFP", "w3Cy5"],
    ["channel001", "channel002"],
    ["B02_10m", "B11_20m"],
    ["Brightfield", "blue", "yellow"],
    ["red", "green", "blue"],
    ["405", "488", "561"],
    ["AGP", "DNA", "ER", "Mito", "RNA"],
]
FIELDS = ["well{}", "img_{:03d}", "A{:02d}_s1", "2024-05-{}", "r{:02d}f1"]


def test_usual_names_are_guessed_and_gathered():
    rng = np.random.default_rng(0)
    for _ in range(300):
        style, channels, field = (options[rng.integers(len(options))] for options in (STYLES, CHANNELS, FIELDS))
        if "{id}" in style and channels[0] != "w1":
            continue
        suffix, images = rng.choice([".tif", ".PNG", ".nii.gz"]), []
        for i in range(rng.integers(2, 13)):
            ids = ["-".join(rng.bytes(n).hex() for n in (4, 2, 2, 2, 6)) for _ in channels]
            images.append(
                tuple(
                    style.format(f=field.format(i), c=c, id=own) + suffix for c, own in zip(channels, ids, strict=True)
                )
            )
        names = {name: name for name in rng.permutation([name for image in images for name in image]).tolist()}
        assert channel_files.guess(names) == tuple(channels) == ending_list(", ".join(channels)), images[0]
        assert sorted(channel_files.gather(names, channels).values()) == sorted(images)


@pytest.mark.parametrize(
    ("style", "channels", "endings"),
    [
        ("s{}_C00{}T001", "12", "C001,C002"),
        ("plate_A0{}f01d{}", "012", "d0,d1,d2"),
        ("B02_T0001F001L01A0{1}Z0{0}C0{1}", "12", "C01,C02"),
        ("gal{}_{}", "gri", "g,r,i"),
    ],
)
def test_instruments_own_names_are_guessed_and_gathered(style, channels, endings):
    images = [tuple(style.format(i, channel) + ".tif" for channel in channels) for i in range(5)]
    names = {name: name for image in images for name in image}
    assert channel_files.guess(names) == ending_list(endings)
    assert list(channel_files.gather(names, ending_list(endings)).values()) == images


def test_an_ending_is_no_part_of_a_word_and_a_long_series_is_no_image():
    assert channel_files.present(["patch1.tif", "patch2.tif"], ["ch1", "ch2"]) == ()
    assert channel_files.present(["wellAch1.tif", "imgCh2.tif"], ["ch1", "ch2"]) == ("ch1", "ch2")
    assert channel_files.guess([f"B{i:02d}.png" for i in range(30)]) == ()


@pytest.mark.parametrize("sides", ["AABB", "ABBB"])
def test_the_channels_of_both_sides_are_asked_for(sides, tmp_path):
    rng = np.random.default_rng(0)
    for name in (f"{side}/f{i}_w{w}" for i in range(8) for side, w in zip(sides, "1234", strict=True)):
        save_png(tmp_path / f"data/train{name}.png", rng.integers(0, 255, (8, 8), np.uint8))
    for given in (None, ("w1", "w2")[: sides.count("A")]):
        with pytest.raises(UserError, match=r"--channel-files w1,w2,w3,w4\."):
            load("data", channel_files=given)


@pytest.mark.parametrize(
    "style",
    [
        "{0}_{1}",
        "r{0:03d}_c{1:03d}",
        "scan{0}_s{1}",
        "tile_r{0}_c{1}",
        "r{0:02d}c{1:02d}",
        "p{0}/slab{1}",
        "w{1}/{0}",
        "view{1}_{0}",
    ],
)
def test_other_names_are_not_taken_for_channels(style):
    assert channel_files.guess([style.format(i, j) + ".png" for i in range(12) for j in range(4)]) == ()


@pytest.mark.parametrize("style", ["{0}_{1}", "{0}-{1}", "{1}/{0}", "{0}/{1}"])
def test_other_tools_folder_names_load_like_ours(style, folder, tmp_path):
    for split in ("train", "test"):
        for letter in "AB":
            shutil.copytree(
                folder / f"{split}{letter}", tmp_path / "other" / style.format(split.title(), letter.lower())
            )
    ours = load(folder)
    for name, split in load("other").items():
        assert all(images.pixels().equal(ours[name][side].pixels()) for side, images in split.items())


def test_the_case_of_other_folder_names():
    run = fit("--data", FILE_CASES / "folder_names")
    assert load(FILE_CASES / "folder_names")["test"]["source"].names == ["10.png", "11.png"]
    translate(run, FILE_CASES / "folder_names/test_A")
    assert read_image("out/generated/10.png").shape == (48, 48, 3)


@pytest.mark.parametrize("swap", [False, True])
def test_pairs_side_by_side_are_cut_in_half(swap):
    root = FILE_CASES / "side_by_side"
    with pytest.raises(UserError, match="side by side, add --paired"):
        load(root)
    dataset, both = load(root, paired=True, swap=swap, crop=0.0), read_image(root / "train/00.png")
    left, right = (by_name(dataset, side)["00.png"] for side in ("source", "target")[:: -1 if swap else 1])
    assert np.array_equal(left, REFERENCE) and np.array_equal(right, both[:, 48:])
    translate(fit("--data", root, "--paired", *["--swap"] * swap), root / "test")
    assert read_image("out/generated/10.png").shape == (48, 48, 3)


def test_new_files_are_halved_if_they_have_the_shape_of_the_training_pairs(tmp_path):
    rng = np.random.default_rng(0)
    sizes = {f"data/train/{i}": (8, 24) for i in range(8)} | {"new/pair": (16, 48), "new/single": (8, 12)}
    for name, size in sizes.items():
        save_png(tmp_path / f"{name}.png", rng.integers(0, 255, size, np.uint8))
    translate(fit("--data", "data", "--paired"), "new")
    assert [read_image(f"out/generated/{name}.png").shape[:2] for name in ("pair", "single")] == [(16, 24), (8, 12)]


def test_swap_exchanges_the_sides(tmp_path):
    root = make_folder(tmp_path / "data")
    assert load(root, swap=True)["test"]["source"].pixels().equal(load(root)["test"]["target"].pixels())


@pytest.mark.parametrize("only", [None, "trainA", "train"])
def test_one_band_is_translated_into_another(only, tmp_path):
    root = FILE_CASES / "bands_per_side"
    stored = read_image(root / "trainA/0.tif")
    if only:
        root = shutil.copytree(root / "trainA", tmp_path / "data" / only).parent
    dataset = load(root, source_bands=(0,), target_bands=(1,))
    assert np.array_equal(
        np.dstack([by_name(dataset, side)["0.tif"] for side in ("source", "target")]), stored[..., :2]
    )
    assert dataset["test"]["source"].names == dataset["test"]["target"].names  # or training would see the answers
    translate(
        fit("--data", root, "--paired", "--source-bands", 0, "--target-bands", 1), FILE_CASES / "bands_per_side/trainA"
    )
    assert read_image("out/generated/0.tif").shape == (48, 48, 1)


def test_an_archive_or_an_unread_format_gets_a_cure(folder, run, tmp_path):
    with pytest.raises(UserError, match=r"(?i)unpack"):
        load(FILE_CASES / "archive/data.zip")
    with pytest.raises(UserError, match=r"(?i)unpack"):
        translate(run, FILE_CASES / "archive/data.zip")
    for path in folder.glob("trainA/*"):
        path.rename(path.with_suffix(".czi"))
    with pytest.raises(UserError, match=r"only 12 \.czi.*OME-TIFF"):
        load(folder)
