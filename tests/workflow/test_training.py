"""Workflows whose stages train, score, export and promote."""

import contextlib
import json
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient
from repository import ROOT

import pipeline

CHURN = """
    clean:
      call: prepare.clean            # clean(out: Path, raw), which writes into out
      arguments: {raw: "${file:raw.csv}"}
    pretrain:
      train: [data=table, "data.path=${stage:clean}/rows.csv", data.target=left]
    tune:
      train: [experiment=churn, "model.init_from=${stage:pretrain}", "optimizer.lr=0.001,0.01"]
"""
PREPARE = """
    def clean(out, raw):
        (out / "rows.csv").write_text(raw.read_text().lower())
"""
TINY = """
    defaults: [{override /exporter: []}]
    trainer: {max_steps: 6, threads: 1}
    model: {hidden: [4]}
"""
RECIPE = "defaults: [{override /data: table}]\ndata: {path: recent.csv, target: left}\n"
PLUGIN = """
    from pipeline import OptimizerSpec, hookimpl

    class Unused(OptimizerSpec):
        def build(self, params): ...

    @hookimpl
    def pipeline_components():
        return {"unused": Unused}
"""
HOOK = "from pipeline import hookimpl\n@hookimpl\ndef pipeline_run_started(context): ...\n"


def table(seed, rows=120):
    draw = random.Random(seed)
    points = [(draw.gauss(0, 1), draw.gauss(0, 1)) for _ in range(rows)]
    return "a,b,left\n" + "".join(f"{a},{b},{'YES' if a > b else 'NO'}\n" for a, b in points)


def weights(run):
    return (pipeline.load(run).path / "model.safetensors").read_bytes()


@pytest.fixture
def churn(flow):
    flow.write({"flow": CHURN, "prepare.py": PREPARE, "conf/config.yaml": TINY})
    flow.write({"raw.csv": table(0), "recent.csv": table(1).lower()})
    flow.write({"experiments/churn.yaml": RECIPE, "plugins/unused.py": PLUGIN})
    return flow


@contextlib.contextmanager
def replaced(name, text):
    path = Path(name)
    before = path.read_bytes() if path.exists() else None
    path.write_text(text)
    yield
    path.unlink() if before is None else path.write_bytes(before)


@pytest.mark.slow
def test_cleaning_pretraining_and_a_sweep(churn, cli):
    assert list(churn.run()) == ["clean", "pretrain", "tune"]
    folder, winner = churn.folder, churn["tune"]
    assert pipeline.load("latest").path == pipeline.load(folder / "tune").path == winner.absolute()
    alone = pipeline.train(["data=table", f"data.path={folder}/clean/rows.csv", "data.target=left"])
    assert weights(alone) == weights(churn["pretrain"])

    client = MlflowClient()
    parent = client.get_run(json.loads((folder / "workflow.json").read_text())["run_id"])
    nested = client.get_run(pipeline.load(churn["pretrain"]).run_id)
    assert nested.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert parent.info.status == "FINISHED"
    inputs = {(each.tags[0].value, each.dataset.name) for each in parent.inputs.dataset_inputs}
    assert {("clean", "clean: raw.csv"), ("tune", "tune: recent.csv")} <= inputs

    for file, text, expected in [
        ("experiments/churn.yaml", f"# A comment.\n{RECIPE}", {}),
        ("plugins/unused.py", Path("plugins/unused.py").read_text() + "x = 1\n", {}),
        ("recent.csv", table(2), {"tune": "recent.csv changed"}),
        ("experiments/churn.yaml", f"{RECIPE}seed: 3", {"tune": "seed changed"}),
    ]:
        with replaced(file, text):
            assert churn.why() == expected
    with replaced("plugins/hook.py", HOOK):
        assert churn.why()["pretrain"] == "the plugins that act on every run changed"
    assert churn.why("pretrain.seed=0") == {}

    # The same weights come out, so the sweep stays. Its parent's rows are put back for it.
    shutil.rmtree(churn["clean"])
    assert list(churn.run("--force", "pretrain")) == ["clean", "pretrain"]
    assert churn["tune"] == winner
    (winner / "model.safetensors").write_bytes(weights(alone))
    assert churn.why() == {"tune": f"its output {folder}/tune changed"}
    assert cli("report", folder).code == cli("remove", folder, "latest", "--yes").code == 0
    assert not folder.exists()


