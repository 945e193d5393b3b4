"""The `table` data plugin."""

from pipeline.components.data.table.options import TableOptions
from pipeline.core.plugin.data import Data, DataContext, DataSpec, Schema, Split
from pipeline.core.plugin.hooks import hookimpl


class TableData(TableOptions):
    """A CSV, Excel, Parquet or JSON table of numbers, categories and dates."""

    def load(self, context: DataContext) -> Data:
        from pipeline.components.data.table.load import load

        return load(self, context)

    def load_split(self, path: str, schema: Schema) -> Split:
        from pipeline.components.data.table.load import load_split

        return load_split(self, path, schema)


@hookimpl
def pipeline_components() -> dict[str, type[DataSpec]]:
    return {"table": TableData}
