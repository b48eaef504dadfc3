"""A few made-up images in each publisher's layout. Their pixels tell which row or band they came from."""

import gzip
import json
import shutil

import h5py
import numpy as np
import pyarrow.parquet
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


def blocks(rng, side, bands, high):
    """(bands, side, side) in large flat squares, which compress well."""
    return np.kron(rng.integers(1, high, (bands, 8, 8)), np.ones((side // 8 + 1,) * 2, int))[:, :side, :side]


def write_geotiff(path, image, x=0.0, y=0.0, pixel=1.0, nodata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    tags = [(33550, "d", 3, (pixel, pixel, 0)), (33922, "d", 6, (0, 0, 0, x, y, 0))]
    tags += [(42113, "s", 0, nodata)] * (nodata is not None)
    layout = {"planarconfig": "separate"} if len(image) > 1 else {}
    tifffile.imwrite(path, image.squeeze(), photometric="minisblack", compression="zlib", extratags=tags, **layout)


def sen1floods11(root):
    """Water is where VH is below -20 dB, and there the red band is 0.2."""
    rng, folder = np.random.default_rng(0), root / "v1.1/data/flood_events/HandLabeled"
    for split, name in [("train", "Sri-Lanka_1"), ("valid", "Ghana_2"), ("test", "Spain_3")]:
        radar, optical = -np.float32(blocks(rng, 512, 2, 40)), np.int16(blocks(rng, 512, 13, 1000) + 11_000)
        label = np.int16(radar[1:] < -20)
        optical[3] = np.where(label[0], 2000, optical[3])
        label[:, :9] = -1
        for layer, image in [("S1Hand", radar), ("S2Hand", optical), ("LabelHand", label)]:
            write_geotiff(folder / layer / f"{name}_{layer}.tif", image)
        row = [f"{name}_S1Hand.tif", f"{name}_LabelHand.tif"]
        write_table(root / f"v1.1/splits/flood_handlabeled/flood_{split}_data.csv", [row])


def spacenet6(root):
    """Four tiles from west to east. The second overlaps the first, and the third is cut off below row 300."""
    rng, home, prefix = np.random.default_rng(0), root / "train/AOI_11_Rotterdam", "SN6_Train_AOI_11_Rotterdam"
    rows = [["ImageId", "TileBuildingId", "PolygonWKT_Pix"]]
    for number, x in enumerate([0, 200, 700, 1200]):
        name = f"20190804111224_20190804111453_tile_{number}"
        radar, rgb = (
            np.float32(blocks(rng, 900, 4, 9) + np.reshape([10, 20, 30, 40], (4, 1, 1))),
            blocks(rng, 900, 3, 256),
        )
        for product, image in [("SAR-Intensity", radar), ("PS-RGB", np.uint8(rgb))]:
            image[:, 300 if number == 2 else 900 :] = 0
            write_geotiff(home / product / f"{prefix}_{product}_{name}.tif", image, 590_000 + x, 5_750_000, 0.5)
        courtyard = '"POLYGON ((10 20 0,110 20 0,110 70 0,10 70 0,10 20 0),(30 30 0,40 30 0,40 40 0,30 40 0,30 30 0))"'
        rows.append([name, 0, courtyard if number else "POLYGON EMPTY"])
    write_table(home / f"SummaryData/{prefix}_Buildings.csv", rows)


def spacenet8(root):
    """At 60 degrees north, where a pixel is half as wide as it is high: 0.25 m by 0.5 m."""
    rng, pixel = np.random.default_rng(0), 0.5 / 111_320

    def feature(kind, points, **properties):
        points = [[7 + column * pixel, 60 - row * pixel] for column, row in points]
        nested = {"LineString": points, "MultiLineString": [points], "Polygon": [points]}[kind]
        return {"type": "Feature", "properties": properties, "geometry": {"type": kind, "coordinates": nested}}

    features = [
        feature("LineString", [(0, 100), (1300, 100)], highway="residential", building=None),
        feature("MultiLineString", [(300, 0), (300, 1300)], highway="track"),
        feature("Polygon", [(20, 90), (60, 90), (60, 130), (20, 130), (20, 90)], building="yes", flooded="yes"),
        {"type": "Feature", "properties": {}, "geometry": None},
    ]
    for number, area in enumerate(["Germany_Training_Public", "Louisiana-East_Training_Public"]):
        rows = [["label", "pre-event image", "post-event image 1", "post-event image 2"]]
        for tile in (f"{number}_15_{i}" for i in range(3)):
            rows.append([f"{tile}.geojson", f"105_{tile}.tif", f"106_{tile}.tif", ""])
            write_geotiff(
                root / area / f"PRE-event/105_{tile}.tif",
                np.uint8(blocks(rng, 1300, 3, 300).clip(0, 255)),
                7,
                60,
                pixel,
                "255",
            )
            write_geotiff(root / area / f"POST-event/106_{tile}.tif", np.uint8(blocks(rng, 701, 3, 255))[:, 1:])
            (root / area / "annotations").mkdir(exist_ok=True)
            (root / area / f"annotations/{tile}.geojson").write_text(json.dumps({"features": features}))
        write_table(root / area / f"{area}_label_image_mapping.csv", rows)


def reben(root):
    rng, rows = np.random.default_rng(0), []
    s1, s2 = "S1B_IW_GRDH_1SDV_20170612T165809", "S2A_MSIL2A_20170613T101031_N9999_R022_T33UUP"
    for i, split in enumerate(["train"] * 6 + ["validation"] * 2 + ["test"] * 3):
        radar, patch = f"{s1}_33UUP_37_{i}", f"{s2}_37_{i}"
        for band, level in [("VV", -10.5), ("VH", -20.5)]:
            image = np.float32(level + rng.normal(0, 0.1, (1, 120, 120)))
            write_geotiff(root / f"BigEarthNet-S1/{s1}/{radar}/{radar}_{band}.tif", image)
        for band in (2, 3, 4):
            image = np.uint16(1000 * band + blocks(rng, 120, 1, 100))
            write_geotiff(root / f"BigEarthNet-S2/{s2}/{patch}/{patch}_B0{band}.tif", image, nodata="0")
        labels = ["Beaches, dunes, sands", "Marine waters"] if i % 2 else ["Urban fabric"]
        rows.append({"patch_id": patch, "labels": labels, "split": split, "country": "Austria", "s1_name": radar})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "metadata.parquet")
