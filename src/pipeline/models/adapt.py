"""Lets a user's network be called as ours are: one batch of inputs in, one tensor out."""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from pipeline.plugin.schema import Schema
from pipeline.plugin.task import Task
from pipeline.tasks import task_of


def adapt(network: nn.Module, schema: Schema) -> None:
    """By hooks, since a wrapper would change the names of its weights."""
    if schema.named_inputs:
        network.register_forward_pre_hook(_as_keywords, with_kwargs=True)
    network.register_forward_hook(_take_logits, with_kwargs=True)
    if schema.outputs <= 2:
        network.register_forward_hook(functools.partial(_widen_single_output, task_of(schema)))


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
