"""FlowEO's ablations on any paired dataset with masks. It takes the flags of train.py, and goes on where it stopped.

couplings   paired, minibatch OT and independent (Figures 6 and 7)
decoder     TAESD3's before and after fine-tuning (Table 5). Left out if its weights cannot be had.
time grid   linear against sigmoid at 25, 50 and 100 Euler steps (Table 6)

    python -m experiments.floweo --data DATA --out DIR
"""

import json
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from stochflow.floweo import adapt, report

from stochflow import interpolants, metrics, sample, train, vae

# isort: split
from stochflow import UserError, autoencoders, checkpoints, cli, held_out, latents, runs, start, storage, tasks
from stochflow.cli import note
from stochflow.score_table import controls
from stochflow.tasks.tiles import TUNED_DECODER

from . import common

SHOWN = ["miou", "macc", "ap_macro", "f1_macro", "fid", "lpips"]


def row(scores: dict[str, Any], case: str = "adapted") -> dict[str, float]:
    nothing, rescaled = controls(scores).values()
    found = scores[case] | {"adapted": scores, "no_adaptation": nothing, "rescaled": rescaled}.get(case, {})
    return {key: found[key] for key in SHOWN if key in found}


def draw_pairings(run: Path, split: str, path: Path) -> None:
    codec = sample.load(run).codec
    x0, x1 = (latents.encode(codec, x.first(32).pixels(), side) for side, x in held_out.load(run, split).items())
    drawn = torch.randperm(len(x0), generator=torch.Generator().manual_seed(0))
    transported = interpolants.ot_coupling(x0, x1, torch.zeros(len(x0)))
    report.draw_pairings(path, {"independent": drawn, "minibatch OT": transported, "paired": torch.arange(len(x0))})


def with_decoder(run: Path, tiny: autoencoders.Choice, steps: int) -> Path:
    """A copy of the run whose decoder is tuned for that many steps. The encoder never changes, so one flow serves."""
    checkpoint, copy = checkpoints.load(run), run / f"decoder-{steps}"
    options = replace(start.stored_config(run, checkpoint["options"]), vae_steps=steps)
    codec = latents.load_codec(checkpoint["codec"], None)
    copy.mkdir(exist_ok=True)
    images = autoencoders.TrainingImages(tasks.load(options)["train"], codec.scales, codec.channels)
    runs.save_autoencoder(copy, vae.load_or_train(tiny, images, options))
    for name in (checkpoints.FILE, held_out.FILE):
        shutil.copy(run / name, copy / name)
    return copy


def main(argv: Sequence[str]) -> None:
    parser = common.parser(__doc__, without={"coupling", "paired"})
    parser.add_argument("--tiny", default="taesd3", metavar="FILE", help="TAESD3's weights (default: download them)")
    flags = vars(parser.parse_args(argv))
    out, split, inception, tiny = (flags.pop(name) for name in ("out", "split", "inception", "tiny"))

    def trained(name: str, **changes: Any) -> Path:
        return train.train(tasks.configure(flags | {"paired": True, "out": str(out / name)} | changes))

    with redirect_stdout(sys.stderr):
        metrics.feature_extractor(inception)  # a missing download should not wait for hours of training
        paired = trained("paired", coupling="paired")
        options = checkpoints.load(paired)["options"]
        test = adapt.prepare(paired, options, split)
        draw_pairings(paired, split, out / "pairings.png")

        def scores(run: Path, steps: int = 50, kappa: int = 10) -> dict[str, Any]:
            folder = common.sampled(run, split, solver="euler", steps=steps, kappa=kappa)
            return adapt.compare_folder(test, folder) | common.scores_of(folder, inception)

        ours = scores(paired)
        coupling = {"no adaptation": row(ours, "no_adaptation"), "rescaling alone": row(ours, "rescaled")}
        coupling |= {name: row(scores(trained(name, coupling=name))) for name in ("independent", "ot")}
        tables = {"Coupling": coupling | {"paired": row(ours), "upper bound": row(ours, "upper_bound")}}
        tables["Time grid"] = {
            f"{name}, {steps} steps": row(ours if (steps, kappa) == (50, 10) else scores(paired, steps, kappa))
            for steps in (25, 50, 100)
            for name, kappa in [("linear", 0), ("sigmoid", 10)]
        }
        try:
            choice = autoencoders.find(tiny)
            assert choice is not None
        except UserError as error:
            note(f"Table 5 is left out: {error}")
        else:
            base = paired if options["vae"] == "taesd3" else trained("tiny", coupling="paired", vae=tiny, vae_steps=0)
            lengths = {"published": 0, "fine-tuned": flags.get("vae_steps") or TUNED_DECODER["vae_steps"]}
            tables["Decoder"] = {name: row(scores(with_decoder(base, choice, n))) for name, n in lengths.items()}
    storage.write(out / "results.json", json.dumps(tables, indent=1).encode())
    print("\n".join(common.markdown(title, rows) for title, rows in tables.items()))


if __name__ == "__main__":
    cli.run(main)
