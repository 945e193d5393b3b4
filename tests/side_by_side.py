"""Runs the same user's code under Lightning's own Trainer and under ours."""

import json
import re

import torch
from faults import plan_fault
from plain_training import assert_same_run

from pipeline.core.plugin.custom import instantiate

EPOCHS = 4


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


def assert_resumes(cli, options, whole, saved_at):
    """From the checkpoint of one step. An epoch has 5."""
    plan_fault(saved_at + 1, "raise")
    saving = f"checkpoint.every_n_steps={saved_at}"
    cut = cli("train", *options, "+monitor=fault", saving, f"hydra.run.dir=cut{saved_at}")
    assert "the planned fault" in cut.err, cut
    resumed = cli("resume", f"cut{saved_at}")
    assert f"from step {saved_at}" in resumed.out, resumed
    assert resumed.code == 0, resumed
    assert_same_run(f"cut{saved_at}", whole.path)
