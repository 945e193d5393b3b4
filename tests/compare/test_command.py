import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from repository import ROOT
from scipy import stats

from pipeline.compare.results import compare_optimizers
from pipeline.core.charts import draw
from pipeline.core.config.compose import Composer
from pipeline.store.folder import RunFolder

AS_SVG = draw.as_svg  # While these tests run, charts are left out.
# With 12 steps in an epoch of the digits.
SHORT = ["trainer.max_epochs=1", "baseline=none", "hydra.launcher.n_jobs=1"]
MOODY = """
import os, signal
from pathlib import Path
from pipeline import hookimpl
from pipeline.components.optim.specs import SGD

class Moody(SGD):
    def build(self, params):
        if Path("broken").exists():
            raise KeyError("not mended yet")
        return super().build(params)

@hookimpl
def pipeline_components():
    return {"moody": Moody}

@hookimpl
def pipeline_run_started(context):
    if context.config.seed == 2 and Path("interrupt").exists():
        Path("interrupt").unlink()
        os.kill(os.getppid(), signal.SIGINT)
"""


def read(path):
    return json.loads(path.read_text())


def test_a_comparison_over_two_experiments(cli, project):
    (project / "experiments").mkdir()
    (project / "experiments/small.yaml").write_text("model: {hidden: [64]}\noptimizer: {lr: 9}")
    (project / "experiments/acc.yaml").write_text("objective: validation/accuracy")
    words = ["adamw", "still:sgd", "twin:adamw", "experiment=small,acc", "still.lr=0", *SHORT]
    words += ["optimizer.lr=0.01"]
    outcome = cli("compare", *words, "--seeds", 3, "-o", "my results")
    assert outcome.code == 0, outcome.err
    assert "18 runs" in outcome.out.splitlines()[0]
    assert "still is worse than adamw (worse on small, acc)." in outcome.out
    folder = project / "my results"
    record = read(folder / "comparison.json")
    assert record["status"] == "finished"
    assert record["verdicts"] == {"still": "worse", "twin": "no detectable difference"}
    assert [found["metric"] for found in record["experiments"]] == ["test/loss", "test/accuracy"]

    standings, scores = record["experiments"][0]["optimizers"], {}
    for label, standing in standings.items():
        runs = [RunFolder(folder / run["folder"]) for run in standing["seeds"]]
        assert [run.read_settings()["seed"] for run in runs] == [1, 2, 3]
        assert {run.read_result().steps for run in runs} == {12}
        scores[label] = [run.read_result().metrics["test"]["loss"] for run in runs]
    low, high = stats.ttest_rel(scores["still"], scores["adamw"]).confidence_interval(1 - 0.03 / 4)
    difference = standings["still"]["against_first"]["difference"]
    assert (difference["low"], difference["high"]) == pytest.approx((low, high))

    winner = RunFolder(folder / standings["still"]["winner"]["folder"]).read_config()
    again = Composer().config(shlex.split(standings["still"]["reproduce"])[2:])
    assert (again.optimizer, again.model, again.seed) == (winner.optimizer, winner.model, 2)

    page = (folder / "report.html").read_text()
    assert "pipeline resume" in cli("compare", *words, "-o", "my results").err
    folder.rename(project / "moved")
    assert cli("report", "moved", "-o", "again.html").code == 0
    assert (project / "again.html").read_text() == page
    assert cli("report", "moved/seeds").code == cli("report", "moved/seeds/0").code == 0


