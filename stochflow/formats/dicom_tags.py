"""What a DICOM image's tags say: its pixel size, its place in the body, its patient, and whether it is a scan."""

import re
from typing import Any

import numpy as np

from stochflow.formats.headers import Grid, pixel_size

LPS_TO_RAS = np.array([-1, -1, 1])  # DICOM's x and y run to the patient's left and back
POSITION_TOLERANCE = 0.01  # millimetres; positions are stored as rounded text
# What anonymisers write for every patient, in lower case and without punctuation. A numbered one, as anon17, is an ID.
PLACEHOLDER = re.compile(
    r"0*|x+|(anon[a-z]*|deidentified|removed|redacted|unknown|none|null|na|no|dummy|default|patient|id)+"
)
SCOUT = re.compile(r"locali[sz]er|scout|topogram", re.IGNORECASE)
# How the makers of scanners name screen captures and pages of radiation doses.
SCREEN = re.compile(
    r"screen.?(save|shot|cap)|dose.?(report|info|record|summary)|patient protocol|CT_SOM\d PROT", re.IGNORECASE
)


def frame_tags(tags: Any, index: int, group: str) -> Any:
    """Where a frame's tags of one group are: with that frame, shared by all frames, or else at the top of the file."""
    own, shared = tags.get("PerFrameFunctionalGroupsSequence", []), tags.get("SharedFunctionalGroupsSequence", [])
    return next((groups[group][0] for groups in (*own[index : index + 1], *shared) if groups.get(group)), tags)


def frame_numbers(tags: Any, index: int, group: str, keyword: str, count: int) -> np.ndarray:
    """The `count` numbers in one tag of a frame. They are NaN if the tag is absent, empty or malformed."""
    try:
        return np.array(frame_tags(tags, index, group).get(keyword), float).reshape(count)
    except ValueError:
        return np.full(count, np.nan)


def find_pixel_size(tags: Any) -> tuple[float, float] | None:
    """A pixel's height and width in metres: in the patient, or else on the detector, as in most radiographs."""
    in_patient = frame_numbers(tags, 0, "PixelMeasuresSequence", "PixelSpacing", 2)
    on_detector = frame_numbers(tags, 0, "FramePixelDataPropertiesSequence", "ImagerPixelSpacing", 2)
    return pixel_size(in_patient[0], in_patient[1], 1e-3) or pixel_size(on_detector[0], on_detector[1], 1e-3)


def find_grid(tags: Any, frames: int) -> Grid | None:
    """Where the first frame lies in the body. There is a step `onward` only if the frames are evenly spaced."""

    def position(index: int) -> np.ndarray:
        return LPS_TO_RAS * frame_numbers(tags, index, "PlanePositionSequence", "ImagePositionPatient", 3)

    spacing = frame_numbers(tags, 0, "PixelMeasuresSequence", "PixelSpacing", 2)
    orientation = frame_numbers(tags, 0, "PlaneOrientationSequence", "ImageOrientationPatient", 6)
    along_row, along_column = LPS_TO_RAS * orientation.reshape(2, 3)
    origin, down, right = position(0), spacing[0] * along_column, spacing[1] * along_row
    if not np.isfinite([origin, down, right]).all() or not np.cross(down, right).any():
        return None
    onward = None
    if frames > 1 and "PerFrameFunctionalGroupsSequence" in tags:
        steps = np.diff([position(index) for index in range(frames)], axis=0)
        step = steps.mean(axis=0)
        if step.any() and np.allclose(steps, step, rtol=0, atol=POSITION_TOLERANCE):
            onward = tuple(step.tolist())
    return Grid("RAS", tuple(origin.tolist()), tuple(down.tolist()), tuple(right.tolist()), onward)


def find_patient(tags: Any) -> str:
    """The patient's ID. If that is empty or an anonymiser's placeholder, the study or else the series stands in."""
    patient = str(tags.get("PatientID") or "").strip()
    if not PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", patient.lower())):
        return patient
    return str(tags.get("StudyInstanceUID") or tags.get("SeriesInstanceUID") or "")


def why_aside(tags: Any) -> str:
    """What an image is, if it only accompanies a scan: a scout or a screen capture. Empty for any other image.

    The Secondary Capture class does not decide alone, because slides and converted radiographs are saved in it too.
    """
    image_type, description = str(tags.get("ImageType", "")), str(tags.get("SeriesDescription", ""))
    modality = tags.get("Modality")
    if modality in ("CT", "MR") and (SCOUT.search(image_type) or SCOUT.search(description)):
        return "a CT scout" if modality == "CT" else "an MR scout"
    if SCREEN.search(image_type):
        return "a screen capture"
    if "Secondary Capture" in getattr(tags.get("SOPClassUID"), "name", ""):
        annotated = tags.get("BurnedInAnnotation") == "YES" or tags.get("SamplesPerPixel") == 3
        if SCREEN.search(description) or (annotated and modality in ("CT", "MR", "PT")):  # whose slices are plain gray
            return "a screen capture"
    return ""
