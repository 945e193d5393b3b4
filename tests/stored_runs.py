"""Run folders with untrained weights, for tests of what comes after training."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from pipeline.components.export.write import write_exports
from pipeline.components.models.build import build_model
from pipeline.core.config.compose import Composer
from pipeline.core.plugin.data import DataContext
from pipeline.store.folder import RunFolder
from pipeline.store.result import Result
from pipeline.store.tensors import write_sample, write_weights


class StoredRun:
    def __init__(self, *overrides, path="runs/one"):
        self.config = Composer().config(overrides)
        self.data = self.config.data.load(DataContext())
        self.schema = self.data.schema
        torch.manual_seed(0)
        self.model = build_model(self.config, self.schema).eval()
        self.folder = RunFolder(path)
        self.path = self.folder.path
        self.path.mkdir(parents=True)
        fingerprint = self.data.fingerprint
        result = Result(status="finished", project=str(Path.cwd()), data_fingerprint=fingerprint)
        self.folder.write_result(result)
        self.folder.write_config(self.config)
        self.folder.write_schema(self.schema)
        write_sample(self.folder, self.data.sample)
        write_weights(self.folder.weights_file(), self.model.state_dict())

    def export(self):
        """Returns the errors, and keeps the absolute paths in `exports`."""
        paths, errors = write_exports(self.folder, self.config, self.schema, self.model, "final")
        self.folder.update(exports={"final": paths})
        self.exports = {key: self.path / path for key, path in paths.items()}
        return errors

    def outputs(self, x):
        """The network's outputs on raw arrays, by the schema's formula."""
        shape = (-1,) + (1,) * (x.ndim - 2)
        mean, scale = (
            np.reshape(v, shape) for v in (self.schema.input_mean, self.schema.input_scale)
        )
        with torch.no_grad():
            return self.model(torch.tensor((x - mean) / scale, dtype=torch.float32)).numpy()


def array_run(y, *overrides, shape=(5,)):
    """Returns the run and its raw inputs."""
    x = np.random.default_rng(0).normal(50, 20, (len(y), *shape)).astype(np.float32)
    np.savez("data.npz", x=x, y=y)
    return StoredRun("data=arrays", "data.path=data.npz", *overrides), x


def table_run(*overrides, labels=("no", "yes", "maybe")):
    """Returns the run, and its file as pandas reads it."""
    random, rows = np.random.default_rng(0), 300
    days = pd.Timestamp("2024-01-13") + pd.to_timedelta(random.integers(0, 90, rows), "D")
    table = {
        "age": random.integers(18, 60, rows),
        "mass (g)": np.where(random.random(rows) < 0.2, np.nan, random.normal(900, 90, rows)),
        "colour": random.choice(["red", "grün", "blue", ""], rows),
        "shop": np.arange(rows) % 70 + 100,
        "day": days.strftime("%d/%m/%Y"),
        "member": random.random(rows) < 0.5,
        "prediction": random.normal(size=rows),
        "prediction_": random.normal(size=rows),
        "größe/m²": random.normal(size=rows),
        "label": np.resize(np.array(labels), rows),
    }
    pd.DataFrame(table).to_csv("data.csv", index=False)
    data = ["data=table", "data.path=data.csv", "data.target=label", "+data.columns.shop=category"]
    return StoredRun(*data, *overrides), pd.read_csv("data.csv").drop(columns="label")
