"""`exporter=train_step`: forward, backward and update as one graph."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import UserError
from pipeline.optim.rule_spec import UpdateRuleSpec
from pipeline.plugin.exporter import ExportContext, ExporterSpec
from pipeline.plugin.hooks import hookimpl

if TYPE_CHECKING:
    from pipeline.plugin.config import Config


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

    def export(self, context: ExportContext) -> Path:
        from pipeline.export.train_step_files import write

        return write(self, context)


@hookimpl
def pipeline_components() -> dict[str, type[ExporterSpec]]:
    return {"train_step": TrainStep}
