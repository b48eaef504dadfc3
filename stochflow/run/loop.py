"""Watching over any training loop: a progress bar, and saves that lose no work.

A loop's state is a dictionary of everything with a `state_dict` that its steps change. It is restored before the first
step, and saved now and then, at the end, and on Ctrl-C or SIGTERM. Each step's randomness comes from (seed, step)
alone, so a resumed run repeats an unbroken one exactly.
"""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from tqdm import tqdm

from stochflow import UserError, processes, storage
from stochflow.cli import Stopped, note
from stochflow.hashing import seed_from

State = dict[str, Any]  # networks and optimisers, by the keys that they are saved under
Step = TypeVar("Step")


def seeded(label: str, steps: range, seed: int) -> Iterator[int]:
    """Those steps, each with its own seed."""
    for step in steps:
        torch.manual_seed(seed_from(seed, label, step))
        yield step


def resume_alone(label: str, state: State, path: Path, total: int, seed: int, every: int) -> Iterator[int]:
    """The steps left of a training that one process does alone, for the cache. Its state is kept in the file `path`."""
    if total:
        note(f"The {label} is trained once for these images, and kept in {path.parent}.")
    steps = range(restore(state, storage.load(path)) if path.exists() else 0, total)

    def save(done: int) -> None:
        storage.save(path, snapshot(state, done))

    return supervised(label, seeded(label, steps, seed), steps, every, save, alone=True)


def supervised(
    label: str,
    loop: Iterable[Step],
    steps: range,
    every: int,
    save: Callable[[int], None],
    alone: bool = False,
    resumable: bool = True,
) -> Iterator[Step]:
    """Whatever a loop yields for each of its steps. After some of them, `save` is called with the number that are done.

    Unless it trains `alone`, all processes stop together. Unless it is `resumable`, a signal stops it at once.
    """
    if steps and steps.start:
        note(f"Resuming the {label} at step {steps.start} of {steps.stop}.")
    with (
        deferred_signals(resumable) as received,
        tqdm(desc=label, initial=steps.start, total=steps.stop, unit="step", mininterval=1) as bar,
    ):
        for done, result in enumerate(loop, steps.start + 1):
            yield result
            bar.update()
            stop = max(received, default=0)
            stop = stop if alone else processes.largest(stop)
            if processes.is_first() and (stop or done % every == 0 or done == steps.stop):
                save(done)
            if stop:
                bar.close()
                note(f"Stopped, and saved at step {done}. The same command goes on from there.")
                raise Stopped(128 + stop)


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
        if isinstance(part, torch.optim.Optimizer):
            match_layouts(part)
    return saved["step"]


def match_layouts(optimiser: torch.optim.Optimizer) -> None:
    """Give Adam's moments their weights' memory layout, which depends on the device. Its fused step assumes it."""
    for weight, moments in optimiser.state.items():
        for name, moment in moments.items():
            if moment.ndim and moment.stride() != weight.stride():
                moments[name] = torch.empty_like(weight).copy_(moment)


@contextmanager
def deferred_signals(enabled: bool) -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM land in a list, to be acted on between two steps. Only the main thread ever gets them."""
    received: list[int] = []
    signals = (
        (signal.SIGINT, signal.SIGTERM) if enabled and threading.current_thread() is threading.main_thread() else ()
    )
    handlers = {own: signal.signal(own, lambda number, _: received.append(number)) for own in signals}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
