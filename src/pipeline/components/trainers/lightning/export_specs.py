"""The exporter that writes Lightning's own kind of checkpoint."""

from pathlib import Path
from typing import ClassVar

from pipeline.core.compat.lightning import is_instance
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.exporter import ExportContext, ExporterSpec
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import Spec

_NEEDS_OWN_MODULE = (
    "exporter=lightning writes a checkpoint for your own LightningModule, and this model is not "
    "one. Its weights are in model.safetensors, and exporter=torch writes all of it."
)


class LightningCheckpoint(ExporterSpec):
    """A .ckpt file for your LightningModule's `load_from_checkpoint`."""

    runs_model: ClassVar[bool] = False

    def check(self, config: Config) -> None:
        if config.model.always_exports:  # Built-in models get no trial export.
            raise UserError(_NEEDS_OWN_MODULE)

    def try_export(self, context: ExportContext) -> None:
        if not is_instance(context.model, "LightningModule"):
            raise UserError(_NEEDS_OWN_MODULE)

    def export(self, context: ExportContext) -> Path:
        from pipeline.components.trainers.lightning.kept import write_checkpoint

        self.try_export(context)
        return write_checkpoint(context)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"lightning": LightningCheckpoint}
