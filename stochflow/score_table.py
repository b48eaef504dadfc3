"""The table that `metrics.py` prints: each score beside that of doing nothing."""

import math
from typing import Any

from stochflow.cli import printable

Scores = dict[str, Any]  # by their JSON keys

ROWS = {
    "fid": ("FID", ".1f"), "kid": ("KID", ".4f"), "mse": ("MSE to source", ".4f"), "matched": ("matched", ".2f"),
    "mse_truth": ("MSE to truth", ".4f"), "psnr": ("PSNR", ".2f"), "ssim": ("SSIM", ".3f"), "lpips": ("LPIPS", ".3f"),
}  # fmt: skip


def format_scores(scores: Scores) -> str:
    """A row for each score that there is, then for each class, and the numbers of images."""

    def row(label: str, values: Scores, key: str) -> str:
        style = ROWS[key][1]
        nothing = format(values[f"{key}_source"], style) if f"{key}_source" in values else "needs --source"
        return f"{label:14}{values[key]:>10{style}}{nothing:>15}"

    def counts(values: Scores) -> str:
        return f"{values['n_generated']} generated and {values['n_target']} target images"

    values = scores | {"mse_source": 0, "matched_source": 1}  # by definition
    lines = [f"{'':14}{'generated':>10}{'doing nothing':>15}"]
    lines += [row(label, values, key) for key, (label, _) in ROWS.items() if key in values]
    for name, own in scores.get("classes", {}).items():
        start = row("class FID", own, "fid") if "fid" in own else "too few for an FID"
        lines.append(f"{start:39}   {printable(name)}: {counts(own)}")
    lines.append(f"{counts(scores)}. Compare FIDs at equal counts.")
    if scores.get("n_matched", math.inf) < scores["n_generated"]:
        lines.append(f"Matching is past its limit, and used a seeded sample of {scores['n_matched']} images.")
    return "\n".join(lines)
