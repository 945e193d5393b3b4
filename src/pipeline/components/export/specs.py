"""The built-in exporters."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from pipeline.components.optim.rule_spec import UpdateRuleSpec
from pipeline.core.errors import UserError
from pipeline.core.machine import importing
from pipeline.core.plugin.exporter import ExportContext, ExporterSpec, Reloaded
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import Spec

if TYPE_CHECKING:
    from pipeline.core.plugin.config import Config


class Torch(ExporterSpec):
    """A torch.export program, for any batch size, that needs only PyTorch."""

    def export(self, context: ExportContext) -> Path:
        from pipeline.components.export import torch_program

        return torch_program.write(context, context.path)

    def try_export(self, context: ExportContext) -> None:
        from pipeline.components.export import torch_program

        torch_program.try_round_trip(context)

    def reload(self, path: Path, context: ExportContext) -> Reloaded:
        from pipeline.components.export import torch_program

        return torch_program.reload(path, context.schema)


class Onnx(ExporterSpec):
    """One ONNX file, from raw values to the prediction, that needs only ONNX Runtime."""

    onnx_file: ClassVar[str | None] = "."

    def export(self, context: ExportContext) -> Path:
        with importing():
            from pipeline.components.export import onnx_graph

        return onnx_graph.write(context, context.path)

    def try_export(self, context: ExportContext) -> None:
        from pipeline.components.export import onnx_graph

        onnx_graph.try_conversion(context)

    def reload(self, path: Path, context: ExportContext) -> Reloaded:
        from pipeline.components.export import onnx_graph

        return onnx_graph.reload(path, context.schema)


class Mlflow(ExporterSpec):
    """An MLflow model that takes raw rows, ready for `mlflow models serve`."""

    onnx_file: ClassVar[str | None] = "data/model/model.onnx"

    register_as: str | None = Field(None, min_length=1)
    """Also register it under this name in MLflow's model registry."""

    def export(self, context: ExportContext) -> Path:
        with importing():
            from pipeline.components.export import mlflow_model

        return mlflow_model.write(context)

    def try_export(self, context: ExportContext) -> None:
        from pipeline.components.export import torch_program

        torch_program.try_round_trip(context)

    def reload(self, path: Path, context: ExportContext) -> Reloaded:
        from pipeline.components.export import mlflow_model

        return mlflow_model.reload(path, context.schema)


class TrainStep(ExporterSpec):
    """One whole training step as a graph, with its first state, to train on without this tool."""

    onnx: bool | None = None
    """Write it as ONNX too. Null: if the model's backward pass converts."""
    row_weights: bool = False
    """Give the graph an input for the weight of each row."""

    def check(self, config: Config) -> None:
        if not isinstance(config.optimizer, UpdateRuleSpec):
            raise UserError(
                f"exporter=train_step needs an update rule, and optimizer={config.optimizer.name} "
                "has none. Choose sgd, adam, adamw, or a plugin that subclasses UpdateRuleSpec."
            )
        optimizer = config.optimizer
        if optimizer.has_after_update or any(group.has_own_keys for group in optimizer.groups):
            raise UserError(
                "exporter=train_step writes one update rule. It cannot hold an `after_update`, or "
                "groups that differ in more than their rate and their decay."
            )
        if config.modifier:
            raise UserError(
                "exporter=train_step writes the optimizer's own update, and would leave out "
                f"modifier={next(iter(config.modifier))}. Drop one of the two."
            )

    def export(self, context: ExportContext) -> Path:
        from pipeline.components.export.train_step import write

        return write(context, self.onnx, self.row_weights)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"torch": Torch, "onnx": Onnx, "mlflow": Mlflow, "train_step": TrainStep}
