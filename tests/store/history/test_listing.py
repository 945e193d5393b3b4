import csv
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from repository import ROOT

from pipeline.core.errors import UserError
from pipeline.core.plugin.config import flatten
from pipeline.store.history.listing import list_runs, settings
from pipeline.store.locate import find_folder, find_run

SGD = {"optimizer": {"name": "sgd", "lr": 0.05}}


@pytest.fixture
def runs(stored_run, stored_sweep):
    stored_run("a", "base", objective=0.3, metrics={"test": {"accuracy": 0.9}})
    stored_run("b", tags={"team": "search"}, settings={"seed": 1}, objective=0.2)
    stored_run("c", settings=SGD, status="failed", failure_kind="diverged")
    stored_run("d", settings={"model": {"name": "mlp", "hidden": [32]}}, status="running")
    stored_sweep("s")


def folders(**arguments):
    return " ".join(row["folder"].removeprefix("runs/") for row in list_runs(**arguments))


def test_the_table_shows_what_differs(runs, cli):
    assert cli("runs").out.splitlines() == [
        "run  name          age  status    validation/loss  settings",
        "s    (sweep of 2)  54m  finished  0.1000           optimizer=sgd optimizer.lr=0.1,0.2",
        "d                  56m  killed                     model.hidden=[32]",
        "c                  57m  diverged                   optimizer=sgd optimizer.lr=0.05",
        "b                  58m  finished  0.2000           seed=1 tags.team=search",
        "a    base          59m  finished  0.3000",
        "",
        "Where not shown: optimizer=adamw optimizer.lr=0.001 model.hidden=[128,128] seed=0",
    ]
    assert find_run("d").read_result().status == "running"  # Listing writes nothing.


def test_filters(runs):
    expected = {
        "optimizer=sgd": "s c",
        "optimizer.name = SGD": "s c",
        "optimizer!=sgd": "d b a",
        "optimizer.lr=1e-3": "d b a",
        "optimizer.lr=0.2,0.05": "s c",
        "optimizer.lr>0.15": "s",
        "optimizer.lr<=0.05": "d c b a",
        "model.hidden=[128, 128]": "s c b a",
        "model.hidden=32": "d",
        "exporter=onnx": "s d c b a",
        "tracking.tags.team=se*": "b",
        "tags.team=*": "b",
        "tags.team=null": "s d c a",
        "test/accuracy>0.75": "a",
        "status=failed": "d c",
        "status=killed": "d",
        "name=base": "a",
        "age>58m": "b a",
        "kind=sweep": "s",
    }
    assert {text: folders(where=[text]) for text in expected} == expected
    assert folders(where=["optimizer=sgd", "objective<0.15"], trials=True) == "s/0"
    assert folders(root="runs/s") == "s/1 s/0"


def test_sorting_puts_the_best_first_and_runs_without_a_value_last(runs, stored_run):
    for name, accuracy in (("e", 0.5), ("f", 0.7)):
        stored_run(name, objective=accuracy, objective_name="validation/accuracy", direction="max")
    assert folders(sort="objective") == "f e s b a d c"
    assert folders(sort="test/accuracy", reverse=True, trials=True).startswith("a s/0 s/1 f")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["optimizer.lrr=1"], "Did you mean 'optimizer.lr'?"),
        (["--sort", "test/acuracy"], "Did you mean 'test/accuracy'?"),
        (["--show", "sed"], "Did you mean 'seed'?"),
        (["sgd"], "is not a filter"),
        (["seed>one"], "seed is a number"),
        (["--in", "nowhere"], "is not a run"),
    ],
)
def test_a_mistake_is_named(runs, cli, argv, message):
    outcome = cli("runs", *argv)
    assert (outcome.code, message in outcome.err) == (2, True)


def test_json_and_csv_hold_the_same_and_text_stays_text(runs, stored_run, cli):
    stored_run("e", "=1+1\n\x1b[2J")
    as_json = json.loads(cli("runs", "--json").out)
    as_csv = list(csv.DictReader(io.StringIO(cli("runs", "--csv").out)))
    assert [row["folder"] for row in as_json] == [row["folder"] for row in as_csv]
    assert (as_json[0]["name"], as_csv[0]["name"]) == ("=1+1\n\x1b[2J", "'=1+1\n\x1b[2J")
    assert (as_json[1]["optimizer.lr"], as_csv[1]["optimizer.lr"]) == ([0.1, 0.2], "[0.1, 0.2]")
    stored_run("f", "red\x1b[31m")
    assert "red\\x1b[31m" in cli("runs").out


