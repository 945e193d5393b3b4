"""Gets the `onnx` and `mlflow` formats ready in a second process, while a built-in model trains.

Most of an export's time goes into imports, and into tables that the libraries build once. The
process pays for those on a spare core, and later writes and checks the files. It only saves time:
if it fails, the run's own process writes the export itself.
"""

import dataclasses
import pickle
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from os import devnull
from pathlib import Path

import torch
from torch import nn

from pipeline.components.data.splits import form_of
from pipeline.components.export.specs import Mlflow, Onnx, Torch
from pipeline.components.export.torch_program import OPSET, quiet, trace
from pipeline.components.export.write import export_context, write_checked
from pipeline.components.tasks import task_of
from pipeline.core.compat.torch import onnx_operators
from pipeline.core.machine import (
    allowed_cores,
    hide_gpus,
    import_modules,
    importing,
    is_command,
    launched_ranks,
)
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Data
from pipeline.core.plugin.exporter import ExportContext, ExporterSpec
from pipeline.core.processes import Child, Connection, fork_is_safe

FORMATS = (Onnx, Mlflow)
"""The run writes the `torch` format itself, while it would otherwise wait for these."""
_ONNX_MODULES = (
    *("pipeline.components.export.onnx_graph", "onnxruntime", "onnxscript.optimizer"),
    "onnxscript.function_libs.torch_lib.ops",
)
PATIENCE_SECONDS = 300
"""After this long the process ends and frees its memory, since a few seconds no longer matter."""


class ExportsAhead:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._cleanup = ExitStack()
        self._shared: object = None
        """The `shared` of the context whose model the process has, which identifies that model."""

    def start(self, config: Config, data: Data, model: nn.Module) -> None:
        """Forks the process if that is safe and saves time. Give it only a small model."""
        # A user's code may do anything when it is called, so only ours runs an extra time.
        parts = (config.model, config.data, form_of(data.schema), task_of(data.schema))
        is_ours = all(type(part).__module__.startswith("pipeline.") for part in parts)
        is_ours = is_ours and config.model.always_exports and data.datamodule is None
        has_formats = any(type(spec) in FORMATS for spec in config.exporter.values())
        is_alone = config.trainer.rank_count() == launched_ranks()[1] == 1
        saves_time = is_command() and allowed_cores() > 1 and "onnxscript" not in sys.modules
        if is_ours and has_formats and is_alone and saves_time and fork_is_safe():
            import_modules(["torch._dynamo"])  # Both processes need it.
            with suppress(OSError):
                self.fork(config, data, model)

    def fork(self, config: Config, data: Data, model: nn.Module) -> None:
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        work = partial(_serve, Path(scratch), config, data, model)
        child = Child(work, Path(devnull), fork=True, beside_users_code=True)
        self._child = self._cleanup.enter_context(child)

    def convert(self, model: nn.Module) -> None:
        """Has the other process convert the trained model, while this one scores it."""
        if self._child:
            with suppress(OSError):  # `write` finds out that it has ended.
                self._child.connection.send_bytes(pickle.dumps((None, None, model)))

    def write(self, spec: ExporterSpec, context: ExportContext) -> Path:
        """Does what `write_checked` does, in the other process if it can."""
        if self._child and type(spec) is Torch:
            with importing():  # A small model's first trace is mostly imports.
                return write_checked(spec, context)
        if not self._child or type(spec) not in FORMATS:
            return write_checked(spec, context)
        is_known, self._shared = context.shared is self._shared, context.shared
        try:
            model = None if is_known else context.model
            # The connection's own pickler would move the tensors to shared memory.
            self._child.connection.send_bytes(pickle.dumps((spec, context.path, model)))
            return Path(self._child.connection.recv())
        except (OSError, EOFError):
            self.close()
        except BaseException:  # After Ctrl-C it must not go on writing while the caller cleans up.
            self.close()
            raise
        shutil.rmtree(context.path)
        context.path.mkdir()
        return write_checked(spec, context)

    def close(self) -> None:
        self._child = None
        self._cleanup.close()


def _serve(scratch: Path, config: Config, data: Data, model: nn.Module, run: Connection) -> None:
    """Warms up, and then answers each request to write with the path. Any error ends it."""
    torch.set_num_threads(1)  # OpenMP's other threads did not survive the fork.
    hide_gpus()
    context_of = partial(export_context, scratch, config, data.schema, sample=data.sample)
    context = context_of(model)
    with importing():
        _warm_up(context, run)
        shutil.rmtree(scratch)
        while run.poll(PATIENCE_SECONDS):
            spec, path, trained = pickle.loads(run.recv_bytes())
            if trained is not None and not (spec and _are_equal(trained, context.model)):
                context = context_of(trained)
            if spec:
                run.send(write_checked(spec, dataclasses.replace(context, path=path)))
            else:
                from pipeline.components.export import onnx_graph

                onnx_graph.convert(context)


def _are_equal(first: nn.Module, second: nn.Module) -> bool:
    """Returns whether two models of one run have the same weights and buffers."""
    pairs = zip(
        *([*model.parameters(), *model.buffers()] for model in (first, second)), strict=True
    )
    return all(torch.equal(one, other) for one, other in pairs)


def _warm_up(untrained: ExportContext, run: Connection) -> None:
    """Does the parts of an export that are slow only the first time."""
    # A later release may have moved a module, and then the export itself imports it.
    with suppress(ImportError), quiet():
        import_modules(_ONNX_MODULES)
        onnx_operators(OPSET)
    if Mlflow in map(type, untrained.config.exporter.values()):
        from pipeline.components.export import mlflow_model

        mlflow_model.warm_up(untrained.path / "mlflow")
    if not run.poll():
        trace(untrained)
