"""Gets a stored run's network back: from its class and weights, or else from its ONNX export."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.export.standalone import OnnxModel
from pipeline.components.export.verify import Answering
from pipeline.components.models.build import build_model, is_lightning_module
from pipeline.components.serving.route import OwnAnswers, Route
from pipeline.components.trainers.lightning.kept import load_kept, set_up_stored
from pipeline.core.console import warn
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Schema
from pipeline.core.plugin.exporter import ExporterSpec
from pipeline.core.plugin.registry import discover
from pipeline.run.saved.sample_outputs import CodeChanged, require_same_outputs
from pipeline.store.code import changed_files
from pipeline.store.folder import RunFolder


def kept_weights(folder: RunFolder) -> Path:
    if not folder.weights_file().is_file():
        status = folder.read_result().status
        fix = "" if status == "finished" else f" Finish it with `pipeline resume {folder}`."
        raise UserError(f"{folder} has no model.safetensors; its status is {status}.{fix}")
    return folder.weights_file()


def rebuild(folder: RunFolder, config: Config, spec: str | None = None) -> nn.Module:
    """With the kept weights, or those that were best on an eval spec.

    Raises CodeChanged if today's code would make another function of the weights.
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
    """The torch export never stands in, because loading one can unpickle."""
    kept_weights(folder)
    if (status := folder.read_result().status) in ("running", "interrupted"):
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


def _onnx_file(folder: RunFolder, config: Config) -> Path | None:
    """One that result.json lists for the kept weights. Any other may hold older weights."""
    others = tuple(f"_{spec}" for spec in config.eval if folder.weights_file(spec).is_file())
    for name, paths in folder.read_result().exports.items():
        if name == config.export_name or not name.endswith(others):
            for key, path in paths.items():
                inside = _onnx_place(config, key)
                if inside and (file := folder.path / path / inside).is_file():
                    return file
    return None


def _onnx_place(config: Config, key: str) -> str | None:
    """An export that was added later is not in the config, and is keyed by its exporter's name."""
    name = config.exporter[key].name if key in config.exporter else key
    component = discover().components[ExporterSpec.kind].get(name or key)
    return cast(type[ExporterSpec], component.spec).onnx_file if component else None


class StandIn(nn.Module):
    """The bare network, out of an ONNX export: undoes the steps that the export put around it."""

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
