"""`exporter=huggingface`. It has the model's name, so it needs an entry point of its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline import Config, ExportContext, ExporterSpec, UserError, hookimpl

from . import HuggingFace


class Folder(ExporterSpec):
    """A folder that `from_pretrained` opens, with the label names and the preprocessing."""

    def check(self, config: Config) -> None:
        if not isinstance(config.model, HuggingFace):
            raise UserError("exporter=huggingface needs model=huggingface.")

    def try_export(self, context: ExportContext) -> None:
        from .save import require_stock_form

        require_stock_form(context.model, context.schema)

    def export(self, context: ExportContext) -> Path:
        from .save import write

        return write(context)

    def reload(self, path: Path, context: ExportContext) -> Callable[[Any, Any], Any]:
        from .networks import padded_on_the_left
        from .save import reload

        stock = reload(path, context.schema)
        if getattr(context.model, "pads_left", False):  # As its saved tokenizer does.
            return lambda rows, inputs: stock(rows, padded_on_the_left(inputs))
        return stock


@hookimpl
def pipeline_components() -> dict[str, type[ExporterSpec]]:
    return {"huggingface": Folder}
