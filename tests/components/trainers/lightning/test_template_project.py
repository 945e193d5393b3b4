"""examples/lightning-project, with no edit, beside its own entry point."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from plain_training import last_weights
from repository import ROOT

import pipeline

pytestmark = [pytest.mark.filterwarnings("ignore:::lightning"), pytest.mark.tracked]
MOVE = ["--config-dir", "configs", "--config-name", "train"]
SMALL = ["data.sizes=[300,97,1400]", "data.batch_size=100"]
WITHOUT_THE_OTHER_PACKAGE = (
    "import sys; sys.modules['pytorch_lightning'] = None; "
    "from pipeline.cli import main; sys.exit(main())"
)


@pytest.fixture(autouse=True)
def template(project, monkeypatch):
    example = ROOT / "examples/lightning-project"
    shutil.copytree(example, project, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(project)
    for group in ("data", "model", "trainer"):  # Or an earlier test's are the stock side's schemas.
        monkeypatch.delitem(ConfigStore.instance().repo, group, raising=False)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that what the stock side sets is undone.
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "src"]:
        del sys.modules[name]


def stock(project, *overrides):
    with initialize_config_dir(str(project / "configs"), version_base="1.3"):
        config = compose("train", [*SMALL, "paths.output_dir=stock", *overrides])
    return importlib.import_module("src.train").train(config)


def test_it_trains_and_resumes_to_the_stock_trainers_weights_and_scores(project, cli):
    first = [*SMALL, "trainer.max_epochs=2", "exporter=[lightning]", "hydra.run.dir=run"]
    assert cli("train", *MOVE, *first).code == 0
    assert cli("resume", "run", "trainer.max_epochs=4").code == 0
    best, (scores,) = stock(project, "trainer.max_epochs=4")

    run = pipeline.load("run")
    exported = type(best).load_from_checkpoint(
        run.exports["final"]["lightning"], weights_only=False
    )
    for module in (run.model, exported):
        torch.testing.assert_close(module.state_dict(), best.state_dict(), rtol=0, atol=0)
    last = torch.load("stock/checkpoints/epoch_003.ckpt", weights_only=False)["state_dict"]
    torch.testing.assert_close(last_weights("run"), last, rtol=0, atol=0)
    assert {f"test/{name}": run.metrics["test"][name] for name in ("loss", "acc")} == scores
    assert sorted(path.name for path in Path("run/checkpoints").glob("[el]*")) == sorted(
        path.name for path in Path("stock/checkpoints").iterdir()
    )
    scored = cli("eval", "run")
    assert f"{scores['test/acc']:.4f}" in scored.out
    assert "acc_best" in scored.out


@pytest.mark.slow
def test_it_sweeps_with_only_its_own_lightning_package(project):
    sweep = ["-m", "model.optimizer.lr=0.001,0.03", "hydra.sweep.dir=sweep", "exporter=[]"]
    command = [sys.executable, "-c", WITHOUT_THE_OTHER_PACKAGE, "train", *MOVE]
    subprocess.run([*command, *SMALL, "trainer.max_epochs=2", *sweep], check=True, timeout=600)
    _, (scores,) = stock(project, "trainer.max_epochs=2", "model.optimizer.lr=0.03")
    result = json.loads(Path("sweep/1/result.json").read_text())
    assert result["metrics"]["test"]["loss"] == scores["test/loss"]
    assert Path("sweep/1/csv/version_0/metrics.csv").exists()
