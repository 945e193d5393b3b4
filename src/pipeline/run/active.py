"""A run while a process works on it. Several can live in one process."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    closing,
    contextmanager,
    nullcontext,
    redirect_stdout,
    suppress,
)
from dataclasses import dataclass
from typing import Any, Self, TextIO

import torch
from pluggy import HookCaller

from pipeline import tracking
from pipeline.console import say
from pipeline.data.input_files import list_inputs, watching_run
from pipeline.evaluation.fingerprints import eval_fingerprints
from pipeline.lightning.kept import find_session
from pipeline.models.seen_rows import write_row_splits
from pipeline.monitors.within import Within
from pipeline.plugin.hooks import RunContext
from pipeline.plugin.monitor import MonitorSpec
from pipeline.plugin.registry import discover
from pipeline.plugin.trainer import FitContext
from pipeline.record.code import changed_files, keep_code, update_code
from pipeline.record.files import write_text
from pipeline.record.folder import RunFolder
from pipeline.record.result import Result
from pipeline.record.tensors import write_sample
from pipeline.run.memory import LARGE_BYTES, explaining_lack_of_memory, weight_bytes
from pipeline.run.parts import RunParts, is_small
from pipeline.run.scoring import score_and_export
from pipeline.run.summary import show_end, show_start
from pipeline.training.signals import Signals
from pipeline.training.supervisor import RunSupervisor

PRUNER = "pruner"


@contextmanager
def new_folder(folder: RunFolder, parts: RunParts) -> Iterator[None]:
    """Writes a new run's first files, and owns its folder."""
    folder.require_vacant()
    folder.make()
    with folder.owned():
        folder.require_vacant()
        folder.write_schema(parts.data.schema)
        write_sample(folder, parts.data.sample)
        write_row_splits(folder, parts.data)
        result = Result(
            direction=parts.direction,
            project=str(discover().project),
            data_fingerprint=parts.data.fingerprint,
            data_source=parts.data.source,
            eval_fingerprints=eval_fingerprints(parts.config),
            parent=parts.config.lineage.parent,
            split_version=parts.config.lineage.split_version,
        )
        keep_code(folder, parts.config, result)
        folder.begin(parts.config, result)
        yield


