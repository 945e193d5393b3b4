"""What an online run records as its data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import field_validator

from pipeline.components.data.arrays.specs import Arrays
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Data, DataContext, DataSpec, Split
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import Spec

if TYPE_CHECKING:
    from pipeline.core.plugin.data import Schema


class Online(DataSpec):
    """Examples given one at a time to pipeline.OnlineTrainer, which chooses this by itself."""

    shuffle: Literal[False] = False
    """Examples are trained on in the order that they come."""
    validation: Literal[0] = 0
    """A stream is not split. Set eval.validation.path to an .npz file."""
    test: Literal[0] = 0
    """A stream is not split. Set eval.test.path to an .npz file."""

    @field_validator("validation", "test", mode="before")
    @classmethod
    def _is_not_split(cls, value: object) -> object:
        if value != 0:
            raise ValueError("a stream is not split; give eval.validation.path or eval.test.path")
        return value

    def load(self, context: DataContext) -> Data:
        raise UserError(
            "data=online takes its examples from Python, and does not keep them. Give them to "
            'pipeline.OnlineTrainer; to go on from a run, give that ["model.init_from=RUN"].'
        )

    def load_split(self, path: str, schema: Schema) -> Split:
        return Arrays(path=path).load_split(path, schema)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"online": Online}
