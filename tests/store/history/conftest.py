import json
import time

import pytest
import yaml

from pipeline.store.folder import RunFolder
from pipeline.store.result import Result

SETTINGS = {
    "seed": 0,
    "objective": "validation/loss",
    "model": {"name": "mlp", "hidden": [128, 128]},
    "optimizer": {"name": "adamw", "lr": 0.001, "weight_decay": 0.01},
    "exporter": {"onnx": {"name": "onnx"}},
}


@pytest.fixture
def stored_run(project):
    """Writes a finished run's records, each a minute newer than the one before."""
    clock = [time.time() - 3630]

    def make(folder, name=None, tags=(), settings=(), **fields):
        run = RunFolder(project / "runs" / folder)
        run.path.mkdir(parents=True)
        tracking = {"tracking": {"run_name": name, "tags": dict(tags)}}
        run.config_file.write_text(yaml.safe_dump(SETTINGS | dict(settings) | tracking))
        clock[0] += 60
        known = {"status": "finished", "objective_name": "validation/loss", "project": str(project)}
        run.write_result(Result(started_at=clock[0], ended_at=clock[0] + 1, **known | fields))
        return run

    return make


@pytest.fixture
def stored_sweep(stored_run):
    def make(folder):
        trials, ranking = [], []
        for number, lr in enumerate([0.1, 0.2]):
            optimizer = {"optimizer": {"name": "sgd", "lr": lr}}
            metrics = {"test": {"accuracy": 0.8 - lr}}
            run = stored_run(
                f"{folder}/{number}", None, (), optimizer, objective=lr, metrics=metrics
            )
            trials.append({"folder": str(number), "settings": {"optimizer.lr": lr}})
            ranking.append({**trials[-1], "mean": lr, "sd": None, "trials": [str(number)]})
        record = {"format": 2, "status": "finished", "started_at": run.read_result().started_at}
        record |= {"winner": "0", "objective": 0.1, "objective_name": "validation/loss"}
        record |= {"direction": "min", "trials": trials, "ranking": ranking}
        (run.path.parent / "sweep.json").write_text(json.dumps(record))
        return RunFolder(run.path.parent)

    return make
