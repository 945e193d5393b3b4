"""Opens a table: one file by its suffix, or a folder or a glob of parts."""

import dataclasses
import glob
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from pipeline.components.data.table.columns import Notation, Preprocessing
from pipeline.components.data.table.delimited import DelimitedFile
from pipeline.components.data.table.encode import find_columns, name_key, typed_columns
from pipeline.components.data.table.formats import (
    COMPRESSIONS,
    JsonFile,
    ParquetFile,
    TableFile,
    Workbook,
)
from pipeline.components.data.table.layout import ReadOptions
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.data import Schema

HIVE_GAP = "__HIVE_DEFAULT_PARTITION__"
FORMATS: dict[str, type[TableFile]] = {
    **dict.fromkeys((".csv", ".tsv"), DelimitedFile),
    **dict.fromkeys((".parquet", ".pq"), ParquetFile),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonFile),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), Workbook),
}
PARQUET_SUFFIXES = tuple(suffix for suffix, kind in FORMATS.items() if kind is ParquetFile)
OTHER_FORMATS = (
    *(".arff", ".feather", ".arrow", ".avro", ".h5", ".hdf5", ".orc", ".libsvm", ".svmlight"),
    *(".rds", ".rda", ".rdata", ".sav", ".mat", ".sas7bdat", ".xpt", ".dta"),
    *(".npy", ".npz", ".pkl", ".pickle"),
    *(".db", ".sqlite", ".sqlite3", ".duckdb", ".mdb", ".accdb", ".dbf"),
    *(".xml", ".html", ".htm", ".pdf", ".docx", ".numbers"),
    *(".xz", ".7z", ".rar", ".tar", ".tgz"),
)


def read_for_prediction(path: str | Path, schema: Schema) -> Iterator[pa.Table]:
    """Yields every row in order, in chunks of the model's columns, ready for `encode`."""
    preprocessing = Preprocessing.of(schema)
    names = [column.name for column in preprocessing.columns]
    file = open_table(path, ReadOptions(names, like_training=True), preprocessing.notation)
    with file.explaining():
        for rows in file.chunks(names):
            yield typed_columns(rows, preprocessing.columns, file.notation)


def read_as_written(path: Path, schema: Schema, names: Sequence[str]) -> Iterator[pa.Table]:
    """Yields these columns unparsed, in the same chunks as `read_for_prediction`."""
    preprocessing = Preprocessing.of(schema)
    options = ReadOptions([column.name for column in preprocessing.columns], like_training=True)
    file = open_table(path, options, preprocessing.notation.model_copy(update={"missing": ()}))
    known = set(map(name_key, file.names))
    if absent := [name for name in names if name_key(name) not in known]:
        hint = suggest(absent[0], filter(None, file.names))
        raise UserError(f"--keep: '{path}' has no column '{absent[0]}'. {hint}")
    with file.explaining():
        yield from file.chunks(names)


def open_table(path: str | Path, options: ReadOptions, notation: Notation) -> TableFile:
    path = Path(path)
    if path.is_file():
        return _open_file(path, options, notation)
    root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    root = path if path.is_dir() else root
    parts = []
    for file in _part_files(path, root):
        from_folders = _folder_columns(file, root)
        expected = [name for name in options.expected if name not in from_folders]
        own = dataclasses.replace(options, expected=expected)
        parts.append((_open_file(file, own, notation), from_folders))
    table = PartitionedTable(path, parts)
    table.read_header(options)
    return table


