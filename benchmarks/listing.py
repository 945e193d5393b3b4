"""Times `runs`, the look-up of a run, `sync` and a new run in a project of 10,000 runs.

The runs are copies of one real run, each with its own seed, learning rate and scores, and its own
rows in MLflow's database. `sync` checks a folder of 200 of them, and only those have all the run's
files. It and the new run are timed beside the same command in a project of only those 200.
"""

import argparse
import functools
import json
import random
import shutil
import sqlite3
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

import yaml
from measure import PIPELINE, in_turn, seconds, show, show_ratio

from pipeline.store.tracking.tracked import digest

WHOLE_RUNS = 200
TRAIN = (*PIPELINE, "train", "trainer.max_steps=5", "model.hidden=[2]")
RECORDS = ("config.yaml", "result.json", "tracking.json")
PLAIN = (
    "import glob, yaml\n"
    "for file in glob.glob('runs/*/config.yaml'): yaml.load(open(file, 'rb'), yaml.CSafeLoader)"
)
PLAIN_JSON = "import glob, json\nfor file in glob.glob('runs/*/result.json'): json.load(open(file))"


class Copier:
    """Copies the run in `first`, with its rows in the store, under new IDs."""

    def __init__(self, project: Path, database: sqlite3.Connection) -> None:
        self.runs, self.first, self.database = project / "runs", project / "first", database
        self.records = {name: (self.first / name).read_text() for name in RECORDS}
        self.config = yaml.safe_load(self.records["config.yaml"])
        self.run_id = json.loads(self.records["result.json"])["run_id"]
        (self.model_id,) = database.execute("SELECT model_id FROM logged_models").fetchone()
        self.ids = [self.run_id, self.model_id.removeprefix("m-")]
        self.ids += [row[0] for row in database.execute("SELECT input_uuid FROM inputs")]
        self.rows = {}
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            rows = database.execute(f"SELECT * FROM {table}").fetchall()
            own = [row for row in rows if any(known in str(row) for known in self.ids)]
            if own:
                self.rows[table] = json.dumps(own)
        self.draw = random.Random(0)

    def copy(self, number: int) -> None:
        is_whole = number < WHOLE_RUNS
        folder = self.runs / ("whole" if is_whole else "") / f"{number:05}"
        new = {old: uuid.uuid4().hex for old in self.ids} | {str(self.first): str(folder)}

        def renamed(text: str) -> str:
            return functools.reduce(lambda text, pair: text.replace(*pair), new.items(), text)

        for table, text in self.rows.items():
            rows = json.loads(renamed(text))
            marks = ",".join("?" * len(rows[0]))
            self.database.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)
        shutil.copytree(self.first, folder) if is_whole else folder.mkdir()
        self.config["seed"], self.config["optimizer"]["lr"] = (
            number,
            10 ** self.draw.uniform(-4, -1),
        )
        (folder / "config.yaml").write_text(yaml.dump(self.config, None, yaml.CSafeDumper))
        result = json.loads(renamed(self.records["result.json"]))
        result |= {"objective": self.draw.random(), "started_at": time.time() - 60 * number}
        (folder / "result.json").write_text(json.dumps(result, indent=2))
        notes = json.loads(renamed(self.records["tracking.json"]))
        notes |= {"run_name": f"try-{number}", "delivered_record": digest(folder / "result.json")}
        notes["home"]["inode"] = folder.stat().st_ino
        (folder / "tracking.json").write_text(json.dumps(notes, indent=2))
        if is_whole:
            for stored in (self.run_id, f"models/{self.model_id}"):
                shutil.copytree(
                    self.runs / "artifacts" / stored, renamed(f"{self.runs}/artifacts/{stored}")
                )
            for name in ("config.yaml", "result.json"):
                shutil.copy(folder / name, self.runs / "artifacts" / new[self.run_id] / "artifacts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        project = Path(home).resolve()

        def measure(commands: dict[str, tuple[str, ...]]) -> dict[str, list[float]]:
            sides = {n: functools.partial(seconds, *c, folder=project) for n, c in commands.items()}
            return in_turn(sides, options.repeats)

        seconds(*TRAIN, "exporter=[mlflow]", "hydra.run.dir=first", folder=project)
        tracked = {"sync": (*PIPELINE, "sync", "runs/whole"), "a new run": (*TRAIN, "exporter=[]")}
        with closing(sqlite3.connect(project / "runs" / "mlflow.db")) as database:
            copier, times = Copier(project, database), {}
            for size, numbers in {
                "few": range(WHOLE_RUNS),
                "all": range(WHOLE_RUNS, options.runs),
            }.items():
                with database:
                    for number in numbers:
                        copier.copy(number)
                times |= {f"{name}, {size}": taken for name, taken in measure(tracked).items()}
        show(f"Among {WHOLE_RUNS} runs (few) and {options.runs:,} (all)", times, "s")
        for name in tracked:
            show_ratio(times, f"{name}, all", f"{name}, few")

        runs = (*PIPELINE, "runs")
        listings = {
            "a screenful": (*runs, "-n", "30"),
            "runs": runs,
            "filtered": (*runs, "optimizer.lr<0.01", "--sort=objective"),
        }
        listings |= {"--csv": (*runs, "--csv")}
        look_ups = {name: (*runs, "--in", name) for name in ("latest", f"try-{options.runs - 1}")}
        plain = {"parsing the YAML": ("-c", PLAIN), "parsing the results": ("-c", PLAIN_JSON)}
        times = measure(listings | look_ups | plain)
        show(f"Listing {options.runs:,} runs", times, "s")
        for name in listings:
            show_ratio(times, name, "parsing the YAML")
        for name in look_ups:
            show_ratio(times, name, "parsing the results")


if __name__ == "__main__":
    main()
