"""The installed command: `stochflow train ...` does what `python train.py ...` does, for every script here."""

import runpy
import sys
from pathlib import Path


def main() -> None:
    home = Path(__file__).parent
    files = [*home.glob("*.py"), *home.glob("*/*.py")]
    scripts = [path for path in files if '\nif __name__ == "__main__":' in path.read_text("utf-8")]
    names = sorted(".".join(path.relative_to(home).with_suffix("").parts) for path in scripts)
    if len(sys.argv) < 2 or sys.argv[1] not in names:
        print(f"usage: stochflow {'|'.join(names)} [--help] ...")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    name = sys.argv.pop(1)
    sys.argv[0] = f"stochflow {name}"
    sys.path.insert(0, str(home))  # as Python does for a script: its neighbours come before any other `data.py`
    runpy.run_module(name, run_name="__main__")
