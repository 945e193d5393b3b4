"""The options of data=custom, which names a user's Dataset or DataModule."""

import inspect
from typing import Any

from pydantic import Field

from pipeline.core.plugin.custom import Custom, locate
from pipeline.core.plugin.data import Data, DataContext, DataSpec, Schema, Split
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import Spec


class CustomOptions(Custom, DataSpec):
    workers: int = Field(0, ge=0)
    """Loader processes for a Dataset. A DataModule's loaders keep their own."""
    classes: int | None = Field(None, ge=2)
    """How many classes there are. Null: as many as the first 2,048 training rows show."""
    path_argument: str = "path"
    """The argument in which your class is given the `path` of an eval spec."""

    def source_arguments(self) -> dict[str, Any]:
        """Returns the class's arguments, with `data.batch_size` if it takes a `batch_size`."""
        target, arguments = locate(self.import_path, "data._target_"), self.arguments
        takes_size = "batch_size" in inspect.signature(target).parameters
        if takes_size and not self.keeps_class_default("batch_size"):
            arguments["batch_size"] = self.batch_size
        return arguments

    def load_split(self, path: str, schema: Schema) -> Split:
        from pipeline.components.data.custom.load import load_file

        return load_file(self, path, schema)

    def load_own_set(self, name: str, schema: Schema) -> Split:
        """Reads a further entry of the dict, or the DataModule's NAME_dataloader."""
        from pipeline.components.data.custom.load import load_own_set

        return load_own_set(self, name, schema)


class CustomData(CustomOptions):
    """Your own torch Dataset or LightningDataModule, or a function that returns one."""

    def load(self, context: DataContext) -> Data:
        from pipeline.components.data.custom.load import load_custom

        return load_custom(self, context)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"custom": CustomData}
