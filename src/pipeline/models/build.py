"""Builds a run's model from its config and its data's schema."""

import functools
from typing import Any

import torch
from torch import nn

from pipeline.config.settings import Config
from pipeline.errors import UserError
from pipeline.models.check import check_model as check_model
from pipeline.models.check import is_lightning_module as is_lightning_module
from pipeline.models.dense import Embedded, embedding_width
from pipeline.models.warm_start import data_context as data_context
from pipeline.models.warm_start import load_first_weights
from pipeline.plugin.custom import Custom
from pipeline.plugin.model import ModelContext, ModelSpec
from pipeline.plugin.schema import Schema
from pipeline.record.result import Result


def build_model(
    config: Config, schema: Schema, *, warm_start: bool = True, datamodule: Any = None
) -> nn.Module:
    """Draws on torch's global random state, which the caller seeds."""
    spec = config.model
    model = _embedded(spec, schema)
    if model is None:
        model = _network(spec, schema.input_shape, schema)
    if is_lightning_module(model):
        from pipeline.models.own_module import complete

        complete(model, datamodule, config.seed)
    if warm_start and spec.init_from is not None:
        load_first_weights(model, spec, schema)
    return model


def set_to_kept_step(model: nn.Module, result: Result) -> None:
    if is_lightning_module(model):
        from pipeline.models.own_module import as_at

        as_at(model, result.best_epoch or 0, result.best_step or 0)


def _embedded(spec: ModelSpec, schema: Schema) -> nn.Module | None:
    """None if there is nothing to embed, or if the model must get the codes themselves."""
    if spec.reads_category_codes or not schema.categories:
        return None
    width = schema.input_shape[0] + sum(embedding_width(size) - 1 for size in schema.categories)
    network = _network(spec, (width,), schema)
    return None if is_lightning_module(network) else Embedded(schema.categories, network)


def _network(spec: ModelSpec, input_shape: tuple[int, ...], schema: Schema) -> nn.Module:
    network = spec.build(ModelContext(input_shape, schema.outputs, schema))
    if not isinstance(network, nn.Module):
        raise UserError(f"model={spec.name} built a {type(network).__name__}, not an nn.Module.")
    if isinstance(spec, Custom) and schema.outputs <= 2 and not is_lightning_module(network):
        network.register_forward_hook(functools.partial(_widen_single_output, schema))
    return network


def _widen_single_output(schema: Schema, _module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    """Accepts one number a row, as many networks give for one target or for two classes."""
    if not isinstance(outputs, torch.Tensor) or outputs.shape[1:] not in ((), (1,)):
        return outputs
    column = outputs.reshape(-1, 1)
    if schema.task == "classification":
        # The softmax of [0, z] is the sigmoid of z.
        return torch.cat([torch.zeros_like(column), column], dim=1)
    return column
