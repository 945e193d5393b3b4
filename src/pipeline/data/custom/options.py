from pydantic import Field

from pipeline.plugin.custom import Custom
from pipeline.plugin.data import DataSpec


class CustomOptions(Custom, DataSpec):
    workers: int = Field(0, ge=0)
    """Loader processes for a Dataset. A DataModule's loaders keep their own."""
    classes: int | None = Field(None, ge=2)
    """How many classes there are. Null: as many as the first 2,048 training rows show."""
