"""The marking marks: blanks fail, the real code passes, and the usual mistakes are caught."""

import ast
import importlib
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
from conftest import ROOT, contents
from scipy.optimize import linear_sum_assignment

from course import __main__ as course
from course import lab, test_marks
from course.exercises import EXERCISES, PAGES
from course.gaussians import exact_fields
from stochflow import UserError, interpolants, metrics, sample

MISTAKES = [
    ("1.1", "1 - t, -torch", "1 - t, torch"),
    ("1.2", "pi * (2 * pi * t).sin()", "(2 * pi * t).sin()"),
    ("1.3", " + g_dot * z", ""),
    ("1.3", "t.reshape(-1, *[1] * (x0.ndim - 1))", "t"),
    ("1.4", "(eta - z)", "(eta + z)"),
    ("1.4", "weight * (v", "(v"),
    ("2.1", "x + (s - t) * v(x, t)", "x + v(x, t) / (len(grid) - 1)"),
    ("2.2", "(slope + v(x + (s - t) * slope, s)) / 2", "slope"),
    ("2.2", "v(x + (s - t) * slope, s)", "v(x + (s - t) * slope, t)"),
    ("2.2", "v(x + (s - t) * slope, s)", "v(x, s)"),
    ("2.3", "v - torch.where", "v + torch.where"),
    ("2.3", "torch.where(diffusion(t) > 0, diffusion(t) / gamma, 0)", "diffusion(t) / gamma"),
    ("2.4", "2 * diffusion(t) * (s - t)", "diffusion(t) * (s - t)"),
    ("2.4", "slope + kick, s)", "slope, s)"),
    ("3.1", "source_z if in_stage_one", "epsilon * source_z if in_stage_one"),
    ("3.2", "draw_times(x0), std * ", "draw_times(x0), "),
    ("3.2", "interpolate(x0, x1, z", "interpolate(x0, x1 + 0.5 * std * torch.randn_like(x1), z"),
    ("3.3", "interpolate(x0, x1, z", "interpolate(x0, x1 + config.source_noise * torch.randn_like(x1), z"),
    ("3.3", "config.source_noise, in_stage_one)", "config.source_noise)"),
    ("3.4", "epsilon, flow.in_stage_one", "0, flow.in_stage_one"),
    ("4.1", "(len(features) - 1)", "len(features)"),
    ("4.1", "torch.linalg.svdvals(a @ b.T).sum()", "a.norm() * b.norm()"),
    ("4.2", "order].sqrt()", "order]"),
    ("4.2", "torch.randperm(len(source), generator=torch.Generator().manual_seed(1))", "torch.arange(len(source))"),
    ("5.1", "cost[members][:, members]", "cost[members][:, members].T"),
    ("5.1", ".square().cpu()", ".cpu()"),
    ("5.2", ", generator=generator)", ")"),
    ("5.3", "kappa / 2 *", "kappa *"),
]

ALSO_RIGHT = [
    ("1.3", "t.reshape(-1, *[1] * (x0.ndim - 1))", "t.view(len(x0), *[1] * (x0.ndim - 1))"),
    ("3.2", "std = noise_std(x0, method)", "std = noise_std(sources, method)"),
    ("3.3", "else 0 * z", "else torch.zeros_like(z)"),
    ("4.1", "torch.linalg.svdvals(a @ b.T).sum()", "torch.linalg.eigvals(a.T @ a @ b.T @ b).sqrt().real.sum()"),
]


def rewrite(number, edit, monkeypatch):
    """Give an exercise's functions the code that they have in an edited copy of their file."""
    exercise = EXERCISES[number]
    module, source = importlib.import_module(f"stochflow.{exercise.file[:-3]}"), (ROOT / exercise.file).read_text()
    assert edit(source) != source
    for node in ast.parse(edit(source)).body:
        if getattr(node, "name", "") in exercise.functions.split():
            scope = dict(vars(module))
            exec(ast.unparse(node), scope)
            monkeypatch.setattr(getattr(module, node.name), "__code__", scope[node.name].__code__)


def blank_after(number, monkeypatch):
    for later in (other for other in EXERCISES if other > number):
        rewrite(later, lambda source, later=later: course.blank(source, later), monkeypatch)


def check(number):
    torch.manual_seed(0)
    getattr(test_marks, f"test_{number.replace('.', '_')}")()


def mark(folder):
    result = subprocess.run([sys.executable, "-m", "pytest", "course"], cwd=folder, capture_output=True, text=True)
    return (
        result.returncode,
        dict(re.findall(r"^(\d\.\d)  (passed|FAILED|to do|needs)", result.stdout, re.M)),
        result.stdout,
    )


