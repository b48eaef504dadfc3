"""The tables that `metrics.py` prints: each score beside those of rescaling alone and of doing nothing."""

import json
import math
from pathlib import Path
from typing import Any

from stochflow.cli import note, printable
from stochflow.translate.folder import RECORD, read_record

Scores = dict[str, Any]  # by their JSON keys

KEY_ENDINGS = {"generated": "", "rescaled": "_rescaled", "source": "_source"}  # by the set that a score is of
ROWS = {
    "fid": ("FID", ".1f"), "kid": ("KID", ".4f"), "mse": ("MSE to source", ".4f"), "matched": ("matched", ".2f"),
    "mse_truth": ("MSE to truth", ".4f"), "psnr": ("PSNR", ".2f"), "ssim": ("SSIM", ".3f"), "lpips": ("LPIPS", ".3f"),
    "radius": ("radius error", ".1%"), "flux": ("flux error", ".1%"), "colour": ("g - i error", ".3f"),
}  # fmt: skip
NO_SETTINGS = {"out", "run", "seconds", "training_step", "save_every", "carved", "stochflow_format"}


def weights_used(inception: str) -> Scores:
    return {"inception": inception, "comparable_with_published_fid": inception == "standard"}


def print_scores(folders: dict[Path | None, Scores], inception: str, as_json: bool) -> None:
    """Print one output folder's scores, or a row for each of several."""
    weights = weights_used(inception)
    if len(folders) > 1:
        settings = differing_settings([out for out in folders if out])
        found = {str(out): folders[out] | weights | own for out, own in settings.items()}
        print(json.dumps(found) if as_json else format_comparison(found))
    else:
        (scores,) = folders.values()
        print(json.dumps(scores | weights) if as_json else format_scores(scores))
    if inception == "torchvision":
        (note if as_json else print)("With torchvision's Inception weights: not comparable with published FID.")


def controls(scores: Scores) -> dict[str, Scores]:
    """The scores of doing nothing and of rescaling alone, under the keys that the generated images' have."""
    nothing, rescaled = (
        {key: scores[key + KEY_ENDINGS[kind]] for key in ROWS if key + KEY_ENDINGS[kind] in scores}
        for kind in ("source", "rescaled")
    )
    by_definition = {"mse": 0, "matched": 1} if "matched" in scores else {}
    return {"doing nothing": nothing | by_definition, "rescaling alone": rescaled}


def cell(scores: Scores, key: str) -> str:
    return format(scores[key], ROWS[key][1]) if key in scores else "-"


def row(label: str, scores: Scores, key: str) -> str:
    return f"{label:14}" + "".join(f"{cell(own, key):>16}" for own in [scores, *reversed(controls(scores).values())])


def format_table(scores: Scores) -> str:
    """A row for each score that there is."""
    heading = f"{'':14}{'generated':>16}{'rescaling alone':>16}{'doing nothing':>16}"
    return "\n".join([heading, *(row(label, scores, key) for key, (label, _) in ROWS.items() if key in scores)])


def format_scores(scores: Scores) -> str:
    """The table, then a row for each class, and the numbers of images."""

    def counts(values: Scores) -> str:
        return f"{values['n_generated']} generated and {values['n_target']} target images"

    lines = [format_table(scores)]
    for name, own in scores.get("classes", {}).items():
        start = row("class FID", own, "fid") if "fid" in own else "too few for an FID"
        lines.append(f"{start:62}   {printable(name)}: {counts(own)}")
    lines.append(f"{counts(scores)}. Compare FIDs at equal counts.")
    if "n_matched" not in scores:
        lines.append("The other two columns need --source.")
    if scores.get("n_matched", math.inf) < scores["n_generated"]:
        lines.append(f"Matching is past its limit, and used a seeded sample of {scores['n_matched']} images.")
    return "\n".join(lines)


def differing_settings(outputs: list[Path]) -> dict[Path, dict[str, Any]]:
    """For each output folder, the options of its "run" and of its "sampling" that another one has set otherwise."""
    found = {}
    for output in outputs:
        record = read_record(output, RECORD)
        options = record.pop("options", {})
        trained = {"steps": record["training_step"]} if "training_step" in record else {}  # of an unfinished run
        found[output] = {"run": options | trained, "sampling": record}

    def differing(part: str, own: dict[str, Any]) -> dict[str, Any]:
        others = [parts[part] for parts in found.values()]
        return {k: v for k, v in own.items() if k not in NO_SETTINGS and any(x.get(k, v) != v for x in others)}

    return {out: {part: differing(part, own) for part, own in parts.items()} for out, parts in found.items()}


def format_comparison(folders: dict[str, Scores]) -> str:
    """A row for each output folder, below its controls. Folders of the same held-out images share those."""
    keys = [key for key in ROWS if any(key in scores for scores in folders.values())]
    groups: dict[str, list[tuple[str, Scores]]] = {}
    for name, scores in folders.items():
        shared = repr([cell(own, key) for own in controls(scores).values() for key in keys])
        groups.setdefault(shared, list(controls(scores).items())).append((printable(name), scores))
    width = max(len(name) for rows in groups.values() for name, _ in rows)

    def line(name: str, cells: list[str], settings: str) -> str:
        padded = (f"  {text:>{max(7, len(ROWS[key][0]))}}" for key, text in zip(keys, cells, strict=True))
        return f"{name:{width}}{''.join(padded)}   {printable(settings)}".rstrip()

    def settings(scores: Scores) -> str:
        parts = {part: " ".join(f"{k}={v}" for k, v in scores.get(part, {}).items()) for part in ("run", "sampling")}
        return "; ".join(f"{part}: {text}" for part, text in parts.items() if text)

    blocks = [[line(name, [cell(own, key) for key in keys], settings(own)) for name, own in x] for x in groups.values()]
    heading = line("", [ROWS[key][0] for key in keys], "what differs")
    warning = "\nEach block has other held-out images. Compare scores only within one." if len(blocks) > 1 else ""
    return heading + "\n" + "\n\n".join(map("\n".join, blocks)) + warning
