from pydantic import Field

from pipeline.plugin.custom import Custom
from pipeline.plugin.data import Data, DataContext, DataSpec
from pipeline.plugin.hooks import hookimpl
from pipeline.plugin.spec import Spec


class CustomData(Custom, DataSpec):
    """Your own torch Dataset or LightningDataModule, or a function that returns one."""

    workers: int = Field(0, ge=0)
    """Loader processes for a Dataset. A DataModule's loaders keep their own."""
    classes: int | None = Field(None, ge=2)
    """How many classes there are. Null: as many as the first 2,048 training rows show."""

    def load(self, context: DataContext) -> Data:
        from pipeline.data.custom.load import load_custom

        return load_custom(self, context)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"custom": CustomData}
