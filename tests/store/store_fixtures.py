"""Stores small runs of the installed release: python store_fixtures.py FOLDER [SET].

SET is `commands`, the default, or `loaders`, which has warm starts, stacks and a user's loaders.

`expected/` gets that release's own answers: its predictions, and the weights of unbroken runs.
Paths are made relative, and what describes the machine is left out.
"""

import inspect
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

PEOPLE = Path(__file__).absolute().with_name("format-1") / "people.csv"
KINDS = ("data", "model", "trainer", "optimizer", "scheduler", "monitor", "eval", "exporter")
MODULE = """import pytorch_lightning as pl
import torch
from torch import nn


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 10))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]
"""
LOADERS = """import pytorch_lightning as pl
import torch
from own import Net
from torch.utils.data import DataLoader, TensorDataset


def loader(rows, seed, shuffle=False):
    x = torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, x[:, :10].argmax(1)), batch_size=8, shuffle=shuffle)


class Rows(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(80, 0, shuffle=True)

    def val_dataloader(self):
        return loader(24, 1)

    def test_dataloader(self):
        return loader(24, 2)


class Tested(Net):
    def test_step(self, batch, index):
        self.log("test_loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))
"""
KILLER = '''import os
import signal
from pathlib import Path

from pipeline import Monitor, MonitorSpec, hookimpl


class Killer(Monitor):
    def on_step(self, report):
        countdown = Path("countdown.txt")
        if countdown.exists():
            left = int(countdown.read_text()) - 1
            countdown.write_text(str(left))
            if left == 0:
                countdown.unlink()
                os.kill(int(os.environ["COMMAND_PID"]), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)


class Kill(MonitorSpec):
    """Kills the command after as many steps as countdown.txt says."""

    def build(self, context):
        return Killer()


@hookimpl
def pipeline_components():
    return {"kill": Kill}
'''
KILLABLE = "exporter=[] +monitor=kill checkpoint.every_n_steps=2"
TINY = f"{KILLABLE} data=my_data model=linear trainer.max_steps=6 hydra.launcher.n_jobs=1"
OWN = f"train {KILLABLE} model=custom model._target_=own.Net trainer.max_epochs=3"
SEARCH = (
    f"train -m {TINY} hydra/sweeper=search hydra.sweeper.n_trials=3 "
    "optimizer.lr=interval(0.001,0.1)"
)
PLUGINS = (
    "train data=my_data model=my_model model.width=4 optimizer=my_optimizer scheduler=my_scheduler "
    "+monitor=my_monitor +eval=my_eval exporter=[my_exporter] trainer.max_steps=4"
)
TABLE = "data=table data.path=people.csv model.hidden=[4] trainer.max_steps=3"
STACKS = f"train -m {TINY} trainer=stacked optimizer.lr=0.01,0.1"
FOLDS = f"train -m {TABLE} {KILLABLE} data.target=label data.folds=3 hydra.launcher.n_jobs=1"
TARGETS = (
    f"train {TABLE} exporter=[] data.target=[member,label] data.task=multilabel "
    "data.path=${oc.env:PEOPLE}"
)


def _main(argv):
    from pipeline.cli import main

    os.environ["COMMAND_PID"] = str(os.getpid())
    sys.exit(main(argv))


def command(text, killed_after=None):
    if killed_after:
        Path("countdown.txt").write_text(str(killed_after))
    process = multiprocessing.get_context("fork").Process(target=_main, args=(text.split(),))
    process.start()
    process.join()
    assert process.exitcode == (-9 if killed_after else 0), text


