import gc
import logging
import os
import random
import signal
import sys
import warnings
from fractions import Fraction
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from hydra.core.config_store import ConfigStore

import pipeline
from pipeline.api.commands import as_overrides
from pipeline.core.config.compose import Composer

pytestmark = pytest.mark.usefixtures("project")
SHORT = {"trainer.max_steps": 3, "exporter": []}


def test_the_values_in_a_dict_arrive_as_they_are():
    plain = [None, True, 3, 1e-9, "001", "a,b", "null", "it's \\ [x]"]
    values = {f"v{n}": value for n, value in enumerate([*plain, [1, "2"], {"a": {"b": ["é"]}}])}
    overrides = {"model": "custom", "model._target_": Fraction}
    overrides |= {f"+model.{key}": value for key, value in values.items()}
    model = Composer().config(as_overrides(overrides)).model
    assert (model.import_path, model.arguments) == ("fractions.Fraction", values)


def test_only_a_tuple_a_range_or_hydras_function_is_swept():
    given = {"a": (np.float64(0.5), "x"), "b": range(2), "c": [1, 2], "d": "interval(0,1)"}
    assert as_overrides(given, sweeps=True) == ["a=0.5,'x'", "b=0,1", "c=[1,2]", "d=interval(0,1)"]
    with pytest.raises(pipeline.UserError, match="keyword `data`"):
        as_overrides({"data": object()})


@pytest.mark.tracked
def test_a_frame_trains_as_its_file_does_and_can_be_resumed(cli):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({0: draw.normal(size=60), "kind": draw.choice(["a", "b"], 60)})
    frame["y"] = np.where(frame[0] > 0, "up", "down")
    frame.to_csv("rows.csv", index=False)
    settings = SHORT | {"data.target": "y", "trainer": "stacked"}
    from_file = pipeline.train(settings | {"data": "table", "data.path": Path("rows.csv")})
    run = pipeline.train(settings, data=frame)
    assert run.metrics == from_file.metrics
    pd.testing.assert_frame_equal(run.predict(frame), from_file.predict("rows.csv"))
    assert cli("resume", run.path, "trainer.max_steps=4").code == 0


def state_of_the_process():
    return {
        "path": list(sys.path),
        "blocked modules": [name for name, module in sys.modules.items() if module is None],
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "gc": (gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": [logging.getLogger(name).level for name in ("", "pytorch_lightning")],
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "torch": (
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
        ),
        "hydra": ConfigStore.instance().list("model"),
        "mlflow": (mlflow.get_tracking_uri(), mlflow.active_run()),
    }


@pytest.mark.tracked
def test_train_leaves_the_process_as_it_found_it(monkeypatch):
    pipeline.train(SHORT)  # What libraries do as they are imported is not ours to undo.
    monkeypatch.setitem(ConfigStore.instance().repo, "model", {})
    ConfigStore.instance().store("callers_own", {"a": 1}, group="model")
    gc.unfreeze()  # The count of what conftest.py froze falls as those objects are freed.
    before = state_of_the_process()
    run = pipeline.train(SHORT | {"trainer.deterministic": True, "seed": 5})
    run.predict(np.zeros((1, 1, 8, 8)))
    assert state_of_the_process() == before