@pytest.mark.parametrize("number", EXERCISES)
def test_an_exercise_passes_with_only_those_that_it_needs_and_fails_when_blank_itself(number, monkeypatch):
    needs = EXERCISES[number].needs.split()
    assert all(other < number for other in needs)
    for other in sorted(set(EXERCISES) - {number, *needs}):
        rewrite(other, lambda source, other=other: course.blank(source, other), monkeypatch)
    check(number)
    rewrite(number, lambda source: course.blank(source, number), monkeypatch)
    with pytest.raises(NotImplementedError, match=number):
        check(number)


@pytest.mark.parametrize(("number", "right", "wrong"), MISTAKES)
def test_a_typical_mistake_is_caught(number, right, wrong, monkeypatch):
    rewrite(number, lambda source: source.replace(right, wrong), monkeypatch)
    with pytest.raises(AssertionError):
        check(number)


@pytest.mark.parametrize(("number", "ours", "theirs"), ALSO_RIGHT)
def test_another_right_answer_passes(number, ours, theirs, monkeypatch):
    rewrite(number, lambda source: source.replace(ours, theirs), monkeypatch)
    check(number)


def test_a_copy_fails_every_exercise_with_a_hint_and_holds_no_answer(tmp_path):
    course.main(["copy"])
    everything = b"".join(contents(tmp_path / "copy").values()).decode(errors="ignore")
    leaked = set()
    for number, exercise in EXERCISES.items():
        source = (ROOT / exercise.file).read_text()
        answer = Counter(source.splitlines()) - Counter(course.blank(source, number).splitlines())
        leaked |= {line.strip() for line in answer if len(line.strip()) > 30 and line.strip() in everything}
    answers = (ROOT / "course/teachers/answers.md").read_text("utf-8").splitlines()
    leaked |= {line for line in answers if len(line) > 40 and line in everything}
    assert leaked == set() and not (tmp_path / "copy/course/teachers").exists()
    code, marks, output = mark(tmp_path / "copy")
    assert (code, set(marks)) == (1, set(EXERCISES)) and "passed" not in marks.values()
    assert all(exercise.hint in output for exercise in EXERCISES.values())
    with pytest.raises(UserError, match="someone's work"):
        course.main(["copy"])


def test_what_is_not_left_blank_passes(tmp_path):
    course.main(["copy", "--only", "5"])
    assert mark(tmp_path / "copy")[1] == {number: "to do" if number > "5" else "passed" for number in EXERCISES}


def test_the_model_answers_cover_every_page():
    headings = re.findall(r"^## (.*)", (ROOT / "course/teachers/answers.md").read_text("utf-8"), re.M)
    assert headings == [(ROOT / "course" / page).read_text("utf-8").splitlines()[0][2:] for page in PAGES.values()]


def test_answer_1_the_losses_of_a_perfect_network():
    (x0, x1), z, t = lab.gaussians(400_000), torch.randn(400_000, 1), torch.full((400_000,), 0.5)
    x_t, velocity = interpolants.interpolate(x0, x1, z, t, interpolants.make_gamma("sin2", 1))
    found = interpolants.losses(lambda x, t, _: exact_fields(x, t[:, None]), x_t, t, t, velocity, z)
    assert found.tolist() == pytest.approx([2.5 - 1 / 1.625, 1 - 1 / 1.625], rel=0.01)


@pytest.mark.parametrize(("sign", "deviation"), [(1, 1.5), (-1, 3.1)])
def test_answer_2_the_wrong_sign_keeps_the_mean(sign, deviation):
    def drift(x, t):
        v, eta = exact_fields(x, t)
        return sample.sde_drift(v, sign * eta, interpolants.sin2(t)[0], t)

    x1 = sample.last(sample.stochastic_heun(drift, lab.gaussians(40_000)[0], sample.linear_grid(100)))
    assert [float(x1.mean()), float(x1.std())] == pytest.approx([2, deviation], abs=0.05)


def test_answer_4_unrelated_targets_can_all_be_matched():
    sources, targets = torch.randn(2, 100, 3, 4, 4)
    partners = linear_sum_assignment(metrics.pairwise_mse(sources, targets).sqrt())[1]
    assert metrics.matched(sources, targets) < 0.1 and metrics.matched(sources, targets[partners]) == 1


def test_each_page_names_its_functions():
    for number, exercise in EXERCISES.items():
        page = (ROOT / "course" / PAGES[number[0]]).read_text()
        assert all(re.search(rf"\| {number} \|.*`{name}`", page) for name in exercise.functions.split())


@pytest.mark.slow
@pytest.mark.parametrize("assignment", lab.LABS)
def test_an_experiment_needs_no_later_assignment(assignment, tmp_path, monkeypatch):
    blank_after(f"{assignment}.9", monkeypatch)
    lab.main([assignment])
    assert (tmp_path / f"runs/course/lab-{assignment}.png").exists()