@pytest.mark.slow
def test_branches_scores_predictions_and_a_promotion(flow, cli):
    name = Path.cwd().name
    stages = f"""
        fit: {{train: [data=table, data.path=rows.csv, data.target=left, "exporter=[mlflow]"]}}
        release: {{promote: ["${{stage:fit}}", {name}@champion]}}
        score: {{eval: ["${{stage:release}}", +eval.new.path=new.csv]}}
        answers: {{predict: ["${{stage:release}}", new.csv, -o, answers.csv]}}
        files: {{export: ["${{stage:release}}", "exporter=[torch]"]}}
    """
    flow.write(
        {"flow": stages, "conf/config.yaml": TINY, "rows.csv": table(0, 400), "new.csv": table(1)}
    )
    flow.run("fit.seed=0,1")
    assert "mean ± sd" in flow.outcome.out
    branches = [stage.result for stage in flow.stages.values() if stage.name == "fit"]
    best = min(branches, key=lambda result: result.objective).path
    assert weights(f"models:/{name}@champion") == weights(best)
    assert json.loads((flow["score"] / "scores.json").read_text())["new"]["rows"] == 120
    assert flow["files"] == Path(best, "export/final-2")
    answers = Path("answers.csv").read_text()
    Path("answers.csv").unlink()
    assert flow.run("fit.seed=0,1") == {}
    assert Path("answers.csv").read_text() == answers

    with replaced("new.csv", table(2)):
        assert set(flow.why("fit.seed=0,1")) == {"score", "answers"}
    with replaced("answers.csv", "mine"):
        flow.run("fit.seed=0,1", code=2)
        assert Path("answers.csv").read_text() == "mine"

    words = ["data=table", "data.path=rows.csv", "data.target=left", "exporter=[mlflow]"]
    better = pipeline.train([*words, "trainer.max_steps=60", "optimizer.lr=0.1"])
    assert cli("promote", better.path, f"{name}@champion", "--force").code == 0
    assert flow.run("fit.seed=0,1", code=1) == {"release": f"the alias {name}@champion was moved"}
    assert "keeps the alias champion" in flow.outcome.err
    assert [flow.stages[label].status for label in ("release", "score")] == ["refused", "skipped"]


MODEL = """
    import os, time
    from pathlib import Path
    import torch

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.scale = float(Path("sca" + "le").read_text())

        def forward(self, x):
            import late
            if self.training and torch.is_grad_enabled():
                with open("steps", "a") as steps:
                    steps.write(".")
                if os.path.getsize("steps") > 22 and os.path.exists("hold"):
                    time.sleep(200)
            return super().forward(x) * self.scale * late.FACTOR + int(os.getenv("SHIFT", 0))
"""
OWN = """
    fit:
      train: data=table data.path=rows.csv data.target=left model=custom model._target_=net.Net
        trainer.max_steps=30 trainer.threads=1 checkpoint.every_n_steps=5 exporter=[]
"""


@pytest.fixture
def own(flow):
    flow.write({"flow": OWN, "net.py": MODEL, "late.py": "FACTOR = 1", "scale": "1"})
    flow.write({"rows.csv": table(0)})
    return flow


@pytest.mark.slow
@pytest.mark.parametrize("edit", [None, "scale", "SHIFT"])
def test_a_killed_run_goes_on_only_with_the_same_inputs(own, spawn, edit, monkeypatch):
    Path("hold").touch()
    command = spawn("workflow", "flow")
    command.wait_until(lambda: Path("steps").exists() and Path("steps").stat().st_size > 22)
    command.send(signal.SIGKILL)
    command.wait()
    Path("hold").unlink()
    if edit == "SHIFT":
        monkeypatch.setenv(edit, "2")
    elif edit:
        own.write({edit: "2"})
    own.run()
    assert ("Resuming" in own.outcome.out) == (edit is None)
    assert own["fit"].name == ("fit.try2" if edit else "fit")
    assert own.why() == {}
    for file in ("late.py", "scale"):
        with replaced(file, "3"):
            assert own.why() == {"fit": f"{file} changed"}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["local", "submitit_local"])
