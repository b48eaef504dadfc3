"""Seven files that hold the method, and imports that run one way."""

import ast
import subprocess
import sys

from conftest import ROOT

from stochflow import launcher

SEVEN = {"interpolants", "metrics", "sample", "shells", "train", "unet", "vae"}
OUTER = {"baselines", "course", "experiments", "floweo"}


def imported(path):
    """The dotted names that a file imports anywhere in it, as lists."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def ours(path):
    return {name[1] if name[0] == "stochflow" else name[0] for name in imported(path) if name != ["stochflow"]}


def test_the_top_level_is_seven_short_files():
    lengths = {path.stem: len(path.read_text("utf-8").splitlines()) for path in ROOT.glob("*.py")}
    assert set(lengths) == SEVEN
    assert max(lengths.values()) <= 400


def test_imports_run_from_the_outer_folders_to_the_seven_to_the_support():
    support = [path for path in ROOT.glob("stochflow/**/*.py") if path != ROOT / "stochflow/__init__.py"]
    assert len(support) > 20
    assert {path.name for path in support if ours(path) & (SEVEN | OUTER)} == set()
    assert {path.name for path in ROOT.glob("*.py") if ours(path) & OUTER} == set()


def test_no_file_imports_a_second_copy_of_one_of_the_seven():
    files = [*ROOT.glob("*.py"), *(path for folder in [*OUTER, "tests"] for path in ROOT.glob(f"{folder}/*.py"))]
    assert {path.name for path in files if any(name[0] in SEVEN for name in imported(path))} == set()


def test_importing_the_package_loads_neither_the_seven_nor_torch():
    code = "import sys, stochflow; print(sorted({'torch', 'stochflow.sample'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "[]\n"


def test_the_installed_command_offers_every_script():
    files = [*ROOT.glob("*.py"), *(path for folder in OUTER - {"course"} for path in ROOT.glob(f"{folder}/*.py"))]
    scripts = [path for path in files if '__name__ == "__main__"' in path.read_text("utf-8")]
    assert {".".join(path.relative_to(ROOT).with_suffix("").parts) for path in scripts} == set(launcher.COMMANDS)
