"""Runs the same user's code under Lightning's own Trainer and under ours."""

import json
import re
from pathlib import Path

import torch
from plain_training import assert_same_run

import pipeline
from pipeline.core.plugin.custom import instantiate

EPOCHS = 4
COPYING = """
import shutil
from pathlib import Path
from pipeline import Monitor, MonitorSpec, hookimpl


class Copier(Monitor):
    def __init__(self, context):
        self.folder, self.step = context.path, context.config.checkpoint.every_n_steps + 1

    def on_step(self, report):
        if report.step == self.step and not Path("whole").exists():
            shutil.copytree(self.folder, "killed")


class Copying(MonitorSpec):
    def build(self, context):
        return Copier(context)


@hookimpl
def pipeline_components():
    return {"copying": Copying}
"""


def callback(name, **arguments):
    path = name if "." in name else f"pytorch_lightning.callbacks.{name}"
    return {"_target_": path, **arguments}


def overrides(model, data="Rows", **options):
    """For a user's module, or with `model=None` for the default network."""
    classes = {"data": data} | ({"model": model} if model else {})
    picks = [f"{kind}=custom" for kind in classes]
    picks += [f"{kind}._target_=theirs.{name}" for kind, name in classes.items()]
    for key, value in ({"max_epochs": EPOCHS, "accelerator": "cpu"} | options).items():
        picks.append(f"trainer.{key}=" + re.sub(r'"(\w+)":', r"\1:", json.dumps(value)))
    return [*picks, "exporter=[]", "tracking.log_every_n_steps=1"]


def stock(theirs, model, data="Rows", callbacks=(), loggers=(), **options):
    """The module and the Trainer, after `fit`."""
    torch.manual_seed(0)
    module, datamodule = getattr(theirs, model)(), getattr(theirs, data)()
    trainer = theirs.L.Trainer(
        **{"max_epochs": EPOCHS, "accelerator": "cpu", "log_every_n_steps": 1} | options,
        callbacks=instantiate(list(callbacks), ""),
        logger=instantiate(list(loggers), "") or False,
        **dict.fromkeys(["enable_checkpointing", "enable_progress_bar"], False),
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule)
    return module, trainer


def assert_same_weights(run, module):
    torch.testing.assert_close(run.model.state_dict(), module.state_dict(), rtol=0, atol=0)


def train(options, saved_at=None):
    """Also copies the folder as a kill would leave it, after step `saved_at`. An epoch has 5."""
    if saved_at:
        Path("plugins").mkdir(exist_ok=True)
        Path("plugins/copying.py").write_text(COPYING)
        options = [*options, "+monitor=copying", f"checkpoint.every_n_steps={saved_at}"]
    return pipeline.train(options)


def assert_resumes(cli, run, saved_at):
    """Puts the copy that `train` made in the run's place, and resumes it. Returns its warnings."""
    run.path.rename("whole")
    Path("killed").rename(run.path)
    resumed = cli("resume", run.path)
    assert (resumed.code, f"from step {saved_at}\n" in resumed.out) == (0, True), resumed
    assert_same_run(run.path, "whole")
    return resumed.err
