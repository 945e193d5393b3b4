"""Rebuilds a stored run's network, with the batch hooks and the step that its answers go through.

Where the code is gone or has changed, the run's ONNX export stands in for the network.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.export.standalone import OnnxModel
from pipeline.components.export.verify import Answering
from pipeline.components.models.adapt import loaded_inputs, serves_through_hooks
from pipeline.components.models.build import build_model, is_lightning_module, load_data
from pipeline.components.serving.check import find_route
from pipeline.components.serving.route import OwnAnswers, Route, Served
from pipeline.components.trainers.gradient_spec import find_device
from pipeline.components.trainers.lightning.kept import load_kept, set_up_stored
from pipeline.core.compat.lightning import overrides
from pipeline.core.config.validate import Absent
from pipeline.core.console import warn, warn_once
from pipeline.core.errors import UserError
from pipeline.core.machine import cuda_gpu_count, hide_gpus, is_command
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Data, Schema
from pipeline.core.plugin.exporter import ExporterSpec
from pipeline.core.plugin.registry import discover
from pipeline.run.saved.sample_outputs import CodeChanged, require_same_outputs, stored_datamodule
from pipeline.store.code import changed_files
from pipeline.store.folder import RunFolder


def kept_weights(folder: RunFolder) -> Path:
    if not folder.weights_file().is_file():
        status = folder.read_result().status
        fix = "" if status == "finished" else f" Finish it with `pipeline resume {folder}`."
        raise UserError(f"{folder} has no model.safetensors; its status is {status}.{fix}")
    return folder.weights_file()


def rebuild(folder: RunFolder, config: Config, spec: str | None = None) -> nn.Module:
    """Returns the model with the kept weights, or with those that were best on an eval spec.

    Raises CodeChanged if today's code gives other outputs than the run's did.
    """
    model = _build(folder, config, None)
    state = {name: buffer.clone() for name, buffer in model.named_buffers()}
    require_same_outputs(folder, config, model)
    if spec:
        return _build(folder, config, spec)
    with torch.no_grad():  # The check must leave no trace in a model that keeps state.
        for name, buffer in model.named_buffers():
            if name in state and state[name].shape == buffer.shape:
                buffer.copy_(state[name])
    return model


def _build(folder: RunFolder, config: Config, spec: str | None) -> nn.Module:
    kept_weights(folder)
    # With the run's seed, since a model may draw values that are not among its weights.
    with isolated_randomness(config.seed):
        model = build_model(config, folder.read_schema(), warm_start=False, set_up=False)
        if is_lightning_module(model):
            set_up_stored(model, config, folder, spec)
    try:
        load_kept(model, folder, spec)
    except RuntimeError as error:
        changed = changed_files(folder, folder.read_result().used_code)
        names = f" Changed since then: {', '.join(changed)}." if changed else ""
        raise CodeChanged(
            f"The weights of {folder} do not fit the model as its code is now. Restore the code "
            f"that the run was trained with.{names}\n{error}"
        ) from error
    return model.eval()


def rebuild_or_stand_in(folder: RunFolder, config: Config, to_score: bool = False) -> nn.Module:
    """Returns the model, or else its ONNX export. Loading the torch export could unpickle."""
    kept_weights(folder)
    status = folder.read_result().status
    if status in ("running", "interrupted"):
        warn(f"{folder} is {status}, so these are its best weights so far.")
    try:
        return rebuild(folder, config)
    except (UserError, ImportError) as error:
        route = Route.model_validate(folder.read_result().serving or {})
        gives_scores = route.answers in ("scores", "probabilities")
        path = _onnx_file(folder, config)
        # The export holds the batch hooks, which the rows to score have been through already.
        can_score = gives_scores and not (route.hooks and route.datamodule)
        if path and (can_score or not to_score):
            if isinstance(error, CodeChanged):
                warn(f"{str(error).splitlines()[0]} The run's ONNX export answers in its place.")
            return StandIn(path, folder.read_schema(), gives_scores)
        if isinstance(error, ImportError):
            raise
        raise UserError(f"{error}\nThe run has no ONNX export to use instead.") from error


def hide_unused_gpus(config: Config, accelerator: str | None = None) -> None:
    """Keeps a command that works on the CPU from starting CUDA, as tracing an export would."""
    if not is_command():
        return
    trainer = config.trainer
    is_cpu_run = not isinstance(trainer, Absent) and trainer.rules_out_gpus()
    if find_device(accelerator or ("cpu" if is_cpu_run else "auto"), "--accelerator") == "cpu":
        hide_gpus()


def choose_device(config: Config, model: nn.Module, accelerator: str | None) -> str:
    """Returns the device for a stored run: a GPU, if there is one that its trainer would take."""
    trainer = config.trainer
    if isinstance(model, StandIn):
        return "cpu"
    if accelerator:
        return find_device(accelerator, "--accelerator")
    if isinstance(trainer, Absent) or not trainer.can_use_gpus():
        return "cpu"
    if dict(trainer).get("strategy") == "fsdp":  # The whole model may not fit on one GPU.
        return "cpu"
    kind, numbers = find_device("auto"), trainer.gpu_numbers()
    if kind == "cuda" and numbers and numbers[0] < cuda_gpu_count():
        return f"cuda:{numbers[0]}"
    return kind


@contextmanager
def placed_for_scoring(model: nn.Module, config: Config, device: str) -> Iterator[None]:
    """Holds the model on the device, and on a GPU in 16 bits if it trained in them."""
    trainer = config.trainer
    is_halved = device != "cpu" and not isinstance(trainer, Absent) and trainer.has_16_bit_weights()
    # The kept weights are 16-bit values already, but a buffer that the model computes is not.
    buffers = dict(model.named_buffers(remove_duplicate=False)) if is_halved else {}
    if is_halved:
        model.bfloat16()
    model.to(device)
    yield
    model.cpu()
    if is_halved:
        model.float()
    for path, buffer in buffers.items():
        layer, _, name = path.rpartition(".")
        setattr(model.get_submodule(layer), name, buffer)


def _onnx_file(folder: RunFolder, config: Config) -> Path | None:
    """Returns an ONNX file that result.json lists for the kept weights. Others may be older."""
    others = tuple(f"_{spec}" for spec in config.eval if folder.weights_file(spec).is_file())
    for name, paths in folder.read_result().exports.items():
        if name == config.export_name or not name.endswith(others):
            for key, path in paths.items():
                inside = _onnx_place(config, key)
                if inside and (folder.path / path / inside).is_file():
                    return folder.path / path / inside
    return None


def _onnx_place(config: Config, key: str) -> str | None:
    """Returns where an export holds its ONNX file. A later export's key is its exporter's name."""
    name = config.exporter[key].name if key in config.exporter else key
    component = discover().components[ExporterSpec.kind].get(name or key)
    return cast(type[ExporterSpec], component.spec).onnx_file if component else None


def on_route(folder: RunFolder, config: Config, model: nn.Module) -> nn.Module:
    """Returns the model as `Served` if it has a route, and otherwise as it is."""
    if isinstance(model, StandIn):  # An export already holds the batch hooks and the step.
        return model
    if not is_lightning_module(model):
        return _through_hooks(folder, config, model)
    stored, schema = folder.read_result().serving, folder.read_schema()
    route = Route.model_validate(stored or {})
    # The user may since have written the predict_step that a refusal asked for.
    has_same_step = overrides(model, "predict_step") == (route.step == "predict_step")
    if stored and has_same_step and not route.problem:
        datamodule = stored_datamodule(folder, config, model) if route.datamodule else None
        return Served(model, schema, route, datamodule)
    try:
        datamodule = stored_datamodule(folder, config, model)
        data = dataclasses.replace(load_data(config, schema), datamodule=datamodule)
    except (UserError, OSError) as error:
        if route.problem:
            return Served(model, schema, route)
        if stored:
            raise
        warn_once(
            f"{folder} does not record how it is served, and its data cannot be loaded to find "
            f"out. So only `forward` is called, without batch hooks or predict_step. {error}"
        )
        return Served(model, schema, Route())
    return Served(model, schema, _find_route_again(folder, model, data), data.datamodule)


def _through_hooks(folder: RunFolder, config: Config, network: nn.Module) -> nn.Module:
    """Returns a plain network behind its DataModule's batch hooks, if it was trained so."""
    result, schema = folder.read_result(), folder.read_schema()
    if result.serving:
        route = Route.model_validate(result.serving)
        datamodule = stored_datamodule(folder, config, network) if route.datamodule else None
        return Served(network, schema, route, datamodule)
    if result.is_complete or not isinstance(config.data, Custom):
        return network
    data = load_data(config, schema)  # A run records its route only when it ends.
    if not serves_through_hooks(config, data):
        return network
    return Served(network, schema, find_route(network, data), data.datamodule)


