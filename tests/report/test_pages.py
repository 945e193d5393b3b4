import itertools
import math
import re
import subprocess
from contextlib import closing
from html.parser import HTMLParser

import pytest
import yaml

from pipeline.report.page import as_command
from pipeline.report.sweep import run_html, sweep_html, sweep_page
from pipeline.store.folder import RunFolder
from pipeline.store.journal import Journal
from pipeline.store.result import Result
from pipeline.store.sweep import Rank, SweepSummary, TrialRecord, write_summary
from pipeline.sweep.ranking import rank

LABEL = "\"'></title></pre><script>alert(1)</script><img src=x onerror=alert(2)> é {{7*7}} $_^$"


class Document(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.html = file.read_text(encoding="utf-8")
        self.feed(self.html)
        # Nothing may run, and nothing may be fetched.
        for tag, attributes in self.tags:
            assert tag not in ("script", "link", "iframe", "a")
            assert not any(name.startswith("on") for name in attributes)
            assert attributes.get("src", "data:").startswith("data:")
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] * bool(text.strip())

    def count(self, name):
        return sum(name in (tag, attributes.get("class")) for tag, attributes in self.tags)

    def markers(self, kind):
        groups = re.findall(f'(?s)<g class="{kind}">.*?</g>', self.html)
        return sum(group.count("<use") for group in groups)


def write_run(path, losses=(2.0, 1.0, 0.5), **fields):
    folder = RunFolder(path)
    path.mkdir(parents=True)
    folder.write_result(Result(objective_name="validation/loss", **fields))
    folder.config_file.write_text(yaml.safe_dump({"tracking": {"run_name": LABEL}, "seed": 4}))
    with closing(Journal(folder.journal_file)) as journal:
        for step, loss in enumerate(losses):
            journal.log(step, {"train/loss": loss, "validation/loss": loss, LABEL: 1})
    return folder


def test_a_run(cli, project):
    metrics = {"test": {"rows": 180, "loss": 0.1234, LABEL: None}}
    exports = {"final": {"onnx": "export/final/model.onnx"}}
    folder = write_run(project / "runs/a", status="finished", metrics=metrics, exports=exports)
    folder.plots.mkdir()
    (folder.plots / "test.png").write_bytes(b"\x89PNG")
    assert cli("report", "latest").out == "runs/a/report.html\n"
    page = Document(folder.path / "report.html")
    assert {LABEL, "finished", "180", "0.1234", "export/final/model.onnx"} <= set(page.texts)
    assert (page.count("line"), page.count("img")) == (3, 1)


@pytest.mark.parametrize("losses", [(), (1.0, math.inf, math.nan)])
def test_a_failed_run(cli, project, losses):
    folder = write_run(project / "a", losses, status="failed", error=f"Bad {LABEL}")
    folder.traceback_file.write_text(f"Traceback {LABEL}", encoding="utf-8")
    assert cli("report", "a", "-o", "new/page.html").code == 0
    page = Document(project / "new/page.html")
    assert {f"Bad {LABEL}", f"Traceback {LABEL}", "failed"} <= set(page.texts)


def test_a_sweep(cli, project):
    outcomes = [("finished", 0.5), ("finished", 0.25), ("failed", None), ("pruned", 0.9)]
    trials = [
        TrialRecord(
            number=n,
            folder=str(n),
            overrides=[],
            settings={"optimizer.lr": 10.0**-n, "tag": LABEL if n % 2 else [1, 2]},
            status=status,
            objective=objective,
            error=f"Cause {LABEL}" if status == "failed" else None,
        )
        for n, (status, objective) in enumerate([*outcomes, ("pending", None)])
    ]
    for trial in trials[:4]:
        write_run(project / "s" / trial.folder)
    ranking = [
        Rank(settings=trials[1].settings, mean=0.25, sd=0.0125, trials=["1"], missing=1),
        Rank(settings=trials[0].settings, mean=0.5, sd=None, trials=["0"]),
    ]
    summary = SweepSummary(trials=trials, ranking=ranking, winner="1", reproduce=f"train {LABEL}")
    summary.objective_name = "validation/loss"
    write_summary(project / "s", summary)
    assert cli("report", "s").code == 0
    page = Document(project / "s/report.html")
    assert page.texts.index("0.2500 ± 0.0125") < page.texts.index("0.5000")
    assert {LABEL, f"Cause {LABEL}", f"train {LABEL}", "1 of 2"} <= set(page.texts)
    assert {"validation/loss by optimizer.lr", "validation/loss by tag"} <= set(page.texts)
    assert "The best optimizer.lr by tag" in page.texts
    assert (page.count("line"), page.markers("dots"), page.markers("crosses")) == (9, 6, 2)


