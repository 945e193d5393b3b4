import inspect
from typing import Any

from pydantic import Field

from pipeline.plugin.custom import Custom, locate
from pipeline.plugin.data import DataSpec


class CustomOptions(Custom, DataSpec):
    workers: int = Field(0, ge=0)
    """Loader processes for a Dataset. A DataModule's loaders keep their own."""
    classes: int | None = Field(None, ge=2)
    """How many classes there are. Null: as many as the first 2,048 training rows show."""

    def source_arguments(self) -> dict[str, Any]:
        """What the class is called with. One that takes `batch_size` is given ours."""
        target, arguments = locate(self.import_path, "data._target_"), self.arguments
        takes_size = "batch_size" in inspect.signature(target).parameters
        if takes_size and not self.keeps_class_default("batch_size"):
            arguments["batch_size"] = self.batch_size
        return arguments
