"""In any order of commands, no file of the user's is changed, deleted or uploaded."""

import itertools
import os
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from pipeline.store.folder import RunFolder
from pipeline.store.locate import members_of

PLUGINS = """
import uuid
from pipeline import ExporterSpec, Monitor, MonitorSpec, hookimpl

class Bundle(ExporterSpec):
    def export(self, context):
        (context.path / "bundle/data").mkdir(parents=True)
        (context.path / "bundle/MLmodel").write_text(f"model_uuid: x{uuid.uuid4().hex}")
        (context.path / "bundle/data/weights.txt").write_text("weights")
        return context.path / "bundle"

class Diary(MonitorSpec):
    def build(self, context):
        (context.path / "diary").mkdir(exist_ok=True)
        (context.path / "diary/days.txt").write_text("a plugin's")
        return Monitor()

@hookimpl
def pipeline_components():
    return {"bundle": Bundle, "diary": Diary}
"""
TINY = [
    *("trainer=stacked", "model=linear", "trainer.max_steps=2", "trainer.max_epochs=null"),
    *("exporter=[bundle]", "monitor=[diary]", "checkpoint.keep=2"),
]
MARK = b"the user's own: "
# Beside ours, within our folders, and under names that a later command would write.
PLACES = [
    *("notes.md", "patients.csv", "model_old.safetensors", "analysis/a.json", ".draft.partial"),
    *("plots/roc.png", "files/vocabulary.txt", "provenance/why.txt", "diary/mine.txt"),
    *("export/final/card.md", "export/final/bundle/card.md", "export/final/bundle/data/more.txt"),
    *("export/other/bundle/MLmodel", "checkpoints/step-best.ckpt", "ranking.csv", "report.html"),
    *("checkpoints/step-000000002.ckpt", "checkpoints/step-000000004.ckpt", "traceback.txt"),
    *("evaluations.jsonl", "system.jsonl", "sample.parquet", "2/output.log", "2/config.yaml"),
]


class World:
    def __init__(self, cli, seed):
        self.cli, self.random = cli, random.Random(seed)
        self.names = (Path("runs", f"n{number}") for number in itertools.count())
        self.folders = []
        self.mine = {}
        self.copies = set()
        self.limits = itertools.count(4, 2)

    def command(self, *words):
        """Only a user's file in the way may stop a command."""
        outcome = self.cli(*words)
        records = [RunFolder(m) for folder in self.folders for m in members_of(folder)]
        errors = [folder.read_state().error or "" for folder in records if folder.record_file]
        text = " ".join([outcome.out, outcome.err, *errors])
        assert outcome.code == 0 or "in the way" in text, (words, outcome)
        return outcome.code == 0

    def put(self, folder):
        for place in self.random.sample(PLACES, 4):
            file = folder / place
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                self.mine[file] = MARK + place.encode()
                file.write_bytes(self.mine[file])

    def start(self, *words):
        folder = next(self.names)
        if self.random.random() < 0.3:
            self.put(folder)
        if self.command("train", *TINY, *words[:-1], f"{words[-1]}={folder}"):
            self.folders.append(folder)

    def a_run(self):
        members = map(RunFolder, members_of(self.random.choice(self.folders)))
        return self.random.choice([run for run in members if run.holds_run()]).path

    def train(self):
        self.start("hydra.run.dir")

    def sweep(self):
        self.start("-m", "seed=0,1", "hydra.sweep.dir")

    def add(self):
        self.put(self.random.choice(self.folders))
        self.put(Path(os.path.relpath(self.a_run())))

    def resume(self):
        folder = self.random.choice(self.folders)
        is_run = RunFolder(folder).holds_run()
        more = f"trainer.max_steps={next(self.limits)}" if is_run else "seed=0,1,2"
        self.command("resume", folder, more)

    def export(self):
        self.command("export", self.a_run(), *self.random.choice([[], ["export_name=other"]]))

    def report(self):
        self.command("report", self.random.choice(self.folders))
        self.command("eval", self.a_run())

    def sync(self):
        assert self.command("sync")

    def copy(self):
        source, target = self.random.choice(self.folders), next(self.names)
        shutil.copytree(source, target)
        self.mine |= self.carried(source, target)
        self.folders.append(target)

    def move(self):
        source, target = self.random.choice(self.folders), next(self.names)
        source.rename(target)
        staying = {file: text for file, text in self.mine.items() if source not in file.parents}
        self.mine = staying | self.carried(source, target)
        self.folders[self.folders.index(source)] = target
        self.copies ^= {source, target} if source in self.copies else set()

    def carried(self, source, target):
        inside = {file: text for file, text in self.mine.items() if source in file.parents}
        return {target / file.relative_to(source): text for file, text in inside.items()}

    def remove(self):
        folder = self.folders.pop(self.random.randrange(len(self.folders)))
        ids = {run_id(other) for other in self.folders if other not in self.copies}
        before = ids & active_runs()
        assert self.command("remove", folder, "--yes")
        left = {file for file in folder.rglob("*") if file.is_file()}
        assert left == {file for file in self.mine if folder in file.parents}
        assert before <= active_runs()

    def check(self):
        assert {file: file.read_bytes() for file in self.mine} == self.mine
        for file in Path("runs/artifacts").rglob("*"):
            assert not (file.is_file() and MARK in file.read_bytes()), file

    def step(self, name):
        if name == "copy":
            self.copy()
            self.copies.add(self.folders[-1])
        else:
            getattr(self, name)()
        self.check()


def run_id(folder):
    return RunFolder(folder).read_state().run_id


def active_runs():
    with closing(sqlite3.connect("runs/mlflow.db")) as database:
        rows = database.execute("select run_uuid from runs where lifecycle_stage = 'active'")
        return {row[0] for row in rows}


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_a_users_file_is_never_changed_deleted_or_uploaded(seed, project, cli, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    Path("plugins").mkdir()
    Path("plugins/writers.py").write_text(PLUGINS)
    world = World(cli, seed)
    steps = ["add"] * 5 + ["resume", "export", "copy", "sweep", "move", "report", "remove"]
    if seed:  # The first seed takes each command once, and the slow ones repeat them.
        steps = [*steps, "resume", "export", "copy", "train", "sync"] * 2
    world.random.shuffle(steps)
    for name in ["train", *steps, "sync"]:
        while not world.folders:
            world.step(world.random.choice(["train", "sweep"]))
        world.step(name)
    assert list(Path("runs/artifacts").rglob("weights.txt"))
    while world.folders:
        world.step("remove")
    assert world.mine