def test_a_sweep_shows_the_best_rate_for_each_value_of_another_key(tmp_path):
    # The best rate halves as the width doubles, and at 128 it lies below those tried.
    points = itertools.product([64, 128, 32], [0.01, 0.02, 0.04, 0.08], [0, 1])
    trials = [
        TrialRecord(
            number=n,
            folder=str(n),
            overrides=[f"model.width={width}", f"optimizer.lr={rate}", f"seed={seed}"],
            settings={"model.width": width, "optimizer.lr": rate, "seed": seed},
            status="finished",
            objective=math.log(rate * width / 1.28) ** 2 + seed + width,
            objective_name="validation/loss",
        )
        for n, (width, rate, seed) in enumerate(points)
    ]
    summary = SweepSummary(trials=trials)
    rank(summary)
    write_summary(tmp_path, summary)
    [section] = [s for s in sweep_page(tmp_path).sections if "best rate" in s.title]
    table, charts, _ = section.blocks
    assert [list(map(str, row[:3])) for row in table.rows] == [
        ["32", "0.04", ""],
        ["64", "0.02", ""],
        ["128", "0.01", "the lowest tried"],
    ]
    assert charts.charts[0].lines[0].points == [(32, 0.04), (64, 0.02), (128, 0.01)]
    assert "The best optimizer.lr by model.width" in sweep_html(tmp_path)


def test_runs_side_by_side(cli, project):
    for seed, name in enumerate(("a", "b")):
        fields = {"metrics": {"test": {"loss": 0.25 + seed}}, "data_fingerprint": name}
        folder = write_run(project / "runs" / name, status="finished", **fields)
        folder.config_file.write_text(yaml.safe_dump({"seed": seed, "same": LABEL, name: 1}))
    write_summary(project / "runs", SweepSummary(winner="b"))
    assert cli("report", "a", "runs").out == "runs/side-by-side.html\n"
    page = Document(project / "runs/side-by-side.html")
    assert "differ a b a 1 (not set) seed 0 1 b (not set) 1 Scores" in page.text
    assert "test/loss 0.2500 1.2500" in page.text
    assert f"key value same {LABEL}" in page.text
    assert "These runs read different data" in page.text
    assert page.count("line") == 6


def test_a_notebook_gets_the_scores_the_baselines_and_the_curves(project):
    scores = {
        "metrics": {"test": {"loss": 0.25}},
        "baselines": {"constant": {"test": {"loss": 2.5}}},
    }
    folder = write_run(project / "a", status="finished", warnings=[LABEL], **scores)
    (project / "cell.html").write_text(run_html(folder.path), encoding="utf-8")
    cell = Document(project / "cell.html")
    assert f"test 0.2500 constant baseline on test 2.5000 {LABEL}" in cell.text
    assert [cell.count(name) for name in ("line", "body", "details")] == [3, 0, 0]


def test_a_sweep_with_nothing_finished(cli, project):
    write_summary(project, SweepSummary(trials=[TrialRecord(number=0, folder="0", overrides=[])]))
    assert cli("report", ".").code == 0
    assert "No trial has finished." in Document(project / "report.html").texts


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere", "is not a run"),
        ("a -o a/result.json", "does not end in .html"),
        ("a -o a/result.json/page.html", "Cannot write"),
        ("a c", "is a comparison"),
        ("c", "comparison.json is damaged"),
    ],
)
def test_refusals(cli, project, words, message):
    folder = write_run(project / "a")
    (project / "c").mkdir()
    (project / "c/comparison.json").write_text("{")
    outcome = cli("report", *words.split())
    assert (outcome.code, message in outcome.err) == (2, True)
    assert folder.read_result().status == "running"


def test_a_shell_reads_a_command_as_the_words_that_it_was_made_of():
    words = ["a='b c'", "a='$HOME'", "a='`x`'", "a='\\'", 'a="b"', "a='b!'", "a=[1,2]"]
    line = as_command(["printf", "%s\n", *words])
    assert subprocess.check_output(["sh", "-c", line], text=True).splitlines() == words
