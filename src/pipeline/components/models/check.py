"""Tries a model on real rows, so that a wrong shape is explained before a run exists.

Lets a user's network be called as ours are: one batch of inputs in, one tensor out.
"""

import dataclasses
import functools
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.components.data.custom.batches import SAMPLE_ROWS, describe_inputs
from pipeline.components.data.splits import form_of
from pipeline.components.models.loss import Loss
from pipeline.components.models.networks import Embedded
from pipeline.components.tasks import task_of
from pipeline.core.compat.lightning import is_instance, overrides
from pipeline.core.console import short_path
from pipeline.core.errors import UserError
from pipeline.core.machine import is_out_of_memory
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom, locate
from pipeline.core.plugin.data import Data, NamedTensors, Plan, Schema
from pipeline.core.plugin.model import ModelSpec
from pipeline.core.plugin.task import Task

# Unlike most layer sizes, so that a swapped axis does not pass by luck.
TRIAL_ROWS = 3
# PyTorch only warns, in these words, when it broadcasts targets of the wrong shape.
BROADCAST = "Using a target size"
_RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "Alias")


def is_lightning_module(model: nn.Module) -> bool:
    return is_instance(model, "LightningModule")


def check_model(
    model: nn.Module, data: Data, loss: Loss | None = None, is_resume: bool = False
) -> None:
    """Also gives lazy layers their weights. A LightningModule keeps its own conventions.

    A resumed run is spared the checks that it began without, so that it goes on as it began.
    """
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.Tensor):
            raise UserError(
                f"model: its state '{name}' is a {type(value).__name__}, and a run's weights hold "
                "only tensors. Return a tensor from get_extra_state, or use a buffer."
            )
    if is_lightning_module(model) or data.schema.task is None:
        return
    batch = next(data.splits["train"].batches(Plan(TRIAL_ROWS, training=True)))
    network = model.network if isinstance(model, Embedded) else model
    name = type(network).__name__
    task = task_of(data.schema)
    wanted = list(task.output_shape(batch.targets))
    needs = f"outputs of shape {_shape(wanted)}, {task.output_meaning}"
    given = [_describe(batch.inputs)]
    hook = network.register_forward_pre_hook(lambda _, args: given.extend(map(_describe, args)))
    try:
        with hook, trial_mode(model):
            outputs = model(batch.inputs.cpu())
    except (RuntimeError, ValueError, IndexError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(
                f"model: {name} is too large for memory. Make it smaller, or use a machine with "
                f"more memory.\n{_cause(error)}"
            ) from error
        if not _is_misfit(error):
            raise
        raise UserError(
            f"model: {name} cannot read this data. It gets {given[-1]}, and must give {needs}.\n"
            f"{_cause(error)}"
        ) from error
    if not isinstance(outputs, torch.Tensor) or list(outputs.shape) != wanted:
        raise UserError(f"model: {name} gave {_describe(outputs)}. This data needs {needs}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"model: {name} has no parameters to train.")
    is_in_unit_range = outputs.min() >= 0 and outputs.max() <= 1
    needs_logits = data.schema.task in ("classification", "multilabel") and not is_resume
    if needs_logits and is_in_unit_range and ends_in_probabilities(model, batch.inputs.cpu()):
        raise UserError(
            f"model: {name} ends in a sigmoid or a softmax, but the loss, the metrics and the "
            "exports take its outputs for logits. Remove that step. In place of BCELoss, use the "
            "default loss."
        )
    if loss is not None:
        weights = None if batch.weights is None else batch.weights.cpu()
        _check_loss(loss, outputs, batch.targets.cpu(), weights)
        if not is_resume:
            _refuse_sum(loss, outputs, batch.targets.cpu())


def _refuse_sum(loss: Loss, outputs: torch.Tensor, targets: torch.Tensor) -> None:
    with torch.random.fork_rng(devices=[]):
        once = loss(outputs, targets, None)
        twice = loss(torch.cat([outputs, outputs]), torch.cat([targets, targets]), None)
    if once.isfinite() and once != 0 and torch.isclose(twice, 2 * once, rtol=1e-4, atol=0):
        raise UserError(
            "model.loss doubles when its rows are given twice, so it is a sum, and the scores "
            "would depend on the size of the batches. Return the mean, or one value per row."
        )


def ends_in_probabilities(model: nn.Module, inputs: Any) -> bool:
    """Returns whether autograd's graph shows a sigmoid or a softmax as the network's last step."""
    network = model.network if isinstance(model, Embedded) else model
    results: list[Any] = []
    # Before our own hooks, one of which turns a single logit into two.
    hook = network.register_forward_hook(lambda *call: results.append(call[-1]), prepend=True)
    with hook, trial_mode(model), torch.enable_grad():
        model(inputs)
    step = getattr(results[-1], "grad_fn", None)
    while step and step.name().startswith(_RESHAPING):
        step = step.next_functions[0][0]
    return bool(step and step.name().startswith(("Sigmoid", "Softmax")))


def _check_loss(
    loss: Loss, outputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
) -> None:
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("error", BROADCAST)
            loss(outputs, targets, weights)
    except (RuntimeError, ValueError, IndexError, UserWarning) as error:
        if not _is_misfit(error):
            raise
        raise UserError(
            f"model.loss does not fit this task. It gets outputs as {_describe(outputs)} and "
            f"targets as {_describe(targets)}.\n{_cause(error)}"
        ) from error


@contextmanager
def trial_mode(model: nn.Module) -> Iterator[None]:
    """Leaves batch statistics, each layer's mode and the random state as they were."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _is_misfit(error: Exception) -> bool:
    """Whether torch refused a shape or a type, as opposed to an error that the user raised."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    # Torch's compiled operators raise RuntimeError, from the line that called them.
    from_operator = type(error) is RuntimeError and not (last.line or "").startswith("raise")
    return from_operator or _in_torch(last)


def _in_torch(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(Path(torch.__file__).parent)


def _cause(error: Exception) -> str:
    package = Path(__file__).parents[2]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not _in_torch(frame) and not Path(frame.filename).is_relative_to(package)
    ]
    place = f" at {short_path(Path(frames[-1].filename))}:{frames[-1].lineno}" if frames else ""
    return f"PyTorch said{place}: {error}"


def _shape(sizes: list[int]) -> str:
    return f"[{', '.join(['rows', *map(str, sizes[1:])])}]"


def _describe(value: object) -> str:
    if isinstance(value, NamedTensors):
        return ", ".join(f"{name} as {_describe(item)}" for name, item in value.items())
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    sizes = list(value.shape)
    shape = _shape(sizes) if sizes[:1] == [TRIAL_ROWS] else sizes
    return f"{str(value.dtype).removeprefix('torch.')} of shape {shape}"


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


def with_loaded_inputs(data: Data, config: Config, keeps_schema: bool) -> Data:
    """Returns the data with sample rows from before the batch hooks, as a model is served them."""
    if not _names_lightning_module(config.model):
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
    has_hooks = any(overrides(data.datamodule, hook) for hook in BATCH_HOOKS)
    return has_hooks and not config.origin.has_first_defaults


def fits_schema(fields: dict[str, Any], schema: Schema) -> bool:
    """Returns whether the input fields that `loaded_inputs` gave are those of the schema."""
    return bool(fields) and schema.model_copy(update=fields) == schema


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
