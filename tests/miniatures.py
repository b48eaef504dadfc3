"""A few made-up images in each publisher's layout. Their pixels tell which row or band they came from."""

import gzip
import shutil

import h5py
import numpy as np
import tifffile
from conftest import save_png
from PIL import Image


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(",".join(map(str, row)) + "\n" for row in rows)


def galaxiesml(root, side=127):
    rng, redshift = np.random.default_rng(0), np.float32([0.29, 0.3, 0.35, 0.49, 0.5, 0.6, 0.69, 0.65, 0.7, 2.5])
    root.mkdir()
    for split in ("training", "validation", "testing"):
        image = rng.normal(0, 0.05, (10, 5, side, side)).astype(np.float32)
        image[:, :, 60, 60] = 100 * np.arange(1, 6)
        with h5py.File(root / f"5x{side}x{side}_{split}_with_morphology.hdf5", "w") as file:
            file.update(image=image, specz_redshift=redshift, object_id=np.arange(10))


def bbbc(root, states=(0, 1)):
    rng, home = np.random.default_rng(0), root / "IMPA_reproducibility/datasets/bbbc021_all"
    rows = [["", "SAMPLE_KEY", "BATCH", "CPD_NAME", "DOSE", "ANNOT", "STATE", "SPLIT"]]
    for i, compound in enumerate(["DMSO", "DMSO", "taxol", "mevinolin/lovastatin", "AZ841"] * 8):
        week, state = f"Week{i % 2 + 1}", states[compound != "DMSO"]
        rows.append([i, f"{week}_22123_1_{i}_3.0", week, compound, 0.3, '"a, b"', state, "train" if i < 30 else "test"])
        (home / week / "22123").mkdir(parents=True, exist_ok=True)
        np.save(home / week / f"22123/1_{i}_3.0.npy", rng.integers(0, 256, (96, 96, 3), dtype=np.uint8))
    write_table(home / "metadata/bbbc021_df_all.csv", rows)


def seasonet(root):
    rng, rows = np.random.default_rng(0), [["Index", "Season", "Grid", "Latitude", "Longitude", "Classes", "Path"]]
    for season, month, places in [("Summer", 7, 20), ("Winter", 1, 12), ("Snow", 2, 2)]:
        for grid, place in np.ndindex(2, places):
            name = f"32UNV_20180{month}07T102019_49_0695{grid}0_10_1416{place:02d}"
            folder = f"{season.lower()}/grid{grid + 1}/{name}"
            rows.append([len(rows) - 1, season, grid + 1, 49.0695, 10.1416, '"2, 12"', folder])
            (root / folder).mkdir(parents=True)
            image = rng.integers(200, 3000, (120, 120, 3), dtype=np.uint16) + np.uint16(4000 * (season == "Winter"))
            layout = {"planarconfig": "separate", "compression": "zstd", "photometric": "minisblack"}
            tifffile.imwrite(root / folder / f"{name}_10m_RGB.tif", image.transpose(2, 0, 1), **layout)
    write_table(root / "meta.csv", rows)


def mimic(root):
    rng = np.random.default_rng(0)
    images = [["dicom_id", "subject_id", "study_id", "PerformedProcedureStepDescription", "ViewPosition"]]
    studies = [["subject_id", "study_id", "No Finding", "Pleural Effusion"]]
    cases = [("0.0", "AP"), ("1.0", "AP"), ("", "AP"), ("-1.0", "AP"), ("1.0", "PA"), (None, "AP")]
    for patient in range(10000030, 10000042):
        for number, (finding, view) in enumerate(cases):
            study, dicom = 5 * patient * 10 + number, f"{patient}-case{number}"
            images.append([dicom, patient, study, "CHEST (PORTABLE AP)", view])
            studies += [[patient, study, "1.0" if finding == "" else "", finding]] * (finding is not None)
            image = rng.integers(0, 60, (60, 40), dtype=np.uint8)
            image[-8:] = 250  # the base, which a central square would lose
            if patient != 10000041:  # a partial download
                save_png(root / f"files/p10/p{patient}/s{study}/{dicom}.jpg", image)
    write_table(root / "mimic-cxr-2.0.0-metadata.csv.gz", images)
    write_table(root / "mimic-cxr-2.0.0-chexpert.csv.gz", studies)


def yosemite(root):
    """The archive alone."""
    rng, home = np.random.default_rng(0), root / "scratch/summer2winter_yosemite"
    for name in ("trainA", "trainB", "testA", "testB"):
        (home / name).mkdir(parents=True)
        for i in range(4):
            image = Image.fromarray(rng.integers(0, 256, (256, 256, 3), dtype=np.uint8))
            image.convert("L" if i == 0 else "RGB").save(home / name / f"2010-09-07 12_23_2{i}.jpg")
    shutil.make_archive(root / "summer2winter_yosemite", "zip", home.parent)
    shutil.rmtree(home.parent)