def test_damaged_folders_are_listed_as_such(stored_run, cli):
    stored_run("whole")
    stored_run("cut").result_file.write_text("{")
    stored_run("foreign").result_file.write_text("[1]")
    stored_run("newer", format=99)
    stored_run("config").config_file.write_text("a: [")
    stored_run("no-config").config_file.unlink()
    outcome = cli("runs", "--sort", "objective")
    assert (outcome.code, outcome.out.count("damaged"), outcome.err.count("warning")) == (0, 5, 5)
    assert folders(where=["status=finished"]) == "whole"


def test_reading_by_sections_equals_reading_the_whole_file(stored_run):
    draw, run = random.Random(0), stored_run("one")
    shared = {"a": [1]}
    for _ in range(100):
        texts = ["".join(draw.choices("ab:\n -#'\"", k=draw.randint(0, 99))) for _ in range(3)]
        nested = {"first": texts[0], "second": {"x": texts[1:]}, "third": shared}
        nested |= {"alias": shared} if draw.random() < 0.3 else {}
        run.config_file.write_text(yaml.dump(nested, Dumper=yaml.CSafeDumper, sort_keys=False))
        assert settings(run) == flatten(nested)


def test_stored_runs_of_format_1_are_listed():
    listed = list_runs(ROOT / "tests/store/format-1")
    assert {row["kind"] for row in listed} == {"run", "sweep", "comparison"}
    assert [row["error"] for row in listed if row["status"] == "damaged"] == []


def test_listing_imports_nothing_heavy(runs):
    script = (
        "import sys; from pipeline.cli import main; main(['runs']); main(['diff', 'a', 'b'])\n"
        "assert not {'torch', 'mlflow', 'pandas', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_name_finds_its_run_and_an_ambiguous_one_lists_the_matches(runs, stored_run):
    assert find_folder("base") == Path("runs/a")
    with pytest.raises(UserError, match="Did you mean 'base'"):
        find_folder("bass")
    stored_run("s/2", "base")
    with pytest.raises(UserError, match=r"(?s)2 runs are named 'base'.*runs/a .*runs/s/2 "):
        find_folder("base")


def test_a_run_id_finds_its_own_run_and_not_one_that_started_from_it(stored_run):
    stored_run("a", overrides=["model.weights=" + "f" * 32])
    stored_run("b", run_id="f" * 32)
    assert find_folder("f" * 32) == Path("runs/b")


def test_diff_shows_each_kind_of_difference(stored_run, cli):
    old = stored_run("old", data_fingerprint="a" * 64, metrics={"test": {"loss": 0.5}}, steps=10)
    new = stored_run("new", "faster", (), SGD, data_fingerprint="b" * 64, steps=10)
    new.update(metrics={"test": {"loss": 0.25}})
    for run, commit, torch in ((old, "1" * 40, "2.11"), (new, "2" * 40, "2.13")):
        facts = {
            "python": "3.11",
            "git": {"commit": commit},
            "packages": {"torch": torch, "a": "1"},
        }
        (run.path / "provenance").mkdir()
        (run.path / "provenance/environment.json").write_text(json.dumps(facts))
    assert [line.split() for line in cli("diff", "old", "faster").out.splitlines()] == [
        ["runs/old", "runs/new", "change"],
        ["settings"],
        ["optimizer", "adamw", "sgd"],
        ["optimizer.lr", "0.001", "0.05"],
        ["optimizer.weight_decay", "0.01", "-"],
        ["data"],
        ["fingerprint", "a" * 12, "b" * 12],
        ["code"],
        ["git.commit", "1" * 12, "2" * 12],
        ["versions"],
        ["torch", "2.11", "2.13"],
        ["scores"],
        ["test/loss", "0.5000", "0.2500"],
    ]
    new.update(data_fingerprint="a" * 64)  # Only scores on the same data have a difference.
    assert cli("diff", "old", "faster").out.split()[-1] == "-0.25"
    assert cli("diff", "old", "old").out.count("the same") == 5


@pytest.mark.parametrize("flags", [[], ["--trials"]])
def test_the_newest_rows_are_the_first_of_all_rows(runs, cli, flags):
    def listed(limit):
        rows = json.loads(cli("runs", "--json", "-n", limit, *flags).out)
        return [row | {"age": None} for row in rows]

    Path("runs/d/config.yaml").write_text("[")
    everything = listed(0)
    assert everything[-1]["status"] == "damaged"
    for limit in range(1, 8):
        assert listed(limit) == everything[:limit]
    assert f"These are 2 of {len(everything)}." in cli("runs", "-n", 2, *flags).out
