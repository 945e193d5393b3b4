"""Runs the exporters. A file reaches its place only when it is whole and has been checked."""

import copy
import dataclasses
import os
import pickle
import shutil
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from torch import nn

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.export.verify import (
    Answering,
    differs_from_predict_loop,
    made_up_rows,
    to_tensor,
    verify,
)
from pipeline.components.models.adapt import serves_through_hooks
from pipeline.components.models.check import is_lightning_module
from pipeline.components.serving.check import find_route
from pipeline.components.serving.route import Served
from pipeline.core.config.defaults import DEFAULT_CHOICES
from pipeline.core.console import warn
from pipeline.core.errors import RunError, UserError
from pipeline.core.files import PARTIAL_SUFFIX
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Data, Schema
from pipeline.core.plugin.exporter import ExportContext, ExporterSpec
from pipeline.core.plugin.registry import discover
from pipeline.store.folder import RunFolder
from pipeline.store.inventory import Inventory
from pipeline.store.result import describe
from pipeline.store.tensors import read_sample
from pipeline.store.tracking.tracked import TrackedFolder

CHECKPOINT_EXPORTER = "lightning"
Writer = Callable[[ExporterSpec, ExportContext], Path]


def write_checked(spec: ExporterSpec, context: ExportContext) -> Path:
    """Writes one format under `context.path`, and compares its answers with the model's."""
    written = spec.export(context)
    if not (isinstance(written, Path | str) and _lies_in(Path(written), context.path)):
        raise RunError(
            f"its `export` must return a file or folder that it wrote under context.path, "
            f"and returned {written!r}."
        )
    reloaded = spec.reload(Path(written), context)
    if reloaded:
        verify(reloaded, context)
    return Path(written)


