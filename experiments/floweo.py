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

from stochflow import UserError, cli, interpolants, sample, storage, tasks, train, vae
from stochflow.cli import note
from stochflow.run import AUTOENCODER, Run, autoencoders, checkpoints, held_out
from stochflow.run.options import stored_config
from stochflow.scores import features
from stochflow.scores.tables import controls
from stochflow.tasks.tiles import TUNED_DECODER

from . import common

SHOWN = ["miou", "macc", "ap_macro", "f1_macro", "fid", "lpips"]


def row(scores: dict[str, Any], case: str = "adapted") -> dict[str, float]:
    nothing, rescaled = controls(scores).values()
    found = scores[case] | {"adapted": scores, "no_adaptation": nothing, "rescaled": rescaled}.get(case, {})
    return {key: found[key] for key in SHOWN if key in found}


def draw_pairings(run: Path, split: str, path: Path) -> None:
    codec = sample.load(run).codec
    x0, x1 = (codec.encode(x.first(32).pixels(), side) for side, x in held_out.load(run, split).items())
    drawn = torch.randperm(len(x0), generator=torch.Generator().manual_seed(0))
    transported = interpolants.ot_coupling(x0, x1, torch.zeros(len(x0)))
    report.draw_pairings(path, {"independent": drawn, "minibatch OT": transported, "paired": torch.arange(len(x0))})


def with_decoder(run: Path, tiny: autoencoders.Choice, steps: int) -> Path:
    """A copy of the run whose decoder is tuned for that many steps. The encoder never changes, so one flow serves."""
    flow, copy = sample.load(run), run / f"decoder-{steps}"
    config, codec = replace(stored_config(flow.run), vae_steps=steps), flow.codec
    job = autoencoders.AutoencoderJob(tiny, config, tasks.load(config)["train"], codec.channels, codec.normalise)
    copy.mkdir(exist_ok=True)
    storage.save(copy / AUTOENCODER, vae.load_or_train(job))
    for name in (checkpoints.FILE, held_out.FILE):
        shutil.copy(run / name, copy / name)
    return copy


def main(argv: Sequence[str]) -> None:
    parser = common.parser(__doc__, without={"coupling", "paired"})
    parser.add_argument("--tiny", default="taesd3", metavar="FILE", help="TAESD3's weights (default: download them)")
    flags = vars(parser.parse_args(argv))
    out, split, inception, tiny = (flags.pop(name) for name in ("out", "split", "inception", "tiny"))

    def trained(name: str, **changes: Any) -> Path:
        return train.train(flags | {"paired": True, "out": str(out / name)} | changes)

    with redirect_stdout(sys.stderr):
        features.feature_extractor(inception)  # a missing download should not wait for hours of training
        paired = trained("paired", coupling="paired")
        options, test = Run.load(paired).options, adapt.prepare(Run.load(paired), split)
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
