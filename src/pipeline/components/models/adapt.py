"""Fits a user's network and a user's batches to each other.

Hooks let the network be called as ours are: one batch of inputs in, and one tensor out. The data's
sample rows are taken from where a prediction starts, which is before any batch hook.
"""

import dataclasses
import functools
import inspect
import itertools
from typing import Any

import torch
from torch import nn

from pipeline.components.data.custom.batches import SAMPLE_ROWS, describe_inputs
from pipeline.components.data.custom.load import BATCH_HOOKS
from pipeline.components.data.splits import form_of
from pipeline.components.models.check import is_lightning_module
from pipeline.components.tasks import task_of
from pipeline.core.compat.lightning import is_subclass, overrides
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom, locate
from pipeline.core.plugin.data import Data, NamedTensors, Plan, Schema
from pipeline.core.plugin.model import ModelSpec
from pipeline.core.plugin.task import Task

CHOSEN_INPUT = "chosen_input"
SAMPLE_BATCHES = 4


def adapt(network: nn.Module, schema: Schema) -> None:
    """Adds hooks to the network. A wrapper would change the names of its weights."""
    if is_lightning_module(network):  # Its own steps call it in its own way.
        if schema.named_inputs or CHOSEN_INPUT in schema.preprocessing:
            network.register_forward_pre_hook(_for_lightning, with_kwargs=True)
        return
    if schema.named_inputs:
        network.register_forward_pre_hook(_as_keywords, with_kwargs=True)
    network.register_forward_hook(_take_logits, with_kwargs=True)
    if schema.outputs <= 2:
        network.register_forward_hook(functools.partial(_widen_single_output, task_of(schema)))


def _for_lightning(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Passes the inputs that `forward` names, or else the first input."""
    if len(args) != 1 or not isinstance(args[0], NamedTensors):
        return None
    inputs = args[0]
    parameters = inspect.signature(module.forward).parameters
    keywords = {name: value for name, value in inputs.items() if name in parameters}
    return ((), keywords) if keywords else ((next(iter(inputs.values())),), {})


def _as_keywords(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Passes the inputs that `forward` names. One that names none of them gets the dict."""
    if kwargs or len(args) != 1 or not isinstance(args[0], dict):
        return None
    parameters = inspect.signature(module.forward).parameters.values()
    names = {parameter.name for parameter in parameters}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    keywords = {name: value for name, value in args[0].items() if takes_any or name in names}
    return ((), keywords) if keywords else None


def _take_logits(_module: nn.Module, _args: Any, kwargs: Any, outputs: Any) -> Any:
    # Hugging Face's `generate` asks for the whole output by this keyword.
    if kwargs.get("return_dict"):
        return outputs
    logits = (
        outputs.get("logits") if isinstance(outputs, dict) else getattr(outputs, "logits", None)
    )
    return outputs if logits is None else logits


def _widen_single_output(task: Task, _module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    """Accepts one number a row, as many networks give for one target or for two classes."""
    if not isinstance(outputs, torch.Tensor) or outputs.shape[1:] not in ((), (1,)):
        return outputs
    return task.widen(outputs.reshape(-1, 1))


def names_class(spec: object, *bases: str) -> bool:
    """Returns whether a spec's `_target_` derives from one of these Lightning classes."""
    if not isinstance(spec, Custom):
        return False
    return is_subclass(locate(spec.import_path, f"{getattr(spec, 'kind', '')}._target_"), *bases)


def has_batch_hooks(owner: object) -> bool:
    return any(overrides(owner, hook) for hook in BATCH_HOOKS)


def with_loaded_inputs(data: Data, config: Config, keeps_schema: bool) -> Data:
    """Returns the data with sample rows from before the batch hooks, as a model is served them."""
    if not has_batch_hooks(data.datamodule):  # The data then loads without the model's code.
        return data
    if not names_class(config.model, "LightningModule"):
        fields, sample = loaded_inputs(data) if serves_through_hooks(config, data) else ({}, None)
        # A plain network is built from the schema, which must stay as the hooks give the rows.
        return (
            dataclasses.replace(data, sample=sample) if fits_schema(fields, data.schema) else data
        )
    fields, sample = loaded_inputs(data)
    one_array = {"form": "array", "named_inputs": False, "preprocessing": {}}
    schema = data.schema.model_copy(update=one_array | fields)
    if not fields or (keeps_schema and schema.input_shape != data.schema.input_shape):
        return data
    return dataclasses.replace(data, schema=data.schema if keeps_schema else schema, sample=sample)


def serves_through_hooks(config: Config, data: Data) -> bool:
    """Returns whether a plain network is served through the batch hooks of its DataModule.

    A run of format 2 goes on taking rows as the hooks return them.
    """
    return has_batch_hooks(data.datamodule) and not config.origin.has_first_defaults


def fits_schema(fields: dict[str, Any], schema: Schema) -> bool:
    """Returns whether the input fields that `loaded_inputs` gave are those of the schema."""
    return bool(fields) and schema.model_copy(update=fields) == schema


def loaded_inputs(data: Data) -> tuple[dict[str, Any], Any]:
    """Returns a schema's input fields and sample rows, from before a DataModule's batch hooks."""
    split: Any = data.splits["train"]
    if not has_batch_hooks(data.datamodule) or split.loader == []:  # It could not be read.
        return {}, None
    batches = itertools.islice(split.loader_batches(Plan(SAMPLE_ROWS)), SAMPLE_BATCHES)
    return describe_inputs([batch.original for batch in batches])


def with_one_input(data: Data, spec: ModelSpec) -> Data:
    """Keeps only the input that a LightningModule's `forward` takes, if it takes just one.

    A batch may hold an image beside its index, say. Predictions and exports then take the image.
    """
    if not (data.schema.named_inputs and names_class(spec, "LightningModule")):
        return data
    assert isinstance(spec, Custom)
    target: Any = locate(spec.import_path, "model._target_")
    inputs = form_of(data.schema).encode(data.sample)
    assert isinstance(inputs, dict)
    names = [name for name in inspect.signature(target.forward).parameters if name in inputs]
    if len(names) > 1:
        return data
    name = (names or list(inputs))[0]
    sample = inputs[name]
    dtype = "int64" if sample.dtype.name in ("int64", "int32") else "float32"
    fields = {"form": "array", "named_inputs": False, "preprocessing": {CHOSEN_INPUT: name}}
    shape = {"input_shape": sample.shape[1:], "input_dtype": dtype}
    schema = data.schema.model_copy(update=fields | shape)
    return dataclasses.replace(data, schema=schema, sample=sample.astype(dtype))
