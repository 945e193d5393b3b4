"""The `array` form: a row is an array of one shape."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.components.data.arrays.specs import Arrays
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataSpec
from pipeline.core.plugin.form import Chunk, Form
from pipeline.core.plugin.hooks import hookimpl

if TYPE_CHECKING:
    from numpy.typing import NDArray


def is_array(source: Any) -> bool:
    """Returns whether the source is an array or an array file, and not other files or texts."""
    if isinstance(source, Path):
        return source.suffix.lower() in (".npy", ".npz")
    is_list = isinstance(source, list | tuple) or getattr(source, "ndim", None) == 1
    return not (is_list and all(isinstance(item, str | bytes | os.PathLike) for item in source))


class ArrayForm(Form):
    """A row is an array of one shape."""

    def read(self, source: Any, size: int, keep: Sequence[str] = ()) -> Iterator[Chunk]:
        from pipeline.components.data.arrays.sources import read_arrays

        if isinstance(source, Path) and not is_array(source):
            raise UserError(f"This run takes arrays, so save '{source}' as an .npy or .npz file.")
        return map(Chunk, read_arrays(source, self.schema, size))

    def blank(self) -> Chunk:
        import numpy as np

        return Chunk(np.zeros((1, *self.schema.input_shape), self.schema.input_dtype))

    def count_rows(self, path: Path) -> int | None:
        import numpy as np

        return len(np.load(path, mmap_mode="r")) if path.suffix.lower() == ".npy" else None

    def fallback_data(self) -> DataSpec | None:
        return Arrays(path="")

    def encode(self, rows: Any) -> NDArray[Any]:
        import numpy as np

        return np.asarray(rows, self.schema.input_dtype)


@hookimpl
def pipeline_components() -> dict[str, type[Form]]:
    return {"array": ArrayForm}
