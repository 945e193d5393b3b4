"""`exporter=train_step`: forward, backward and update as one graph."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.components.optim.rule_spec import UpdateRuleSpec
from pipeline.core.errors import UserError
from pipeline.core.plugin.exporter import ExportContext, ExporterSpec
from pipeline.core.plugin.hooks import hookimpl

if TYPE_CHECKING:
    from pipeline.core.plugin.config import Config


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
        from pipeline.components.export.train_step import write

        return write(self, context)


@hookimpl
def pipeline_components() -> dict[str, type[ExporterSpec]]:
    return {"train_step": TrainStep}
