"""What a model takes and gives: all that was learned from the training split before training."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Task = Literal["classification", "regression", "next_token"]


class Schema(BaseModel):
    """Stored as schema.json, and enough to turn raw rows into inputs and outputs into answers."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    task: Task | None
    """None only when a user's LightningModule reads batches that are not (input, target)."""
    form: Literal["table", "array", "image", "text"] = "array"
    """What a raw row is."""
    input_shape: tuple[int, ...]
    """The shape of one model input, without the batch dimension."""
    input_dtype: Literal["float32", "int64"] = "float32"
    categories: tuple[int, ...] = ()
    """The last len(categories) inputs are codes of large category columns, of these sizes."""
    outputs: int
    """One logit per class (two for two classes), one per token, or one value per target."""
    labels: tuple[bool, ...] | tuple[int, ...] | tuple[float, ...] | tuple[str, ...] = ()
    input_mean: tuple[float, ...] = (0.0,)
    input_scale: tuple[float, ...] = (1.0,)
    """Arrays and images: input = (raw - mean) / scale, one value or one per first-axis entry."""
    target_mean: tuple[float, ...] = (0.0,)
    target_scale: tuple[float, ...] = (1.0,)
    """Regression: answer = output * scale + mean."""
    preprocessing: dict[str, Any] = {}
    """What else this form needs, such as a table's columns."""
