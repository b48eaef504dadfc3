"""Which code made a run? A checkpoint records it, so that an edit to the method cannot pass unnoticed."""

import json
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import TypedDict

import stochflow
from stochflow.cli import note
from stochflow.hashing import digest

METHOD = ("interpolants.py", "unet.py", "vae.py", "train.py", "sample.py")
HOME = Path(stochflow.__path__[-1])  # of the seven scripts


class Code(TypedDict):
    version: str
    commit: str | None
    files: dict[str, str]  # a digest of each of the method's files


def file_digests() -> dict[str, str]:
    return {name: digest((HOME / name).read_text("utf-8")) for name in METHOD}


def commit() -> str | None:
    """The commit of a clone, or of a package that was installed from a git URL."""
    with suppress(OSError, PackageNotFoundError):
        if (HOME / ".git").exists():
            answer = subprocess.run(["git", "rev-parse", "HEAD"], cwd=HOME, capture_output=True, text=True)
            return answer.stdout.strip() or None
        origin = json.loads(distribution("stochflow").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def with_current(history: list[Code]) -> list[Code]:
    """The versions of the code that have trained a run, with the running one added if it is new."""
    if history and history[-1]["files"] == file_digests():
        return history
    return [*history, {"version": stochflow.__version__, "commit": commit(), "files": file_digests()}]


def note_changes(run: Path, history: list[Code]) -> None:
    """Say so if any of a run was trained by other code than the running one."""
    now = file_digests()
    for code in history:
        if changed := [name for name in METHOD if code["files"].get(name) != now[name]]:
            origin = f"version {code['version']}" + (f", commit {code['commit'][:7]}" if code["commit"] else "")
            detail = f", with a different {', '.join(changed)}" if code["files"] else ""
            note(f"{run} was trained by other code ({origin}){detail}. For this code alone, give a new --out.")
            return
