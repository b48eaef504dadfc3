"""What a person sees of a training run: its settings, the pictures as it goes, and what to do next."""

from pathlib import Path

from torch import nn

from stochflow import cli, devices, plots, provenance, runs
from stochflow.checkpoints import Checkpoint
from stochflow.config import Config
from stochflow.data import Split
from stochflow.plots import COLUMNS as COLUMNS  # how many images a picture shows


def announce(config: Config, method: str, run: Path, checkpoint: Checkpoint) -> None:
    """Print the run's folder, whether it is finished and, for a flow, its injections, coupling and safeguards."""
    gamma, stage_one_steps = f"{config.gamma} at a = {config.gamma_scale:g}", checkpoint["stage_one"]
    print(f"Run: {run}")
    if checkpoint["step"] == config.steps:
        print(f"Nothing was trained: this run is finished, at step {config.steps}. Give more --steps, or a new --out.")
    provenance.note_changes(run, checkpoint["code"])
    if method != "flow":
        return
    two_stage = f"from noise for {stage_one_steps} of {config.steps} steps"
    print("  two-stage training:", two_stage if stage_one_steps else "off")
    print("  source noise:      ", f"{config.source_noise:g}" if config.source_noise else "off")
    print("  interpolant noise: ", gamma if config.gamma_scale else "off")
    print("  coupling:          ", config.coupling)
    print("  safeguards:        ", "on" if config.safeguards else "off", flush=True)


def announce_network(model: nn.Module) -> None:
    parameters = sum(weight.numel() for weight in model.parameters())
    cli.note(f"{type(model).__name__} of {parameters:,} parameters, on {devices.pick()}")


def draw_samples(run: Path, validation: Split, step: int, in_stage_one: bool) -> None:
    """Draw samples.png, from a validation split that has its "generated" images."""
    title = f"validation images at step {step}" + " (stage 1: from noise)" * in_stage_one
    plots.draw_grid(run / runs.PICTURE, validation, title)


def draw_losses(run: Path, checkpoint: Checkpoint) -> None:
    """Draw loss.png, up to the last step that has held-out losses."""
    losses = checkpoint["losses"].cpu().numpy()
    plots.draw_losses(run / runs.LOSS_PLOT, losses, checkpoint["held_out_losses"], checkpoint["stage_one"])


def print_next_steps(run: Path) -> None:
    print(f"Picture: {run / runs.PICTURE}\nLosses:  {run / runs.LOSS_PLOT} and {runs.LOG}")
    print(f"Next:    {cli.command('sample', run, '--out', run / 'test')}")