def test_what_a_sweeps_trials_read_counts(own, launcher, monkeypatch, has_fanotify):
    own.edit("workflows/flow.yaml", "exporter=[]", "exporter=[] seed=0,1")
    reads = "import late; Path('in' + 'side').read_text(); pyarrow.OSFile('compiled').close()"
    own.edit("net.py", "import late", reads)
    own.edit("net.py", "import torch", "import pyarrow, torch")
    plugin = "import os\nWORDS = open('words').read(), os.getenv('LANGUAGE_OF_WORDS')\n"
    own.write({"inside": "", "compiled": "", "words": "", "plugins/words.py": plugin})
    own.run(f"hydra/launcher={launcher}")
    assert own.why() == {}
    for file in ("late.py", "inside", "words", *["compiled"] * has_fanotify):
        with replaced(file, "3"):
            assert own.why() == {"fit": f"{file} changed"}
    for name in ("SHIFT", "LANGUAGE_OF_WORDS"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            assert own.why() == {"fit": f"the variable {name} is new"}


@pytest.mark.slow
def test_a_search_a_comparison_and_latest(churn):
    stages = """
        search:
          train: [experiment=churn, hydra/sweeper=search, hydra.sweeper.n_trials=2,
                  "optimizer.lr=interval(0.01,0.1)", model.init_from=latest]
        race: {compare: [adamw, sgd, experiment=churn, --trials, 1, --seeds, 2]}
    """
    churn.write({"flow": stages})
    pipeline.train(["experiment=churn"])
    assert len(churn.run()) == 2
    assert churn.run() == {}
    pipeline.train(["experiment=churn", "seed=1"])
    assert list(churn.why()) == ["search"]
    with replaced("recent.csv", table(2)):
        assert churn.why()["race"] == "recent.csv changed"


@pytest.mark.slow
def test_random_edits_give_the_weights_of_a_run_from_nothing(churn, tmp_path_factory):
    draw = random.Random(0)
    edits = [
        lambda n: {"raw.csv": table(n)},
        lambda n: {"recent.csv": table(10 + n).lower()},
        lambda n: {"prepare.py": PREPARE.replace("lower()", f"lower().replace('0.{n}', '0.9')")},
        lambda n: {"experiments/churn.yaml": f"{RECIPE}seed: {n}"},
        lambda n: {"conf/config.yaml": TINY.replace("6", str(6 + n))},
    ]
    for _ in range(5):
        churn.write(draw.choice(edits)(draw.randrange(3)))
        churn.run()
        kept, fresh = weights(churn["tune"]), tmp_path_factory.mktemp("fresh") / "project"
        shutil.copytree(".", fresh, ignore=shutil.ignore_patterns("runs"))
        with contextlib.chdir(fresh):
            assert len(churn.run()) == 3
            assert weights(churn["tune"]) == kept


@pytest.mark.service
def test_the_example_ends_in_a_served_model_and_then_needs_no_torch(project, monkeypatch):
    shutil.copytree(ROOT / "examples/churn", project, dirs_exist_ok=True)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    # Under `spawn`, the tests' own modules would be among the code that the stages imported.
    words = ["-m", "pipeline", "workflow", "churn"]
    first = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert first.returncode == 0, first.stdout + first.stderr
    (file,) = Path("runs").glob("*/serve/answers.json")
    served = [row["prediction"] for row in json.loads(file.read_text())["predictions"]]
    assert served == list(pipeline.load("latest").predict("new.csv")["prediction"])
    assert served[:2] == ["yes", "no"]

    again = [sys.executable, "-X", "importtime", *words]
    done = subprocess.run(again, capture_output=True, text=True, check=True)
    assert done.stdout.count(": reused") == 5
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "mlflow"}
