"""Builds a run's model from its config and its data's schema."""

import dataclasses
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from pipeline.errors import UserError
from pipeline.models.adapt import adapt
from pipeline.models.check import check_model as check_model
from pipeline.models.check import is_lightning_module as is_lightning_module
from pipeline.models.dense import Embedded, embedding_width
from pipeline.models.warm_start import load_first_weights
from pipeline.plugin.config import Config
from pipeline.plugin.custom import Custom
from pipeline.plugin.model import ModelContext, ModelSpec
from pipeline.plugin.schema import Schema

_FROZEN_WHEN_BUILT: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def build_model(
    config: Config, schema: Schema, *, warm_start: bool = True, datamodule: Any = None
) -> nn.Module:
    """Draws on torch's global random state, which the caller seeds.

    Without `warm_start`, the caller loads stored weights in place of all of the model's.
    """
    spec = config.model
    context = ModelContext(schema.input_shape, schema.outputs, schema, not warm_start)
    model = _embedded(spec, context)
    if model is None:
        model = _network(spec, context)
    if is_lightning_module(model):  # For any other, the run's trainer need not be installed.
        config.trainer.prepare_model(model, datamodule)
    if warm_start and spec.init_from is not None:
        load_first_weights(model, spec, schema)
    if _rebuilds(config):
        _FROZEN_WHEN_BUILT[model] = _frozen_names(model)
    return model


def checkpoint_weights(config: Config, model: nn.Module) -> dict[str, Any]:
    """The model's state, less what its spec can build again."""
    state = model.state_dict()
    for name in _rebuilt_names(model):
        del state[name]
    return state


def restore_model(
    config: Config, schema: Schema, weights: dict[str, Any], datamodule: Any = None
) -> nn.Module:
    """The model that `checkpoint_weights` gave these weights of."""
    model = build_model(config, schema, warm_start=_rebuilds(config), datamodule=datamodule)
    if rebuilt := _rebuilt_names(model):
        weights = {name: model.get_parameter(name) for name in rebuilt} | weights
    model.load_state_dict(weights)
    return model


def _rebuilds(config: Config) -> bool:
    # The source of init_from may have trained further since, or be gone.
    return config.model.rebuilds_frozen and config.model.init_from is None


def _rebuilt_names(model: nn.Module) -> set[str]:
    """A parameter that was frozen or released later may have trained."""
    names = _FROZEN_WHEN_BUILT.get(model)
    return names & _frozen_names(model) if names else set()


def _frozen_names(model: nn.Module) -> set[str]:
    parameters = model.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if not parameter.requires_grad}


def _embedded(spec: ModelSpec, context: ModelContext) -> nn.Module | None:
    """None if there is nothing to embed, or if the model must get the codes themselves."""
    categories = context.schema.categories
    if spec.reads_category_codes or not categories or context.schema.named_inputs:
        return None
    width = context.input_shape[0] + sum(embedding_width(size) - 1 for size in categories)
    network = _network(spec, dataclasses.replace(context, input_shape=(width,)))
    return None if is_lightning_module(network) else Embedded(categories, network)


def _network(spec: ModelSpec, context: ModelContext) -> nn.Module:
    network = spec.build(context)
    if not isinstance(network, nn.Module):
        raise UserError(f"model={spec.name} built a {type(network).__name__}, not an nn.Module.")
    if isinstance(spec, Custom):
        adapt(network, context.schema)
    return network
