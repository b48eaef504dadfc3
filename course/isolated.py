"""Check one exercise of a submission in a process of its own, with the real code in all the other blanks."""

import importlib
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from course.exercises import EXERCISES, ROOT
from course.loading import load
from stochflow import UserError

READY = "ready"


def check(submission: Path, number: str, scratch: str, sender: Connection) -> None:
    """Send READY or the marker's own error before any of the student's code runs, and then the verdict.

    "passed" is sent only once the check has returned, so no early exit can earn it.
    """
    exercise = EXERCISES[number]
    try:
        test = getattr(importlib.import_module("course.test_marks"), f"test_{number.replace('.', '_')}")
        os.chdir(scratch)
        for stream in (1, 2):  # what the student prints
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        for name in exercise.functions.split():  # or a deleted function would be marked as the real one
            delattr(sys.modules[f"stochflow.{Path(exercise.file).stem}"], name)
    except Exception as error:
        sender.send(repr(error))
        return
    sender.send(READY)
    try:
        load(submission / exercise.file)
        load(ROOT / exercise.file, without=exercise.functions.split())
        torch.manual_seed(0)
        test()
        sender.send("passed")
    except SyntaxError:
        sender.send("syntax error")
    except Exception as error:
        sender.send("to do" if isinstance(error, NotImplementedError) else "failed")


def marker_error(cause: str) -> UserError:
    """The error for a fault that is no student's."""
    return UserError(f"the checks cannot start: {cause}. Nothing was marked. Make `python -m pytest course` pass here.")


def wait_until_ready(receiver: Connection) -> None:
    """Wait for a check's process to start, which takes none of the student's time."""
    try:
        message = receiver.recv()
    except EOFError:
        message = "their process ended"
    if message != READY:
        raise marker_error(message)


def verdict(submission: Path, number: str, seconds: float) -> str:
    """Either "passed", or a few words on why not. A failure before the student's code runs raises a UserError."""
    if not os.access(submission / EXERCISES[number].file, os.R_OK):
        return f"no {EXERCISES[number].file}"
    context = multiprocessing.get_context("spawn") if os.name == "nt" else multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["course.test_marks", "torch.distributed.tensor"])  # slow imports, made only once
    receiver, sender = context.Pipe(duplex=False)
    with TemporaryDirectory() as scratch:
        process = context.Process(target=check, args=(submission, number, scratch, sender))
        process.start()
        sender.close()
        try:
            wait_until_ready(receiver)
            return receiver.recv() if receiver.poll(seconds) else "out of time"
        except EOFError:
            return "stopped early"
        finally:
            process.kill()
            process.join()
