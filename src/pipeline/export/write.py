"""Runs the exporters. A file reaches its place only when it is whole and has been checked."""

import copy
import dataclasses
import os
import pickle
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import nn

from pipeline.data.randomness import isolated_randomness
from pipeline.errors import RunError, UserError
from pipeline.export.answers import Answering, to_tensor
from pipeline.export.verify import verify
from pipeline.plugin.config import Config
from pipeline.plugin.data import Data
from pipeline.plugin.exporter import ExportContext, ExporterSpec
from pipeline.plugin.schema import Schema
from pipeline.record.files import PARTIAL_SUFFIX
from pipeline.record.folder import RunFolder
from pipeline.record.tensors import read_sample


def write_exports(
    folder: RunFolder, config: Config, schema: Schema, model: nn.Module, name: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns paths within the run folder, and the text of each failure, both by exporter.

    The caller owns the folder. The model is moved to the CPU and put in eval mode.
    """
    paths: dict[str, str] = {}
    errors: dict[str, str] = {}
    if not config.exporter:
        return paths, errors
    home = folder.exports / name
    context = export_context(home, config, schema, model, read_sample(folder))
    earlier = folder.read_result().exports.get(name, {}) if folder.holds_run() else {}
    for key, spec in config.exporter.items():
        taken = {folder.path / p: other for other, p in (earlier | paths).items() if other != key}
        try:
            paths[key] = _export(spec, context, taken).relative_to(folder.path).as_posix()
        except (RunError, UserError) as error:
            first = next((other for other, text in errors.items() if text == str(error)), None)
            errors[key] = f"for the same reason as {first}." if first else str(error)
        except Exception as error:
            trace = traceback.format_exc().rstrip()
            errors[key] = f"{type(error).__name__}: {error}\n{trace}"
    return paths, errors


def try_exports(config: Config, data: Data, model: nn.Module) -> None:
    """Raises UserError now, rather than after training, if the model cannot be exported."""
    if not config.exporter or config.model.always_exports:
        return
    with tempfile.TemporaryDirectory() as scratch, isolated_randomness(config.seed):
        try:
            trial = copy.deepcopy(model)
        except (TypeError, RuntimeError, pickle.PicklingError):
            return  # A trial must not touch the model that trains, so the export itself will tell.
        context = export_context(Path(scratch), config, data.schema, trial, data.sample)
        for key, spec in config.exporter.items():
            try:
                spec.try_export(context)
            except RunError as error:
                raise UserError(f"exporter={key} would fail after training: {error}") from error


def export_context(
    path: Path, config: Config, schema: Schema, model: nn.Module, sample: object
) -> ExportContext:
    model = model.cpu().float().eval()
    if sample is None:
        return ExportContext(path, config, schema, model, None)
    inputs = Answering(model, schema).normalise(to_tensor(schema, sample))
    return ExportContext(path, config, schema, model, sample, inputs)


def _export(spec: ExporterSpec, context: ExportContext, taken: dict[Path, str]) -> Path:
    home = context.path
    with _staging(home) as (new, old):
        context = dataclasses.replace(context, path=new)
        written = spec.export(context)
        if not (isinstance(written, Path | str) and _lies_in(Path(written), new)):
            raise RunError(
                f"its `export` must return a file or folder that it wrote under context.path, "
                f"and returned {written!r}."
            )
        if reloaded := spec.reload(Path(written), context):
            verify(reloaded, context)
        entries = sorted(new.iterdir())
        for entry in entries:
            if other := taken.get(home / entry.name):
                raise RunError(f"exporter={other} has already written {entry.name}.")
        home.mkdir(exist_ok=True)
        for entry in entries:
            _flush(entry)
            # A file replaces another in one step; a folder must make way first.
            if (home / entry.name).exists() and (entry.is_dir() or (home / entry.name).is_dir()):
                (home / entry.name).rename(old / entry.name)
            entry.replace(home / entry.name)
        return home / Path(written).resolve().relative_to(new.resolve())


@contextmanager
def _staging(home: Path) -> Iterator[tuple[Path, Path]]:
    """Folders for the new files and for those they displace. Mends what a kill left behind."""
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