def write_exports(
    folder: RunFolder,
    config: Config,
    schema: Schema,
    model: nn.Module,
    name: str,
    write: Writer = write_checked,
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the written paths, relative to the run folder, and the errors, by exporter.

    A default format that cannot be right is skipped with a warning. The caller must own the folder.
    The model is moved to the CPU and put in eval mode. A user's LightningModule comes as `Served`.
    """
    paths: dict[str, str] = {}
    errors: dict[str, str] = {}
    skipped: dict[str, list[str]] = defaultdict(list)
    if not config.exporter:
        return paths, errors
    earlier = folder.read_result().exports.get(name, {}) if folder.holds_run() else {}
    specs = dict(config.exporter)
    has_checkpoint = any(spec.name == CHECKPOINT_EXPORTER for spec in specs.values())
    is_lightning = isinstance(model, Served) and model.is_lightning
    must_export = config.model.always_exports and not isinstance(model, Served)
    if is_lightning and not has_checkpoint and CHECKPOINT_EXPORTER not in earlier:
        component = discover().find(ExporterSpec.kind, CHECKPOINT_EXPORTER)
        specs[CHECKPOINT_EXPORTER] = component.spec(name=CHECKPOINT_EXPORTER)
    context = export_context(folder.exports / name, config, schema, model, _sample(folder, schema))
    for key, spec, own_context in _with_contexts(specs, context):
        taken = {folder.path / p: other for other, p in (earlier | paths).items() if other != key}
        try:
            written = _export(partial(write, spec), own_context, taken, folder.inventory)
            paths[key] = written.relative_to(folder.path).as_posix()
        except Exception as error:  # An exporter is a plugin, and runs the user's model.
            why = describe(error)
            if not must_export and _may_skip(config, key, error):
                skipped[why.partition("\n")[0]].append(key)
            elif isinstance(error, RunError | UserError):
                first = next((other for other, text in errors.items() if text == why), None)
                errors[key] = f"for the same reason as {first}." if first else why
            else:
                errors[key] = f"{why}\n{traceback.format_exc().rstrip()}"
    for why, keys in skipped.items():
        noun = "exports" if len(keys) > 1 else "export"
        warn(config.hide(f"skipped the default {noun} {', '.join(keys)}: {why}"))
    return paths, errors


def _sample(folder: RunFolder, schema: Schema) -> object:
    """Returns the run's sample rows. A copy from the registry has none, and gets made-up ones."""
    sample = read_sample(folder)
    if sample is None and TrackedFolder(folder.path).fetched_version():
        return made_up_rows(schema)
    return sample


def try_exports(config: Config, data: Data, model: nn.Module) -> None:
    """Raises UserError now, rather than after training, if a format that was asked for fails."""
    asked = {key: spec for key, spec in config.exporter.items() if _is_asked_for(config, key)}
    has_hooks = serves_through_hooks(config, data)
    if not asked or (config.model.always_exports and not has_hooks):
        return
    with tempfile.TemporaryDirectory() as scratch, isolated_randomness(config.seed):
        try:
            trial = copy.deepcopy(model)
        except (TypeError, RuntimeError, pickle.PicklingError):
            return  # The model that trains must not be touched, so the trial is skipped.
        is_lightning = is_lightning_module(trial)
        if (is_lightning or has_hooks) and any(spec.runs_model for spec in asked.values()):
            if is_lightning:
                config.trainer.prepare_model(trial, data.datamodule)
            trial = Served(trial, data.schema, find_route(trial, data), data.datamodule)
        context = export_context(Path(scratch), config, data.schema, trial, data.sample)
        for key, spec, own_context in _with_contexts(asked, context):
            try:
                spec.try_export(own_context)
            except RunError as error:
                raise UserError(f"exporter={key} would fail after training: {error}") from error


def _is_asked_for(config: Config, key: str) -> bool:
    if key not in config.exporter:
        return False
    is_chosen = "exporter" in config.origin.picked or config.picked(f"exporter.{key}")
    return is_chosen or key not in DEFAULT_CHOICES["exporter"]


def _may_skip(config: Config, key: str, error: Exception) -> bool:
    """Returns whether a default format failed because of the model, and not of a full disk."""
    is_about_model = not isinstance(error, OSError | MemoryError | UserError)
    return is_about_model and not _is_asked_for(config, key)


def _with_contexts(
    specs: dict[str, ExporterSpec], context: ExportContext
) -> Iterator[tuple[str, ExporterSpec, ExportContext]]:
    """Yields each exporter with the model that it takes: the bare module, or `Served`."""
    storing = running = context
    if isinstance(context.model, Served):
        served, problem = context.model, context.model.route.problem
        storing = dataclasses.replace(context, model=served.module)
        if not problem and any(spec.runs_model for spec in specs.values()):
            problem = differs_from_predict_loop(served, context.inputs, len(context.sample))
        is_bare = served.route.is_plain or problem
        running = dataclasses.replace(storing if is_bare else context, problem=problem)
    for key, spec in specs.items():
        yield key, spec, running if spec.runs_model else storing


def export_context(
    path: Path, config: Config, schema: Schema, model: nn.Module, sample: object
) -> ExportContext:
    model = model.cpu().float().eval()
    if sample is None:
        return ExportContext(path, config, schema, model, None)
    inputs = Answering(model, schema).normalise(to_tensor(schema, sample))
    return ExportContext(path, config, schema, model, sample, inputs)


def _export(
    write: Callable[[ExportContext], Path],
    context: ExportContext,
    taken: dict[Path, str],
    inventory: Inventory,
) -> Path:
    home = context.path
    with _staging(home) as (new, old):
        written = write(dataclasses.replace(context, path=new))
        entries = sorted(new.iterdir())
        for entry in entries:
            other = taken.get(home / entry.name)
            if other:
                raise RunError(f"exporter={other} has already written {entry.name}.")
        home.mkdir(exist_ok=True)
        for entry in entries:
            _flush(entry)
            inventory.move_in(entry, home / entry.name, displaced=old / entry.name)
        return home / written.resolve().relative_to(new.resolve())


@contextmanager
def _staging(home: Path) -> Iterator[tuple[Path, Path]]:
    """Yields folders for the new files and the displaced ones, and cleans up after a kill."""
    root = home.with_name(f".{home.name}{PARTIAL_SUFFIX}")
    new, old = root / "new", root / "old"

    def clear() -> None:
        for displaced in old.glob("*"):
            if not (home / displaced.name).exists():
                displaced.rename(home / displaced.name)
        with suppress(FileNotFoundError):
            shutil.rmtree(root)

    clear()
    new.mkdir(parents=True)
    old.mkdir()
    try:
        yield new, old
    finally:
        clear()


def _lies_in(path: Path, folder: Path) -> bool:
    return path.exists() and path.resolve().is_relative_to(folder.resolve())


def _flush(entry: Path) -> None:
    for path in filter(Path.is_file, [entry, *entry.rglob("*")]):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
