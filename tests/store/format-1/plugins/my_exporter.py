import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline import ExportContext, ExporterSpec, hookimpl


class MyExporterExporter(ExporterSpec):
    """The weights as NumPy arrays, in one .npz file."""

    def export(self, context: ExportContext) -> Path:
        import numpy as np  # Late, which keeps every command quick to start.

        path = context.path / "my_exporter.npz"
        weights = context.model.state_dict()
        np.savez(path, **{name: value.numpy() for name, value in weights.items()})
        return path

    def reload(self, path: Path, context: ExportContext) -> Callable[[Any, Any], Any]:
        """Every run compares this function's answers with the trained model's."""
        import numpy as np
        import torch

        model = copy.deepcopy(context.model)
        with np.load(path) as file:
            model.load_state_dict({name: torch.tensor(file[name]) for name in file})
        return lambda raw_rows, inputs: model(inputs)


@hookimpl
def pipeline_components() -> dict[str, type[ExporterSpec]]:
    return {
        "my_exporter": MyExporterExporter,
    }
