"""One table in several files, as Spark, Dask and pandas write it."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from pipeline.data.table.encode import find_columns, name_key
from pipeline.data.table.formats import CellTest, TableFile
from pipeline.data.table.layout import ReadOptions

HIVE_GAP = "__HIVE_DEFAULT_PARTITION__"


def folder_columns(file: Path, root: Path) -> dict[str, str]:
    """The columns that folders such as year=2024 stand for."""
    pairs = (folder.split("=", 1) for folder in file.relative_to(root).parts[:-1] if "=" in folder)
    return {unquote(key): "" if value == HIVE_GAP else unquote(value) for key, value in pairs}


class PartitionedTable(TableFile):
    """Columns are matched by name, so their order may differ from part to part."""

    def __init__(self, path: Path, parts: list[tuple[TableFile, dict[str, str]]]) -> None:
        """Each part is open, and comes with its `folder_columns`."""
        notations = [file.notation for file, _ in parts]
        decided = (notation for notation in notations if notation.decimal in ("point", "comma"))
        super().__init__(path, next(decided, notations[0]), None)
        self._parts = parts

    @property
    def paths(self) -> list[Path]:
        return [file.path for file, _ in self._parts]

    def read_header(self, request: ReadOptions) -> None:
        types: dict[str, set[pa.DataType]] = {}
        for file, from_folders in self._parts:
            own = dict.fromkeys(from_folders, pa.string())
            own |= dict(zip(file.names, file.types, strict=True))
            earlier = {name_key(name): name for name in types}
            for name in filter(None, own):
                spelling = name if name in types else earlier.get(name_key(name), name)
                types.setdefault(spelling, set()).add(own[name])
        self._set_names(types)
        self._types = list(map(_common_type, types.values()))

    def pieces(self, positions: list[int]) -> Iterator[pa.Table]:
        wanted = {self.raw_names[position]: self._types[position] for position in positions}
        for file, from_folders in self._parts:
            constant = {n: v for n, v in from_folders.items() if n not in file.names}
            inside = [name for name in wanted if name not in constant]
            with file.explaining():
                for piece in file.pieces(find_columns(inside, file.names, f"'{file.path}'") or [0]):
                    columns = dict(zip(inside, piece.columns, strict=False))
                    columns |= {n: pa.repeat(value, len(piece)) for n, value in constant.items()}
                    yield pa.table(
                        {name: columns[name].cast(kind) for name, kind in wanted.items()}
                    )

    def find_cell(self, name: str, test: CellTest) -> tuple[str, str] | None:
        files = (file for file, _ in self._parts if name_key(name) in map(name_key, file.names))
        return next(filter(None, (file.find_cell(name, test) for file in files)), None)


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    """A gap in one part makes pandas store its integers as floats."""
    types = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in types}
    try:
        schemas = [pa.schema([("", kind)]) for kind in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.string()