def _part_files(path: Path, root: Path) -> list[Path]:
    """Lists the parts in natural order, so that part-2 comes before part-10."""
    if path.is_dir():
        files = [file for file in path.rglob("*") if _suffix(file.name) in FORMATS]
    elif path.exists():
        raise UserError(f"'{path}' is a pipe or a device. Save the rows in a file.")
    else:
        files = list(root.glob(str(path.relative_to(root)))) if root != path else []
        if not files:
            nearby = [str(other) for other in path.parent.glob("*.*")]
            hint = suggest(str(path), nearby) if nearby else "Check the path."
            raise UserError(f"There is no file '{path}'. {hint}")
    # Spark leaves _SUCCESS and empty parts, and Excel a lock file.
    files = [
        file
        for file in files
        if file.is_file()
        and file.stat().st_size
        and not any(re.match(r"[._][^=]*$|~\$", part) for part in file.relative_to(root).parts)
    ]
    if not files:
        what = "is a folder with" if path.is_dir() else "matches"
        raise UserError(f"'{path}' {what} no CSV, TSV, Parquet, JSON or Excel file.")
    if path.is_dir() and len({FORMATS[_suffix(file.name)] for file in files}) > 1:
        suffixes = sorted({_suffix(file.name) for file in files})
        raise UserError(
            f"'{path}' holds {' and '.join(suffixes)} files. Give one file, or a pattern such as "
            f"'{path}/*{suffixes[0]}'."
        )
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def _suffix(name: str) -> str:
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSIONS else path.suffix


def _open_file(path: Path, options: ReadOptions, notation: Notation) -> TableFile:
    member = _only_member(path) if path.suffix.lower() == ".zip" else None
    suffix = _suffix(member or path.name)
    kind = FORMATS.get(suffix, DelimitedFile)
    if kind is ParquetFile and member:
        raise UserError(f"'{path}' holds a Parquet file. Unpack it first.")
    if suffix in OTHER_FORMATS:
        raise UserError(
            f"'{path}' is in the {suffix} format, which is not read. "
            "Save it as CSV, Parquet, JSON or an Excel workbook."
        )
    if not options.like_training:
        if notation.sheet and kind is not Workbook:
            raise UserError(f"data.sheet: '{path}' is not a workbook. Leave data.sheet out.")
        if notation.names and kind not in (Workbook, DelimitedFile):
            raise UserError(f"data.names: '{path}' names its own columns. Leave data.names out.")
    file = kind(path, notation, member)
    with file.explaining():
        file.read_header(options)
    return file


def _only_member(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            files = [item for item in archive.infolist() if not item.is_dir()]
            # macOS adds hidden files of its own.
            names = [item.filename for item in files if Path(item.filename).name[0] != "."]
            if len(names) == 1:
                archive.open(names[0]).close()  # Fails on a password or an unknown compression.
                return names[0]
    except (zipfile.BadZipFile, OSError, RuntimeError) as error:
        raise UserError(f"Cannot read '{path}': {error}.") from error
    raise UserError(f"'{path}' holds {len(names)} files. Unpack it, and give the one to read.")


def _folder_columns(file: Path, root: Path) -> dict[str, str]:
    """Returns the column values that folders such as year=2024 stand for."""
    pairs = (folder.split("=", 1) for folder in file.relative_to(root).parts[:-1] if "=" in folder)
    return {unquote(key): "" if value == HIVE_GAP else unquote(value) for key, value in pairs}


class PartitionedTable(TableFile):
    """One table in several files, as Spark writes it. Columns are matched by name."""

    def __init__(self, path: Path, parts: list[tuple[TableFile, dict[str, str]]]) -> None:
        """Each part is a file whose header is read, and the values that its folders stand for."""
        notations = [file.notation for file, _ in parts]
        decided = (notation for notation in notations if notation.decimal in ("point", "comma"))
        super().__init__(path, next(decided, notations[0]), None)
        self._parts = parts

    @property
    def parts(self) -> list[TableFile]:
        return [file for file, _ in self._parts]

    def read_header(self, options: ReadOptions) -> None:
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
            places = find_columns(inside, file.names, f"'{file.path}'")
            with file.explaining():
                for piece in file.pieces_without_summaries(places or [0]):
                    columns = dict(zip(inside, piece.columns, strict=False))
                    columns |= {n: pa.repeat(value, len(piece)) for n, value in constant.items()}
                    yield pa.table(
                        {name: columns[name].cast(kind) for name, kind in wanted.items()}
                    )


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    """Returns a type that holds all of these. A gap makes pandas store integers as floats."""
    types = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in types}
    try:
        schemas = [pa.schema([("", kind)]) for kind in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.string()