@pytest.mark.slow
def test_resume_after_a_crash_and_after_ctrl_c(cli, project):
    (project / "plugins").mkdir()
    (project / "plugins/moody.py").write_text(MOODY)
    (project / "broken").touch()
    (project / "interrupt").touch()
    outcome = cli("compare", "sgd", "moody", *SHORT, "--trials", 2, "--seeds", 2, "-o", "c")
    assert outcome.code == 1
    assert "Every trial of moody on digits crashed: KeyError: 'not mended yet'" in outcome.err
    record = project / "c/comparison.json"
    assert (read(record)["status"], read(record)["verdicts"]) == ("failed", {})
    assert "no verdicts yet" in cli("report", "c").err
    assert "keeps its settings" in cli("resume", "c", "trainer.max_epochs=2").err
    (project / "c/tuning/1/mine.txt").touch()
    first_trial = (project / "c/tuning/0/result.json").read_bytes()

    (project / "broken").unlink()
    outcome = cli("resume", "c")
    assert (outcome.code, read(record)["status"]) == (130, "interrupted")
    assert "pipeline resume c" in outcome.out

    assert cli("resume", "c", "hydra.launcher.n_jobs=2").code == 0
    assert read(record)["verdicts"] == {"moody": "no detectable difference"}
    assert (project / "c/tuning/0/result.json").read_bytes() == first_trial
    # The two share every seed, so their weights and batches, and so every digit of each score.
    sgd, moody = read(record)["experiments"][0]["optimizers"].values()
    scores = [run["test"] for run in sgd["seeds"]]
    assert scores == [run["test"] for run in moody["seeds"]]
    assert scores[0] != scores[1]
    for winner in sgd["seeds"]:
        tried = [run for run in sgd["trials"] if run["seed"] == winner["seed"]]
        assert len(tried) == 2
        assert winner["folder"] == min(tried, key=lambda run: run["validation"])["folder"]
        stored = RunFolder(project / "c" / winner["folder"]).read_settings()
        assert stored["optimizer"]["lr"] == winner["settings"]["optimizer.lr"]
    assert len(sgd["extra_trials"]) >= 7
    assert (project / "c/tuning/1/mine.txt").exists()

    finished = record.read_bytes()
    assert "moody: no detectable difference from sgd." in cli("resume", "c").out
    assert record.read_bytes() == finished


@pytest.mark.slow
def test_an_extension_reuses_the_runs_and_refuses_changed_data(cli, project, monkeypatch):
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez("rows.npz", x=x, y=x.sum(1))
    monkeypatch.setenv("TOKEN", "s3cret")
    address = "+tracking.tags.source=https://me:s3cret@example.org"
    words = ["adamw", "sgd", "optimizer.lr=0.01,0.1", "data=arrays", "data.path=rows.npz", *SHORT]
    words += ["+tracking.tags.token=${oc.env:TOKEN}", address]
    results = compare_optimizers([*words, "--trials", 1, "--seeds", 2, "-o", "c"])
    assert list(results.table["optimizer"]) == ["adamw", "sgd"]
    assert (list(results.verdicts), len(results.trials)) == (["sgd"], 4)
    monkeypatch.setattr(draw, "as_svg", AS_SVG)
    assert "<svg" in results._repr_html_()
    record = project / "c/comparison.json"
    first, old = record.read_bytes(), set(project.glob("c/seeds/*/result.json"))
    ends = {file: read(file)["ended_at"] for file in old}

    assert "Type this again" in cli("resume", "c", "--seeds", 3).err
    assert "from 2 to" in cli("resume", "c", "--seeds", 1).err
    assert "is none" in cli("resume", "c/seeds", "--seeds", 3).err
    np.savez("rows.npz", x=x, y=-x.sum(1))
    outcome = cli("resume", "c", "--seeds", 3, address)
    assert (outcome.code, "data" in outcome.err, record.read_bytes()) == (2, True, first)

    np.savez("rows.npz", x=x, y=x.sum(1))
    outcome = cli("resume", "c", "--seeds", 3, "--trials", 2, address)
    assert outcome.code == 0, outcome.err
    assert len(results.trials) == len(list(project.glob("c/seeds/*/result.json"))) == 12
    assert ends == {file: read(file)["ended_at"] for file in old}
    assert "it had 1 trials on 2 seeds before" in (project / "c/report.html").read_text()
    assert "cannot be lower" in cli("resume", "c", "--trials", 1).err
    files = [file for file in (project / "c").rglob("*") if file.is_file()]
    assert [file for file in files if b"s3cret" in file.read_bytes()] == []


def test_a_finished_comparison_of_format_1_keeps_its_verdicts(cli, project):
    stored = ROOT / "tests/store/format-1/expected/comparison-record.json"
    (project / "c").mkdir()
    record = Path(shutil.copy(stored, project / "c/comparison.json"))
    before = read(record)
    [(label, verdict)] = before["verdicts"].items()
    assert verdict in cli("resume", "c").out.rpartition(f"\n{label}")[2]
    assert "tuned only once" in cli("resume", "c", "--seeds", 9).err
    assert cli("report", "c").code == 0
    assert "not cover the luck of the tuning" in (project / "c/report.html").read_text()
    assert read(record) | {"run_id": None} == before | {"run_id": None}


def test_a_refused_optimizer_stops_all_before_any_run(cli, project):
    outcome = cli("compare", "adamw", "lbfgs", "trainer.accumulate_grad_batches=2", "-o", "c")
    assert outcome.code == 2
    assert "accumulate_grad_batches=1" in outcome.err
    assert not (project / "c").exists()
