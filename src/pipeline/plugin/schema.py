"""What a model takes and gives: all that was learned from the training split before training."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pipeline.errors import UserError

TOKENIZER_FILE = "tokenizer.json"


class Schema(BaseModel):
    """Stored as schema.json, and enough to turn raw rows into inputs and outputs into answers."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    task: str | None
    """The name of a Task. None: batches that only a user's LightningModule can read."""
    form: str = "array"
    """The name of a Form, which says what a raw row is."""
    input_shape: tuple[int, ...]
    """The shape of one model input, without the batch dimension."""
    input_dtype: Literal["float32", "int64"] = "float32"
    named_inputs: bool = False
    """Whether the model takes NamedTensors, whose second axis may vary from batch to batch."""
    categories: tuple[int, ...] = ()
    """The last len(categories) inputs are codes of large category columns, of these sizes."""
    outputs: int
    """One logit per class (two for two classes), one per token, or one value per target."""
    target_names: tuple[str, ...] = ()
    """The names of the targets, where there are several."""
    labels: tuple[bool, ...] | tuple[int, ...] | tuple[float, ...] | tuple[str, ...] = ()
    input_mean: tuple[float, ...] = (0.0,)
    input_scale: tuple[float, ...] = (1.0,)
    """Arrays and images: input = (raw - mean) / scale, one value or one per first-axis entry."""
    target_mean: tuple[float, ...] = (0.0,)
    target_scale: tuple[float, ...] = (1.0,)
    """Regression: answer = output * scale + mean."""
    preprocessing: dict[str, Any] = {}
    """What else this form needs, such as a table's columns."""
    files: dict[str, bytes] = Field({}, exclude=True, repr=False)
    """What the model asked to keep, such as a tokenizer. Stored in the run's files/ folder."""

    def file(self, name: str) -> bytes:
        if name not in self.files:
            raise UserError(f"The run's folder has no files/{name}. Copy the whole folder.")
        return self.files[name]

    @property
    def is_flat(self) -> bool:
        """Whether a row is a plain vector of numbers, which is cheap to run in large batches."""
        is_vector = len(self.input_shape) == 1 and self.input_dtype == "float32"
        return is_vector and not self.named_inputs
