"""Builds a run's model from its config and its data's schema."""

import dataclasses
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from pipeline.compat.lightning import is_subclass, makes_layers_late
from pipeline.data.custom.options import CustomOptions
from pipeline.errors import UserError
from pipeline.models.adapt import adapt
from pipeline.models.check import check_model as check_model
from pipeline.models.check import is_lightning_module as is_lightning_module
from pipeline.models.dense import Embedded, embedding_width
from pipeline.models.warm_start import load_first_weights
from pipeline.plugin.config import Config
from pipeline.plugin.custom import KEYWORDS, Custom, locate
from pipeline.plugin.model import ModelContext, ModelSpec
from pipeline.plugin.schema import Schema

_FROZEN_WHEN_BUILT: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
_WAITING_WEIGHTS: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


def build_model(
    config: Config,
    schema: Schema,
    *,
    warm_start: bool = True,
    datamodule: Any = None,
    set_up: bool = True,
) -> nn.Module:
    """Draws on torch's global random state, which the caller seeds.

    Without `warm_start`, the caller loads stored weights in place of all of the model's. Without
    `set_up`, the caller calls a LightningModule's `setup`, and gives first weights to one that
    makes layers there.
    """
    spec = with_data_arguments(config)
    context = ModelContext(schema.input_shape, schema.outputs, schema, not warm_start)
    model = _embedded(spec, context)
    if model is None:
        model = _network(spec, context)
    # For any other model, the run's trainer need not be installed.
    if set_up and is_lightning_module(model):
        config.trainer.prepare_model(model, datamodule)
    if warm_start and spec.init_from is not None and (set_up or not makes_layers_late(model)):
        load_first_weights(model, spec, schema)
    if _rebuilds(config):
        _FROZEN_WHEN_BUILT[model] = _frozen_names(model)
    return model


def gives_its_own_data(config: Config) -> bool:
    """Whether model and data name the same LightningModule, which is then one object."""
    model, data = config.model, getattr(config, "data", None)
    if not (isinstance(model, Custom) and isinstance(data, Custom)):
        return False
    if model.import_path != data.import_path:
        return False
    return is_subclass(locate(model.import_path, "model._target_"), "LightningModule")


def with_data_arguments(config: Config) -> ModelSpec:
    """A module that gives its own data also takes the arguments that were given under `data`."""
    if not gives_its_own_data(config):
        return config.model
    assert isinstance(config.model, Custom)
    assert isinstance(config.data, CustomOptions)
    arguments = config.data.source_arguments() | config.model.arguments
    return config.model.model_copy(update={KEYWORDS: arguments})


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
    set_up = not config.trainer.sets_up_modules
    model = build_model(
        config, schema, warm_start=_rebuilds(config), datamodule=datamodule, set_up=set_up
    )
    if not set_up and makes_layers_late(model):
        _WAITING_WEIGHTS[model] = weights
        return model
    if rebuilt := _rebuilt_names(model):
        weights = {name: model.get_parameter(name) for name in rebuilt} | weights
    model.load_state_dict(weights)
    return model


def take_waiting_weights(model: nn.Module) -> dict[str, Any] | None:
    """A checkpoint's weights that `restore_model` could not load, since layers may be missing."""
    return _WAITING_WEIGHTS.pop(model, None)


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