def write_project():
    random = np.random.default_rng(0)
    for number in range(20):
        file = Path("photos", ["dark", "light"][number % 2], f"{number}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 128, (4, 4, 3)) + 127 * (number % 2)
        Image.fromarray(pixels.astype("uint8")).save(file)
    Path("book.txt").write_text(" ".join(random.choice(["one", "two", "three"], 150)))
    Path("own.py").write_text(MODULE)
    shutil.copy(PEOPLE, ".")
    for kind in KINDS:
        command(f"new {kind} my_{kind}")
    Path("plugins/kill.py").write_text(KILLER)
    Path("expected").mkdir()


def store_runs():
    short = "trainer.max_steps=3 exporter=[] data.batch_size=4"
    images = "data=images data.path=photos data.flip=true model=cnn model.channels=[2]"
    text = "data=text data.path=book.txt data.context_length=8 model.width=2 model.heads=1"
    for name, words in {"image": f"{images} model.hidden=[]", "text": text}.items():
        command(f"train {words} {short} hydra.run.dir={name}")
        command(f"train {words} {short} trainer.max_steps=6 hydra.run.dir=runs/{name}")
    command(f"{PLUGINS} hydra.run.dir=scaffolded")
    command(f"{OWN} hydra.run.dir=runs/module")
    command(f"{OWN} hydra.run.dir=module", killed_after=17)
    command(f"{SEARCH} hydra.sweep.dir=runs/search")
    command(f"{SEARCH} hydra.sweep.dir=search", killed_after=11)
    compare = f"compare adamw sgd {TINY} --trials 2 --seeds 2"
    command(f"{compare} -o runs/comparison")
    command(f"{compare} -o comparison", killed_after=58)  # In step 5 of a stack of 14 trials.
    for name in ("image", "text", "module", "search/1"):
        shutil.copy(f"runs/{name}/model.safetensors", f"expected/{name.split('/')[0]}.safetensors")
    shutil.copy("runs/comparison/comparison.json", "expected/comparison-record.json")
    command("predict image photos -o expected/image.csv")


def store_tables_and_stacks():
    sweep = f"train -m {TABLE} data.target=label exporter=[onnx] scheduler=cosine seed=0,1"
    command(f"{sweep} hydra.sweep.dir=sweep")
    for name, (words, steps) in {"stacks": (STACKS, 9), "folds": (FOLDS, 6)}.items():
        command(f"{words} hydra.sweep.dir=runs/{name}")
        command(f"{words} hydra.sweep.dir={name}", killed_after=steps)
        shutil.copy(f"runs/{name}/1/model.safetensors", f"expected/{name}.safetensors")
    os.environ["PEOPLE"] = "people.csv"
    command(f"{TARGETS} hydra.run.dir=targets")
    command(f"{TARGETS} trainer.max_steps=6 hydra.run.dir=runs/targets")
    shutil.copy("runs/targets/model.safetensors", "expected/targets.safetensors")
    command("predict targets people.csv -o expected/targets.csv")


def store_loaders_and_warm_starts():
    Path("own.py").write_text(MODULE)
    Path("loaders.py").write_text(LOADERS)
    Path("plugins").mkdir()
    Path("plugins/kill.py").write_text(KILLER)
    Path("expected").mkdir()
    # Each row stands twice, so a release that divides repeated rows in another way is noticed.
    header, *rows = PEOPLE.read_text().splitlines(keepends=True)
    Path("january.csv").write_text("".join([header, *rows[:40] * 2]))
    Path("february.csv").write_text("".join([header, *rows[:40] * 2, *rows[40:]]))
    table = f"{KILLABLE} data=table data.target=label model.hidden=[4] data.batch_size=16"
    table += " trainer.max_steps=6"
    own = f"train {KILLABLE} model=custom model._target_=loaders.Tested data=custom"
    own += " data._target_=loaders.Rows"
    warm = f"train {table} data.path=february.csv model.init_from=parent"
    stacks = f"train -m {table} data.path=january.csv trainer=stacked scheduler=cosine"
    stacks += " optimizer.lr=0.01,0.1 hydra.launcher.n_jobs=1"
    command(f"train {table} data.path=january.csv hydra.run.dir=parent")
    command(f"{warm} hydra.run.dir=runs/warm")
    command(f"{warm} hydra.run.dir=warm", killed_after=5)
    command(f"{stacks} hydra.sweep.dir=runs/stacks")
    command(f"{stacks} hydra.sweep.dir=stacks", killed_after=9)
    command(f"{own} trainer.max_epochs=3 hydra.run.dir=runs/killed")
    command(f"{own} trainer.max_epochs=3 hydra.run.dir=killed", killed_after=15)
    command(f"{own} trainer.max_epochs=2 hydra.run.dir=finished")
    for name in ("warm", "stacks/0", "stacks/1", "killed"):
        stem = f"expected/{name.replace('/', '-')}"
        shutil.copy(f"runs/{name}/model.safetensors", f"{stem}.safetensors")
        scores = json.loads(Path(f"runs/{name}/result.json").read_text())["metrics"]
        Path(f"{stem}.json").write_text(json.dumps(scores))
    np.save("rows.npy", np.random.default_rng(0).normal(size=(5, 64)).astype("float32"))
    command("predict finished rows.npy -o expected/finished.csv")


def store_names():
    import pipeline
    import pipeline.testing
    from pipeline.core.plugin.config import TopLevelOptions
    from pipeline.core.plugin.registry import BUILT_IN, discover
    from pipeline.core.plugin.spec import options

    def members(value):
        if not inspect.isclass(value):
            return list(inspect.signature(value).parameters) if inspect.isfunction(value) else []
        bases = [base for base in value.__mro__ if base.__module__.startswith("pipeline")]
        names = {name for base in bases for name in [*vars(base), *inspect.get_annotations(base)]}
        return sorted(name for name in names if not name.startswith(("_", "model_")))

    keys = {"": {option.key: option.default for option in options(TopLevelOptions)}}
    for kind in KINDS:
        for name, found in discover().components[kind].items():
            if found.origin == BUILT_IN:
                keys[f"{kind}={name}"] = {o.key: o.default for o in options(found.spec)}
    names = {
        f"{module.__name__}.{name}": members(getattr(module, name))
        for module in (pipeline, pipeline.testing)
        for name in module.__all__
    }
    answers = pipeline.load("text").predict(["one tw", "thr"])
    answers.to_csv("expected/text.csv", index=False)
    Path("expected/names.json").write_text(json.dumps({"keys": keys, "names": names}, indent=1))


def copy_to(target):
    dropped = ["runs", "provenance", "plots", "tracking.json", "*.log", ".*", "__pycache__"]
    for file in Path().rglob("*.json"):
        file.write_text(file.read_text().replace(str(Path.cwd()), "."))
    shutil.copytree(".", target, ignore=shutil.ignore_patterns(*dropped), dirs_exist_ok=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", OMP_NUM_THREADS="1")
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "fixtures"
    os.chdir(tempfile.mkdtemp())
    if sys.argv[2:] == ["loaders"]:
        store_loaders_and_warm_starts()
    else:
        write_project()
        store_runs()
        store_tables_and_stacks()
        store_names()
    copy_to(folder)
