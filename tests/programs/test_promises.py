"""The rules of scripts/promises, on a made-up project."""

import importlib
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
NAMES = ["load", "load(dtype)", "load(tuning)", "File", "File.read", "helper"]
STEP = "- Python `headrace.load`: it is now `read`. Upgrade: rename the call.\n"


class Project:
    def __init__(self, root):
        self.root = root
        self.record = root / "tests/interface/python.txt"
        self.write("README.md", "```python\nhr.load(path, dtype=half)  # A helper.\n```\n")
        self.write("docs/files.md", "A `File` can `read`. It needs no helper.\n")
        self.write("docs/architecture.md", "`load` calls `helper`, with `tuning`.\n")
        self.write("tests/interface/python.txt", "")
        self.log("")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def log(self, text):
        self.write(
            "CHANGELOG.md", f"# Changelog\n\n## Unreleased\n\n### Names and signatures\n\n{text}"
        )

    def check(self, without=(), record=False):
        fact = importlib.import_module("interface.package")._fact
        facts = [fact(f"headrace.{name}") for name in NAMES if name not in without]
        faults = importlib.import_module("check_interface").faults
        return "\n".join(faults(self.root, "python", facts, record))


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    project = Project(tmp_path)
    assert not project.check(record=True)
    return project


def test_only_the_code_of_user_pages_is_recorded(project):
    expected = ["headrace.File", "headrace.File.read", "headrace.load", "headrace.load(dtype)"]
    assert project.record.read_text().split() == expected


def test_a_name_that_no_page_shows_may_go(project):
    assert not project.check(without=["helper", "load(tuning)"])


@pytest.mark.parametrize("record", [False, True])
def test_a_promised_name_may_not_go(project, record):
    assert "gone or changed: headrace.File.read" in project.check(["File.read"], record)
    assert "headrace.File.read" in project.record.read_text()


def test_a_promise_outlasts_its_page(project):
    project.write("docs/files.md", "")
    assert not project.check(record=True)
    assert "gone or changed: headrace.File.read" in project.check(without=["File.read"])


def test_a_name_in_a_linked_example_must_be_recorded(project):
    project.write("examples/tour.py", "hr.helper()\n")
    assert not project.check()
    project.write("docs/tour.md", "See [the tour](../examples/tour.py).\n")
    assert "--record it: headrace.helper" in project.check()
    assert not project.check(record=True)
    assert "gone or changed: headrace.helper" in project.check(without=["helper"])


def test_an_upgrade_step_lets_a_name_go_with_its_parameters(project):
    gone = ["load", "load(dtype)", "load(tuning)"]
    project.log(STEP.replace(" Upgrade", "\n  Upgrade"))
    assert not project.check(without=gone)
    assert not project.check(without=gone, record=True)
    assert project.record.read_text().split() == ["headrace.File", "headrace.File.read"]


def test_the_step_for_a_name_that_stays_does_not_cover_its_parameters(project):
    project.log(STEP)
    assert "gone or changed: headrace.load(dtype)" in project.check(without=["load(dtype)"])


@pytest.mark.parametrize(
    "entry",
    [
        "- `headrace.load` is faster.\n",
        "- Python `headrace.load`: it is now `read`.\n",
        "- Python `headrace.load`: it is now `read`. Upgrade:\n",
        "- Python `headrace.File`: it is slower. Upgrade: use `headrace.load`.\n",
        STEP.replace("headrace.load", "load"),
        STEP.replace("headrace.load", "headrace"),
        STEP.replace("Python", "Rust"),
        f"<!--\n{STEP}-->\n",
        f"## 0.1.0\n\n### Names and signatures\n\n{STEP}",
        f"### Loading\n\n{STEP}",
    ],
)
def test_a_mention_is_no_upgrade_step(project, entry):
    project.log(entry)
    assert "gone or changed: headrace.load\n" in project.check(without=["load"])


def test_the_step_for_a_field_covers_the_order_of_the_next(project):
    recorded = {"headrace::Options::first | int", "headrace::Options::next | follows first"}
    excused = importlib.import_module("check_interface").excused
    assert excused(recorded, set(), {"headrace::Options::first"}) == recorded
