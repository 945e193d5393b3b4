"""`pipeline new`, and the checks of the other kinds, on what it writes and on spoiled copies."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from repository import ROOT

import pipeline
from pipeline.core.plugin.config import LIST_KINDS
from pipeline.core.plugin.registry import KINDS
from pipeline.testing import check

RULES = ROOT / "pyproject.toml"


def tool(*words, **environment):
    done = subprocess.run(
        [sys.executable, "-m", *words], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_plugin_passes_its_checks_and_trains(cli, only_checks, kind):
    only_checks("")  # That is every check, without the timings that follow them.
    assert cli("new", kind, "my-own").code == 0
    report = check(f"{kind}=my-own")
    assert not report.failures, report
    assert all(outcome.status == "passed" for outcome in report.outcomes), report
    choice = f"{'+' * (kind in LIST_KINDS)}{kind}=my-own"
    assert (
        pipeline.train(["exporter=[]", "baseline=none", choice, "trainer.max_steps=3"]).steps == 3
    )


def test_all_that_it_writes_passes_ruff(cli):
    for kind in KINDS:
        assert cli("new", kind, f"a_{kind}").code == 0
        assert cli("new", kind, kind[0] + kind + "x" * (31 - len(kind)), "--package").code == 0
    for rules in (["--isolated"], ["--config", RULES]):
        tool("ruff", "check", "--no-cache", *rules, "plugins")
        tool("ruff", "format", "--no-cache", "--check", *rules, "plugins")


def test_a_package_loads_by_its_entry_point(cli, project, monkeypatch, only_checks):
    assert "pip install -e plugins/fancy" in cli("new", "optimizer", "Fancy", "--package").out
    assert "pip install -e plugins/fancy" in cli("check", "optimizer=Fancy").err

    # What pip would leave, without building anything.
    described = tomllib.loads(Path("plugins/fancy/pyproject.toml").read_text())["project"]
    [(group, entries)] = described["entry-points"].items()
    record = Path("plugins/fancy/pipeline_fancy-0.1.0.dist-info")
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {described['name']}\nVersion: 0.1.0\n")
    (record / "entry_points.txt").write_text(f"[{group}]\nFancy = {entries['Fancy']}\n")
    monkeypatch.syspath_prepend(record.parent.absolute())
    monkeypatch.chdir("plugins/fancy")
    assert "[pipeline-fancy 0.1.0]" in cli("plugins", "optimizer").out
    only_checks("builds and takes a step")
    tests = {}
    exec(Path("tests/test_fancy.py").read_text(), tests)
    tests["test_the_plugin_keeps_its_contract"]()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimizer taken", "plugins/taken.py exists already"),
        ("model Taken --package", "plugins/taken.py exists already"),
        ("optimizer sgd", "optimizer=sgd already (built-in)"),
        ("optimiser mine", "Did you mean 'optimizer'"),
        ("optimizer ../mine", "cannot name a plugin"),
        ("optimizer 2nd", "cannot name a plugin"),
        ("optimizer null", "means something else"),
        ("optimizer test_me", "means something else"),
    ],
)
def test_refusals_write_nothing(cli, words, message):
    Path("plugins").mkdir()
    Path("plugins/taken.py").write_text("# Mine.\n")
    outcome = cli("new", *words.split())
    assert (outcome.code, message in outcome.err) == (2, True), outcome
    assert {file.name: file.read_text() for file in Path().rglob("*.py")} == {
        "taken.py": "# Mine.\n"
    }


@pytest.mark.parametrize(
    ("kind", "sound", "spoiled", "failure"),
    [
        ("data", "default_rng(0)", "default_rng()", "loads the same rows every time"),
        ("model", "context.outputs", "context.outputs + 1", "fits the data's shapes"),
        ("model", "nn.GELU()", "nn.Softmax(dim=0)", "scores each row by itself in eval mode"),
        ("trainer", "state=optimizer.state_dict", "", "resumes exactly"),
        ("trainer", "optimizer.step()", "pass", "lowers the loss"),
        ("trainer", "if supervisor.step(report)", "if supervisor.step(report) and 0", "limit"),
        ("modifier", "(1 - self.beta) * step", "step.mul_(1 - self.beta)", "is a pure function"),
        ("modifier", "return average,", "return -average,", "lowers the loss"),
        ("scheduler", "return float(min(", "return -float(min(", "gives usable rates"),
        ("monitor", 'self.lowest = state["lowest"]', "self.lowest = 0", "resumes exactly"),
        (
            "monitor",
            "rise = report",
            "next(self.context.model.parameters()).data.mul_(0.9); rise = report",
            "leaves training as it is",
        ),
        ("eval", "CalibrationError(classes)", "CalibrationError(classes, norm=1)", "scores a run"),
        ("exporter", "torch.tensor(file[name])", "torch.tensor(-file[name])", "writes the trained"),
        ("exporter", "model.load_state_dict", "dict", "reloads what it wrote"),
    ],
)
def test_a_spoiled_plugin_fails_the_check_for_its_fault(
    cli, only_checks, kind, sound, spoiled, failure
):
    only_checks(failure)
    assert cli("new", kind, "mine").code == 0
    file = Path("plugins/mine.py")
    assert sound in file.read_text()
    file.write_text(file.read_text().replace(sound, spoiled))
    report = check(f"{kind}=mine")
    assert any(failure in outcome.name for outcome in report.failures), report