@dataclass
class ActiveRun:
    folder: RunFolder
    parts: RunParts
    signals: Signals
    pruner: MonitorSpec | None = None
    log: TextIO | None = None
    """For a run that shares its process: where its monitors print."""
    _in_mlflow: Callable[[], AbstractContextManager[Any]] = nullcontext

    @classmethod
    @contextmanager
    def create(cls, folder: RunFolder, parts: RunParts, signals: Signals) -> Iterator[Self]:
        run = cls(folder, parts, signals)
        with new_folder(folder, parts), run.recorded():
            yield run

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """Tracks the block, fires the run's hooks, and records how it ended. For the owner."""
        folder, config, hooks = self.folder, self.parts.config, discover().manager.hook
        folder.remove_leftovers()
        alone = self.log is None
        try:
            with tracking.mirror(folder, config.tracking, active=alone, hide=config.hide) as mirror:
                self._in_mlflow = nullcontext if alone else mirror.active
                try:
                    list_inputs(folder, self.parts.data.files_read)
                    self._fire(hooks.pipeline_run_started)
                    show_start(folder, self.parts)
                    if self.parts.checkpoint:
                        self._name_mended_code()
                    yield
                    self._record_end(None)
                except BaseException as error:
                    self._record_end(error)
                    raise
                finally:
                    self._fire(hooks.pipeline_run_finished)
        except BaseException as error:
            if folder.read_result().status == "running":  # A signal while MLflow was opening.
                self._record_end(error)
            self._say_how_to_go_on()
            raise
        show_end(folder, config, briefly=not alone)

    @contextmanager
    def supervised(self) -> Iterator[RunSupervisor]:
        parts = self.parts
        monitors = {**parts.config.monitor, **({PRUNER: self.pruner} if self.pruner else {})}
        if self.log:
            monitors = {name: self._kept_apart(spec) for name, spec in monitors.items()}
        supervisor = RunSupervisor(
            self.folder,
            parts.config,
            parts.model,
            parts.evaluators,
            monitors,
            parts.checkpoint,
            self.signals,
            parts.random,
        )
        with closing(supervisor), self.signals.held():
            yield supervisor
            with parts.random:
                supervisor.finish()

    @contextmanager
    def fitting(self) -> Iterator[FitContext]:
        parts = self.parts
        if parts.config.trainer.threads is None and is_small(parts):
            torch.set_num_threads(1)
        with watching_run(self.folder, parts.config.data), self.supervised() as supervisor:
            yield FitContext(
                self.folder.path,
                parts.config,
                parts.data,
                parts.model,
                supervisor,
                parts.evaluators,
            )

    def fit(self) -> None:
        with (
            self.folder.inventory.recording(),  # A rank's process does not own the folder.
            self.parts.random,
            explaining_lack_of_memory(self.parts.model),
            self.fitting() as context,
        ):
            try:
                context.config.trainer.fit(context)
            except (RuntimeError, SystemExit):
                # Slurm signals every process of a job, and a loader then loses its workers.
                self.signals.raise_if_received()
                raise
        self.signals.raise_if_received()

    def release_model(self) -> None:
        """Frees it, its gradients and its optimizer's state, before another is built."""
        if find_session(self.parts.model):  # A user's module is tested as the object that trained.
            self.parts.checkpoint = None
            return
        is_large = weight_bytes(self.parts.model) > LARGE_BYTES
        self.parts.model, self.parts.checkpoint = torch.nn.Module(), None
        if is_large:
            gc.collect()  # Trainers hold it in cycles.

    def score_and_export(self, export: bool = True, plots: bool = True) -> None:
        with watching_run(self.folder, self.parts.config.data):
            score_and_export(self.folder, self.parts, export, plots)

    @contextmanager
    def _as_own(self) -> Iterator[None]:
        """A plugin's random draws and its calls of MLflow are this run's, and not a neighbour's."""
        with self.parts.random, self._in_mlflow():
            yield

    def _kept_apart(self, spec: MonitorSpec) -> MonitorSpec:
        if not type(spec).__module__.startswith("pipeline."):  # Ours touch nothing global.
            spec = Within(enter=self._as_own, of=spec)
        return Within(enter=lambda: redirect_stdout(self.log), of=spec)

    def _fire(self, hook: HookCaller) -> None:
        if hook.get_hookimpls():
            context = RunContext(self.folder.path, self.parts.config, self.folder.read_result())
            with self._as_own():
                hook(context=context)

    def _name_mended_code(self) -> None:
        changed = changed_files(self.folder, self.folder.read_result().used_code)
        if changed:
            say(f"{', '.join(changed)} changed since the last save. It goes on with the new code.")

    def _record_end(self, error: BaseException | None) -> None:
        self.signals.holding = True  # Only the records are left to write.
        if error is None:
            with self.folder.editing() as result:
                keep_code(self.folder, self.parts.config, result)
                result.end("pruned" if (result.stopped or {}).get("by") == PRUNER else "finished")
            return
        # The disk may be the very cause, and the first error is the one to show.
        with suppress(OSError):
            if self.parts.undo and self.parts.undo():
                return
            with self.folder.editing() as result:
                result.fail(error, self.parts.config.hide)
            if not self.parts.checkpoint:  # A resume's code counts only once it has saved.
                update_code(self.folder, self.parts.config)
            is_taken = self.folder.inventory.is_foreign(self.folder.traceback_file)
            if result.status == "failed" and not is_taken:
                text = "".join(traceback.format_exception(error))
                write_text(self.folder.traceback_file, self.parts.config.hide(text))

    def _say_how_to_go_on(self) -> None:
        result = self.folder.read_result()
        if result.status == "interrupted":
            say(
                f"Interrupted, and saved at step {result.steps:,}. "
                f"To go on: pipeline resume {self.folder}"
            )
        elif result.is_complete and self.parts.undo:
            say(f"The resume saved nothing, so {self.folder} stays {result.status}, as it was.")
        elif result.metrics and not self.parts.undo:
            show_end(self.folder, self.parts.config)
