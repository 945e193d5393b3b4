"""A run while a process works on it: its first files, its training, its end and what it prints.

The runs of a stack share one process, so nothing here is global.
"""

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
from typing import Any, TextIO

import torch
from pluggy import HookCaller

from pipeline.components.data.input_files import list_inputs, watching_run
from pipeline.components.evaluation.specs import eval_fingerprints
from pipeline.components.models.seen_rows import write_row_splits
from pipeline.components.optim.specs import has_own_optimizer
from pipeline.components.trainers.lightning.kept import find_session
from pipeline.components.trainers.supervisor import RunSupervisor
from pipeline.core.console import say, short_path, show_table, warn
from pipeline.core.files import write_text
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.hooks import RunContext
from pipeline.core.plugin.monitor import Monitor, MonitorContext, MonitorSpec
from pipeline.core.plugin.registry import discover
from pipeline.core.plugin.trainer import FitContext
from pipeline.core.processes import Signals
from pipeline.run.parts import (
    LARGE_BYTES,
    RunParts,
    explaining_lack_of_memory,
    is_follower,
    is_small,
    weight_bytes,
)
from pipeline.run.scoring import keep_trained_outputs, score_and_export
from pipeline.store import tracking
from pipeline.store.code import changed_files, keep_code, update_code
from pipeline.store.folder import RunFolder
from pipeline.store.result import Result
from pipeline.store.tensors import write_sample

PRUNER = "pruner"


