"""The `named` form: a row is several arrays by name, whose first axis may vary in length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import UserError
from pipeline.core.plugin.form import Chunk, Form
from pipeline.core.plugin.hooks import hookimpl

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


def describe(inputs: Mapping[str, Tensor]) -> tuple[dict[str, Any], Any]:
    """Returns the input fields of a Schema, and the sample rows, from one batch."""
    arrays = {name: values.detach().cpu().numpy() for name, values in inputs.items()}
    about = {name: {"dtype": v.dtype.name, "shape": v.shape[1:]} for name, v in arrays.items()}
    fields = {"form": "named", "named_inputs": True, "input_shape": (), "preprocessing": about}
    return fields, _table(arrays)


def _table(arrays: Mapping[str, NDArray[Any]]) -> Any:
    import pyarrow as pa

    return pa.table({name: values.tolist() for name, values in arrays.items()})


class NamedForm(Form):
    """A row is several arrays by name, whose first axis may vary in length."""

    def read(self, source: Any, size: int, keep: Sequence[str] = ()) -> Iterator[Chunk]:
        import numpy as np

        names = list(self.schema.preprocessing)
        try:
            given = np.load(source) if isinstance(source, Path) else source
            table = _table({name: np.asarray(given[name]) for name in names})
        except (LookupError, OSError, TypeError, ValueError) as error:
            raise UserError(
                f"This run takes the arrays {', '.join(names)}, with as many rows each, in a dict "
                f"or an .npz file. {type(error).__name__}: {error}"
            ) from error
        return (Chunk(table[first : first + size]) for first in range(0, len(table), size))

    def blank(self) -> Chunk:
        import numpy as np

        stored = self.schema.preprocessing.items()
        return Chunk(_table({n: np.ones((1, *v["shape"]), v["dtype"]) for n, v in stored}))

    def encode(self, rows: Any) -> dict[str, NDArray[Any]]:
        import numpy as np

        stored = self.schema.preprocessing.items()
        return {name: np.array(rows[name].to_pylist(), about["dtype"]) for name, about in stored}


@hookimpl
def pipeline_components() -> dict[str, type[Form]]:
    return {"named": NamedForm}
