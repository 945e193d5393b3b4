from pipeline.data.custom.options import CustomOptions
from pipeline.plugin.data import Data, DataContext
from pipeline.plugin.hooks import hookimpl
from pipeline.plugin.spec import Spec


class CustomData(CustomOptions):
    """Your own torch Dataset or LightningDataModule, or a function that returns one."""

    def load(self, context: DataContext) -> Data:
        from pipeline.data.custom.load import load_custom

        return load_custom(self, context)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"custom": CustomData}
