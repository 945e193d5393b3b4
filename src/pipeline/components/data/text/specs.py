"""The `text` data plugin."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from pipeline.core.plugin.data import Data, DataContext, DataSpec, Schema, Split
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import InputPath, Spec


class TextData(DataSpec):
    """Predicts the next byte of any file, or the next token if the model has a tokenizer."""

    form: ClassVar[str] = "text"
    implies: ClassVar[dict[str, str]] = {"model": "transformer"}

    path: InputPath | None = None
    """The file. Null: the language reference that comes with Python."""
    context_length: int = Field(64, ge=1, le=65536)
    """The bytes or tokens in a row: the most that a prediction can look back on."""
    task: None = None
    """Always next-token prediction."""

    @model_validator(mode="after")
    def _leaves_training_text(self) -> Self:
        if sum(part for part in (self.validation, self.test) if not isinstance(part, str)) >= 1:
            raise ValueError("data.validation and data.test must add up to less than 1")
        return self

    def load(self, context: DataContext) -> Data:
        from pipeline.components.data.text.load import load_text

        return load_text(self, self.path, self.context_length, context)

    def load_split(self, path: str, schema: Schema) -> Split:
        from pipeline.components.data.text.load import load_extra_split

        return load_extra_split(path, schema)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"text": TextData}