def _find_route_again(folder: RunFolder, module: nn.Module, data: Data) -> Route:
    result = folder.read_result()
    if result.serving or not result.is_complete:
        return find_route(module, data)
    # An earlier release described the inputs as they were after a DataModule's hooks.
    fields, _ = loaded_inputs(data)
    if fields.get("input_shape", data.schema.input_shape) != data.schema.input_shape:
        return Route()
    route = find_route(module, data)
    if not (route.is_plain or route.problem):
        warn_once(
            f"{folder} now predicts through its batch hooks and predict_step, so give it rows as "
            "its loader does. Exports by an earlier release call only `forward`: replace them "
            "with `pipeline export`."
        )
    return route


class StandIn(nn.Module):
    """Runs an ONNX export as the bare network, by undoing the steps that were put around it."""

    def __init__(self, path: Path, schema: Schema, gives_scores: bool = True) -> None:
        from pipeline.components.export.onnx_graph import without_front

        super().__init__()
        self.onnx_model = OnnxModel(without_front(path))
        self.around = Answering(nn.Identity(), schema)
        self.gives_scores = gives_scores
        self.eval()

    def forward(self, inputs: Any) -> torch.Tensor | list[torch.Tensor] | OwnAnswers:
        around = self.around
        values = inputs * around.input_scale + around.input_mean if around.normalises else inputs
        named = values if isinstance(values, dict) else {"input": values}
        if len(named) != len(self.onnx_model.inputs):
            raise UserError("The ONNX export cannot score these rows. Install the model's plugin.")
        answers = self.onnx_model({name: value.numpy() for name, value in named.items()})
        if not self.gives_scores:
            return OwnAnswers({name: torch.from_numpy(value) for name, value in answers.items()})
        if "logits" in answers:
            return torch.from_numpy(answers["logits"])
        first, *others = map(torch.from_numpy, answers.values())
        if others:
            return [first, *others]
        if not around.fits_task(first):
            return first
        return around.task.scale(first.view(len(first), -1))