class _WrappedMonitor(MonitorSpec):
    """Calls each method of the monitor `of` inside the context manager that `enter` returns."""

    enter: Callable[[], AbstractContextManager[Any]]
    of: MonitorSpec

    def build(self, context: MonitorContext) -> Monitor:
        inner, outer = self._wrap(self.of.build)(context), Monitor()
        for name in [name for name in vars(Monitor) if not name.startswith("_")]:
            method = getattr(inner, name)
            if getattr(method, "__func__", None) is not getattr(Monitor, name):
                setattr(outer, name, self._wrap(method))
        return outer

    def _wrap(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with self.enter():
                return method(*arguments)

        return call


def _show_start(folder: RunFolder, parts: RunParts) -> None:
    config, data = parts.config, parts.data
    step, fork = parts.checkpoint["step"] if parts.checkpoint else 0, config.lineage.fork
    if fork and step == fork.step:
        say(f"fork   {folder}, from step {step:,} of {fork.path}")
        for change in fork.changes:
            say(f"       {change['key']}: {change['old']} -> {change['new']}")
        return
    if parts.checkpoint:
        say(f"Resuming {folder} from step {step:,}")
        return
    sizes = [f"{s.rows:,} {name}" for name, s in data.splits.items() if s.rows is not None]
    task = f"{data.schema.outputs} classes" if data.schema.labels else data.schema.task
    parameters = sum(parameter.numel() for parameter in parts.model.parameters())
    ranks = config.trainer.rank_count()
    device = config.trainer.device_type() + (f" x {ranks}" if ranks > 1 else "")
    facts = [data.source or config.data.name, task, sizes and f"rows: {', '.join(sizes)}"]
    say(f"run    {folder}")
    say(config.hide(f"data   {'; '.join(str(fact) for fact in facts if fact)}"))
    for note in data.notes:
        say(config.hide(f"       {note}"))
    say(f"model  {config.model.name}, {parameters:,} parameters, on {device}")
    if has_own_optimizer(parts.model) and not config.optimizer.from_model:
        say(f"       optimizer={config.optimizer.name} replaces its own configure_optimizers")
    for warning in data.warnings:
        warn(config.hide(warning))


def _show_end(folder: RunFolder, config: Config, briefly: bool = False) -> None:
    result = folder.read_result()
    reason = result.stopped["reason"].rstrip(".") if result.stopped else "done"
    steps = f"{result.steps:,} step{'s' * (result.steps != 1)}"
    say(f"\nTrained {steps} in {result.training_seconds:.1f} s: {reason}.")
    if briefly:  # The table would be a tenth of the time of a small trial in a stack.
        return
    if result.metrics:
        say(f"The weights of step {result.best_step or result.steps:,} are kept:\n")
        _show_scores(result)
    if result.keeps_parents_weights:
        say("warning: these are the parent's weights and scores. The fork found no better ones.")
    for warning in result.warnings:
        say(f"warning: {warning}")
    places = [("weights", short_path(folder.weights_file()))]
    for name, paths in result.exports.items():
        label = "" if name == config.export_name else f" ({name})"
        places += [(key + label, short_path(folder.path / path)) for key, path in paths.items()]
    places.append(("open", tracking.where(folder, config.tracking)))
    width = max(len(label) for label, _ in places)
    say("\n" + "\n".join(f"{label:<{width}}  {place}" for label, place in places))


def _show_scores(result: Result) -> None:
    """Prints a row for each eval spec, with its baselines' rows under it."""
    names = list(dict.fromkeys(name for scores in result.metrics.values() for name in scores))
    rows = []
    for spec, scores in result.metrics.items():
        rows.append([spec, *map(scores.get, names)])
        for name, baseline in result.baselines.items():
            theirs = baseline.get(spec, {}) | {"rows": None}
            if any(theirs.get(metric) is not None for metric in names):
                rows.append([f"  {name}", *map(theirs.get, names)])
    show_table(["", *names], rows)


@contextmanager
def new_folder(folder: RunFolder, parts: RunParts) -> Iterator[None]:
    """Writes a new run's first files, and holds the folder's lock during the block."""
    folder.require_vacant()
    folder.make()
    with folder.owned():
        folder.require_vacant()
        folder.discard_checkpoints()  # A fork may have been killed here before it began.
        folder.write_schema(parts.data.schema)
        write_sample(folder, parts.data.sample)
        write_row_splits(folder, parts.config, parts.data)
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
    """Where the monitors print, if the run shares its process with others."""
    _in_mlflow: Callable[[], AbstractContextManager[Any]] = nullcontext

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """Tracks the block in MLflow, calls the run's hooks, and records how the block ended.

        Only the process that holds the folder's lock may call this.
        """
        folder, config, hooks = self.folder, self.parts.config, discover().manager.hook
        folder.remove_leftovers()
        alone = self.log is None
        try:
            with tracking.mirror(folder, config.tracking, active=alone, hide=config.hide) as mirror:
                self._in_mlflow = nullcontext if alone else mirror.active
                try:
                    list_inputs(folder, self.parts.data.files_read)
                    self._call_hook(hooks.pipeline_run_started)
                    _show_start(folder, self.parts)
                    if self.parts.checkpoint:
                        self._show_changed_code()
                    yield
                    self._record_end(None)
                except BaseException as error:  # However the run ends, its record says so.
                    self._record_end(error)
                    raise
                finally:
                    self._call_hook(hooks.pipeline_run_finished)
        except BaseException as error:  # A signal may also come while MLflow is opening.
            if folder.read_result().status == "running":
                self._record_end(error)
            self._say_how_to_go_on()
            raise
        _show_end(folder, config, briefly=not alone)

    @contextmanager
    def supervised(self) -> Iterator[RunSupervisor]:
        parts = self.parts
        monitors = {**parts.config.monitor, **({PRUNER: self.pruner} if self.pruner else {})}
        if self.log:
            monitors = {name: self._isolated(spec) for name, spec in monitors.items()}
        supervisor = RunSupervisor(
            self.folder,
            parts.config,
            parts.data,
            parts.model,
            parts.evaluators,
            monitors,
            parts.checkpoint,
            self.signals,
            parts.random,
            self.log,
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
        if not is_follower(self.parts.config):
            keep_trained_outputs(self.folder, self.parts)
        self.signals.raise_if_received()

    def release_model(self) -> None:
        """Frees the model, its gradients and its optimizer's state before another is built."""
        if find_session(self.parts.model):  # A user's module is tested as the object that trained.
            self.parts.checkpoint = None
            return
        is_large = weight_bytes(self.parts.model) > LARGE_BYTES
        self.parts.model, self.parts.checkpoint = torch.nn.Module(), None
        if is_large:
            gc.collect()  # Trainers hold the model in reference cycles.

    def score_and_export(self, export: bool = True, plots: bool = True) -> None:
        with watching_run(self.folder, self.parts.config.data):
            score_and_export(self.folder, self.parts, export, plots)

    @contextmanager
    def _in_own_run(self) -> Iterator[None]:
        """Gives a plugin this run's random state and MLflow run, and not another in the stack."""
        with self.parts.random, self._in_mlflow():
            yield

    def _isolated(self, spec: MonitorSpec) -> MonitorSpec:
        if not type(spec).__module__.startswith("pipeline."):  # Built-ins use no global state.
            spec = _WrappedMonitor(enter=self._in_own_run, of=spec)
        to_log = redirect_stdout(self.log)  # It is entered at every step, and can be reused.
        return _WrappedMonitor(enter=lambda: to_log, of=spec)

    def _call_hook(self, hook: HookCaller) -> None:
        if hook.get_hookimpls():
            context = RunContext(self.folder.path, self.parts.config, self.folder.read_result())
            with self._in_own_run():
                hook(context=context)

    def _show_changed_code(self) -> None:
        changed = changed_files(self.folder, self.folder.read_result().used_code)
        if changed:
            say(f"{', '.join(changed)} changed since the last save. It goes on with the new code.")

    def _record_end(self, error: BaseException | None) -> None:
        self.signals.holding = True  # A signal must not interrupt these last writes.
        if error is None:
            with self.folder.editing() as result:
                keep_code(self.folder, self.parts.config, result)
                result.end("pruned" if (result.stopped or {}).get("by") == PRUNER else "finished")
            return
        # If the disk is full these writes fail too, and the user should see the first error.
        with suppress(OSError):
            if self.parts.undo and self.parts.undo():
                return
            with self.folder.editing() as result:
                result.fail(error, self.parts.config.hide)
            if not self.parts.checkpoint:  # A resume records its code when it saves.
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
            _show_end(self.folder, self.parts.config)
