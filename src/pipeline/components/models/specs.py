"""The built-in models."""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from pipeline.components.tasks import task_of
from pipeline.components.tasks.next_token import NextToken
from pipeline.core.errors import UserError
from pipeline.core.plugin.custom import Custom, call, locate
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.model import ModelContext, ModelSpec
from pipeline.core.plugin.spec import Spec

if TYPE_CHECKING:
    from torch import nn

Probability = Annotated[float, Field(ge=0, lt=1)]


class _BuiltIn(ModelSpec):
    always_exports: ClassVar[bool] = True


class MLP(_BuiltIn):
    """Fully connected layers with ReLU."""

    hidden: list[PositiveInt] = Field(default_factory=lambda: [128, 128])
    """The width of each hidden layer."""
    dropout: Probability = 0.0
    """The fraction of units to drop after each hidden layer."""
    batch_norm: bool = False
    """Normalise each hidden layer over the batch."""

    def build(self, context: ModelContext) -> nn.Module:
        from pipeline.components.models.networks import mlp

        _require_numbers(self, context)
        return mlp(self, context)


class Linear(_BuiltIn):
    """One linear layer: logistic or linear regression."""

    reads_category_codes: ClassVar[bool] = True

    def build(self, context: ModelContext) -> nn.Module:
        from pipeline.components.models.networks import LinearModel

        _require_numbers(self, context)
        categories = context.schema.categories
        features = math.prod(context.input_shape) - len(categories)
        return LinearModel(features, context.outputs, categories)


class CNN(_BuiltIn):
    """Convolutions with max pooling, then dense layers; for images and signals."""

    channels: list[PositiveInt] = Field(default_factory=lambda: [32, 64], min_length=1)
    """The channels of each convolution. Each one halves the image or the signal."""
    kernel_size: PositiveInt = 3
    """The side of each filter; an odd number."""
    dimensions: Literal[1, 2] | None = None
    """Whether a row with two axes is [channels, length] or [height, width]. Null: by its shape."""
    global_pool: bool = False
    """Average the last convolution over all positions, so that position does not matter."""
    hidden: list[PositiveInt] = Field(default_factory=lambda: [128])
    """The width of each dense layer after the convolutions."""
    dropout: Probability = 0.0
    """The fraction of units to drop after each dense layer, or before the head if none."""
    batch_norm: bool = True
    """Normalise each convolution over the batch."""

    @field_validator("kernel_size")
    @classmethod
    def _has_a_centre(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError("should be odd")
        return size

    def build(self, context: ModelContext) -> nn.Module:
        from pipeline.components.models.networks import cnn

        _require_numbers(self, context)
        return cnn(self, context)


class Transformer(_BuiltIn):
    """A small causal transformer that predicts each next token."""

    layers: PositiveInt = 2
    """The number of blocks, each with attention and a dense layer."""
    width: PositiveInt = 64
    """The size of each token's vector."""
    heads: PositiveInt = 4
    """Attention heads, which share the width equally."""
    dropout: Probability = 0.0
    """The fraction of each block's contribution to drop."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})"
            )
        return self

    def build(self, context: ModelContext) -> nn.Module:
        from pipeline.components.models.networks import CausalTransformer

        if not isinstance(task_of(context.schema), NextToken):
            raise UserError(
                "model=transformer predicts the next token, so it needs data=text. "
                "For this data, choose model=mlp, model=cnn or model=linear."
            )
        return CausalTransformer(self, context.input_shape[0], context.outputs)


class CustomModel(ModelSpec, Custom):
    """Your own nn.Module or LightningModule."""

    def build(self, context: ModelContext) -> nn.Module:
        from torch import nn

        target = locate(self.import_path, "model._target_")
        sizes = {
            "input_shape": context.input_shape,
            "in_features": math.prod(context.input_shape),
            **dict.fromkeys(("outputs", "out_features", "num_classes"), context.outputs),
        }
        parameters = [*inspect.signature(target).parameters.values()]
        unfilled = parameters[len(self.arguments.get("_args_", ())) :]
        wanted = {
            p.name: sizes[p.name] for p in unfilled if p.name in sizes and p.default is p.empty
        }
        model = call(target, "model", wanted | self.arguments)
        if not isinstance(model, nn.Module):
            raise UserError(
                f"model._target_: {self.import_path} gave a {type(model).__name__}. "
                "Name an nn.Module class, or a function that returns an nn.Module."
            )
        return model


def _require_numbers(spec: ModelSpec, context: ModelContext) -> None:
    if context.schema.task is None:
        raise UserError(
            f"model={spec.name} needs batches of (input, target). "
            "Other batches need your own LightningModule, through model=custom."
        )
    if context.schema.named_inputs:
        raise UserError(
            f"model={spec.name} reads one tensor, and these batches hold several by name. "
            "Choose model=custom."
        )
    if context.schema.input_dtype != "float32":
        raise UserError(
            f"model={spec.name} reads numbers, and these inputs are tokens. "
            "Choose model=transformer for text, or model=custom."
        )


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {
        "mlp": MLP,
        "linear": Linear,
        "cnn": CNN,
        "transformer": Transformer,
        "custom": CustomModel,
    }
