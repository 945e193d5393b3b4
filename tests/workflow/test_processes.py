"""Stages side by side, after a failure or a kill, in two workflows at once, and on launchers."""

import signal
from pathlib import Path

import pytest

import pipeline

STEPS = """
    import os, time

    def meet(out, name, other=None, token=None):
        (out / "half").write_text("written")
        with open("calls", "a") as calls:
            calls.write(name)
        if os.path.exists(f"fail-{name}"):
            raise ValueError(f"no {name}")
        deadline = time.monotonic() + 200
        while other and not os.path.exists(f"here-{other}"):
            open(f"here-{name}", "w").close()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        open(f"here-{name}", "w").close()
        (out / "whole").write_text(name)
        variables = os.environ if token else ()
        on_launcher = any(key.startswith(("SUBMITIT_", "RAY_RAYLET")) for key in variables)
        return {"on_launcher": on_launcher, "token": len(token or "")}

    def join(out, parts):
        (out / "all").write_text("".join((part / "whole").read_text() for part in parts))
"""
FLOW = """
    a: {call: steps.meet, arguments: {name: a}}
    b: {call: steps.meet, arguments: {name: b}}
    both: {call: steps.join, arguments: {parts: ["${stage:a}", "${stage:b}"]}}
"""


@pytest.fixture
def pair(flow):
    flow.write({"steps.py": STEPS, "flow": FLOW})
    return flow


def calls():
    return "".join(sorted(Path("calls").read_text())) if Path("calls").exists() else ""


def test_after_a_failure_the_same_command_goes_on(pair):
    Path("fail-a").touch()
    pair.run(code=1)
    assert "a: ValueError: no a" in pair.outcome.err
    assert [stage.status for stage in pair.stages.values()] == ["failed", "finished", "skipped"]
    folder = pair.folder
    Path("fail-a").unlink()
    assert list(pair.run()) == ["a", "both"]
    assert (pair.folder, pair["a"], calls()) == (folder, folder / "a", "aab")
    assert (pair["both"] / "all").read_text() == "ab"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_half_written_stage_is_never_reused(pair, spawn, number):
    pair.write({"flow": "a: {call: steps.meet, arguments: {name: a, other: gate}}"})
    command = spawn("workflow", "flow")
    command.wait_until(calls)
    command.send(number)
    assert command.wait() in (-signal.SIGKILL, 130)
    Path("here-gate").touch()
    assert pair.run() == {"a": "it did not finish"}
    assert (pair["a"] / "whole").exists()


@pytest.mark.slow
def test_two_workflows_compute_a_shared_stage_once(pair, spawn):
    stage = "%s: {call: steps.meet, arguments: {name: a, other: gate}}"
    pair.write({"flow": stage % "a", "workflows/other.yaml": stage % "renamed"})
    first = spawn("workflow", "flow")
    first.wait_until(calls)
    second = spawn("workflow", "other")
    second.wait_until(lambda: "Waiting for it" in second.output)
    Path("here-gate").touch()
    assert (first.wait(), second.wait(), calls()) == (0, 0, "a")
    assert "renamed: reused" in second.output


@pytest.mark.parametrize(
    "launcher",
    [
        "hydra.launcher.n_jobs=2",
        pytest.param("hydra/launcher=submitit_local", marks=pytest.mark.slow),
        pytest.param("hydra/launcher=joblib hydra.launcher.n_jobs=2", marks=pytest.mark.slow),
        pytest.param("hydra/launcher=ray", marks=pytest.mark.service),
    ],
)
def test_independent_stages_run_side_by_side(pair, launcher, monkeypatch):
    monkeypatch.setattr("pipeline.sweep.launchers.single.allowed_cores", lambda: 2)
    token = "https://me:hunter2@example.org"
    is_local = "hydra/launcher" not in launcher
    if is_local:  # The test of a failure already joins two results on this machine.
        pair.edit("workflows/flow.yaml", "both:", "# both:")
    pair.run("a.other=b", "b.other=a", f"a.token='{token}'", *launcher.split())
    assert [(pair[name] / "whole").read_text() for name in "ab"] == ["a", "b"]
    assert is_local or (pair["both"] / "all").read_text() == "ab"
    on_launcher = "submitit" in launcher or "ray" in launcher
    assert pair.stages["a"].result.scores == {"on_launcher": on_launcher, "token": len(token)}
    assert not [p for p in Path("runs").rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


@pytest.mark.slow
def test_from_python_with_branches(pair):
    pair.write({"flow": "a: {call: steps.meet, arguments: {name: a}}"})
    done = pipeline.run_workflow("flow", {"a.token": ("<i>", "four")})
    assert list(done.table["token"]) == [3, 4]
    assert (done["a [a.token='four']"] / "whole").read_text() == "a"
    page = (done.path / "report.html").read_text()
    assert "The branches of a" in page
    assert page.count("<rect") == 2
    assert "<i>" not in page
