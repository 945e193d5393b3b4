"""Lets a user's network be called as ours are: one batch of inputs in, one tensor out."""

import dataclasses
import functools
import inspect
import itertools
from typing import Any

import torch
from torch import nn

from pipeline.compat.lightning import overrides
from pipeline.data.custom.batches import SAMPLE_ROWS, describe_inputs
from pipeline.data.forms import form_of
from pipeline.models.check import is_lightning_module
from pipeline.plugin.custom import Custom, locate
from pipeline.plugin.data import Data, NamedTensors, Plan
from pipeline.plugin.model import ModelSpec
from pipeline.plugin.schema import Schema
from pipeline.plugin.task import Task
from pipeline.tasks import task_of

CHOSEN_INPUT = "chosen_input"
SAMPLE_BATCHES = 4
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def adapt(network: nn.Module, schema: Schema) -> None:
    """By hooks, since a wrapper would change the names of its weights."""
    if is_lightning_module(network):  # Its own steps call it in its own way.
        if schema.named_inputs or CHOSEN_INPUT in schema.preprocessing:
            network.register_forward_pre_hook(_for_lightning, with_kwargs=True)
        return
    if schema.named_inputs:
        network.register_forward_pre_hook(_as_keywords, with_kwargs=True)
    network.register_forward_hook(_take_logits, with_kwargs=True)
    if schema.outputs <= 2:
        network.register_forward_hook(functools.partial(_widen_single_output, task_of(schema)))


def with_loaded_inputs(data: Data, spec: ModelSpec, keeps_schema: bool) -> Data:
    """A LightningModule is served through the batch hooks, so its rows are those before them."""
    fields, sample = loaded_inputs(data) if _names_lightning_module(spec) else ({}, None)
    one_array = {"form": "array", "named_inputs": False, "preprocessing": {}}
    schema = data.schema.model_copy(update=one_array | fields)
    if not fields or (keeps_schema and schema.input_shape != data.schema.input_shape):
        return data
    return dataclasses.replace(data, schema=data.schema if keeps_schema else schema, sample=sample)


def loaded_inputs(data: Data) -> tuple[dict[str, Any], Any]:
    """Returns a schema's input fields and sample rows, from before a DataModule's batch hooks."""
    split: Any = data.splits["train"]
    has_hooks = any(overrides(data.datamodule, hook) for hook in BATCH_HOOKS)
    if not has_hooks or split.loader == []:  # It has no rows if it could not be read.
        return {}, None
    batches = itertools.islice(split.loader_batches(Plan(SAMPLE_ROWS)), SAMPLE_BATCHES)
    return describe_inputs([batch.original for batch in batches])


def _names_lightning_module(spec: ModelSpec) -> bool:
    if not isinstance(spec, Custom):
        return False
    target = locate(spec.import_path, "model._target_")
    return any(base.__name__ == "LightningModule" for base in getattr(target, "__mro__", ()))


def with_one_input(data: Data, spec: ModelSpec) -> Data:
    """For a LightningModule whose `forward` takes one tensor of a batch that holds several, such
    as an image beside its index: predictions and exports then take that one alone."""
    if not (
        data.schema.named_inputs and isinstance(spec, Custom) and _names_lightning_module(spec)
    ):
        return data
    target: Any = locate(spec.import_path, "model._target_")
    inputs = form_of(data.schema).encode(data.sample)
    assert isinstance(inputs, dict)
    names = [name for name in inspect.signature(target.forward).parameters if name in inputs]
    if len(names) > 1:
        return data
    sample = inputs[name := (names or list(inputs))[0]]
    dtype = "int64" if sample.dtype.name in ("int64", "int32") else "float32"
    fields = {"form": "array", "named_inputs": False, "preprocessing": {CHOSEN_INPUT: name}}
    shape = {"input_shape": sample.shape[1:], "input_dtype": dtype}
    schema = data.schema.model_copy(update=fields | shape)
    return dataclasses.replace(data, schema=schema, sample=sample.astype(dtype))


def _for_lightning(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if len(args) != 1 or not isinstance(inputs := args[0], NamedTensors):
        return None
    parameters = inspect.signature(module.forward).parameters
    keywords = {name: value for name, value in inputs.items() if name in parameters}
    return ((), keywords) if keywords else ((next(iter(inputs.values())),), {})


def _as_keywords(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Passes the inputs that `forward` names. One that names none of them gets the dict."""
    if kwargs or len(args) != 1 or not isinstance(inputs := args[0], dict):
        return None
    parameters = inspect.signature(module.forward).parameters.values()
    names = {parameter.name for parameter in parameters}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    keywords = {name: value for name, value in inputs.items() if takes_any or name in names}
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
