"""Counting a training loop's steps, with their seeds, a progress bar, and saves that lose no work.

    for step in loop.resume_steps("flow", {"model": model, "optimiser": optimiser}, run):
        ...  # one update

The dictionary is the loop's state: everything with a `state_dict` that the updates change. It is restored before the
first step, and saved now and then, at the end, and on Ctrl-C or SIGTERM. Each step's randomness comes from
(seed, step) alone, so a resumed run repeats an unbroken one exactly.
"""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from stochflow import UserError, checkpoints, processes, storage
from stochflow.cli import note
from stochflow.runs import Run, write_log
from stochflow.storage import seed_from

State = dict[str, Any]  # networks and optimisers, by the keys that they are saved under


def resume_steps(label: str, state: State, run: Run) -> Iterator[int]:
    """The steps that a run has left. Its state is kept in the run's checkpoint."""
    config, checkpoint = run.config, run.checkpoint

    def save(done: int) -> None:
        losses = checkpoint["losses"][:done].clone()
        checkpoints.save(run.folder, {**checkpoint, **snapshot(state, done), "losses": losses})
        if len(losses):  # some baselines keep none
            write_log(run.folder, losses.tolist(), checkpoint["held_out_losses"])

    first = restore(state, checkpoint) if checkpoint["step"] else 0
    return count_steps(label, range(first, config.steps), config.seed, config.save_every, save, alone=False)


def resume_steps_alone(label: str, state: State, path: Path, total: int, seed: int, every: int) -> Iterator[int]:
    """The steps left of a training that one process does alone, for the cache. Its state is kept in the file `path`."""

    def save(done: int) -> None:
        storage.save(path, snapshot(state, done))

    if total:
        note(f"The {label} is trained once for these images, and kept in {path.parent}.")
    first = restore(state, storage.load(path)) if path.exists() else 0
    return count_steps(label, range(first, total), seed, every, save, alone=True)


def count_steps(
    label: str, steps: range, seed: int, every: int, save: Callable[[int], None], alone: bool
) -> Iterator[int]:
    """Seed and yield each step, and call save(steps done) after some. Unless `alone`, all processes stop together."""
    if steps and steps.start:
        note(f"Resuming the {label} at step {steps.start} of {steps.stop}.")
    with (
        deferred_signals() as received,
        tqdm(desc=label, initial=steps.start, total=steps.stop, unit="step", mininterval=1) as bar,
    ):
        for step in steps:
            torch.manual_seed(seed_from(seed, label, step))
            yield step
            bar.update()
            stop = max(received, default=0)
            stop = stop if alone else processes.largest(stop)
            if processes.is_first() and (stop or (step + 1) % every == 0 or step + 1 == steps.stop):
                save(step + 1)
            if stop:
                bar.close()
                note(f"Stopped, and saved at step {step + 1}. The same command goes on from there.")
                raise SystemExit(128 + stop)


def snapshot(state: State, step: int) -> dict[str, Any]:
    """Every network and optimiser in `state`, as plain tensors, after so many steps."""
    for part in state.values():
        if isinstance(part, nn.Module):
            require_finite(part, step)
    return {"step": step} | {name: part.state_dict() for name, part in state.items()}


def require_finite(network: nn.Module, step: int) -> None:
    """Stop a run whose weights have diverged. A NaN stays once it is there, so a look before each save is enough."""
    if not torch.stack([weight.isfinite().all() for weight in network.parameters()]).all():
        raise UserError(
            f"the weights are not finite at step {step}. Any earlier checkpoint is unharmed. "
            "If it was the flow that diverged, start a new run with a smaller --lr."
        )


def restore(state: State, saved: Mapping[str, Any]) -> int:
    """Load a snapshot into the networks and optimisers, and return its step."""
    for name, part in state.items():
        part.load_state_dict(saved[name])
    return saved["step"]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM land in a list, to be acted on between two steps."""
    received: list[int] = []
    handlers = {s: signal.signal(s, lambda number, _: received.append(number)) for s in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
