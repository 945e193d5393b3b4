"""The owner of a run: the one process that creates its folder and sets its status."""

from __future__ import annotations

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from pipeline import tracking
from pipeline.config.settings import Config
from pipeline.console import say
from pipeline.plugin.hooks import RunContext
from pipeline.plugin.registry import discover
from pipeline.record.files import PARTIAL_SUFFIX, without_credentials, write_text
from pipeline.record.folder import RunFolder
from pipeline.record.result import Result
from pipeline.record.tensors import write_sample
from pipeline.run.parts import PRUNER
from pipeline.run.summary import show_end
from pipeline.training.selection import direction_of
from pipeline.training.signals import Signals

if TYPE_CHECKING:
    from pipeline.run.parts import Parts


@contextmanager
def create(folder: RunFolder, parts: Parts) -> Iterator[None]:
    """Writes a new run's first files, and owns its folder."""
    folder.require_vacant()
    folder.make()
    with folder.owned():
        folder.require_vacant()
        folder.write_schema(parts.data.schema)
        write_sample(folder, parts.data.sample)
        result = Result(
            objective_name=parts.config.objective,
            direction=direction_of(parts.config.objective, parts.config, parts.evaluators),
            started_at=time.time(),
            project=str(discover().project),
            overrides=list(parts.config.overrides),
            data_fingerprint=parts.data.fingerprint,
            data_source=parts.data.source,
        )
        folder.begin(parts.config, result)
        yield


@contextmanager
def owning(folder: RunFolder, config: Config) -> Iterator[Signals]:
    """Tracks the block, fires the run's hooks, and records how it ended."""
    hooks = discover().manager.hook
    folder.traceback_file.unlink(missing_ok=True)
    for leftover in [*folder.path.glob(".*"), *folder.checkpoints.glob(".*")]:
        if leftover.name.endswith(PARTIAL_SUFFIX) and leftover.is_file():
            leftover.unlink()

    def context() -> RunContext:
        return RunContext(folder.path, config, folder.read_result())

    with Signals().handled() as signals:
        try:
            with tracking.mirror(folder, config.tracking):
                try:
                    hooks.pipeline_run_started(context=context())
                    yield signals
                    signals.holding = True  # All is done; only the records are left to write.
                except BaseException as error:
                    signals.holding = True
                    _record_failure(folder, error)
                    raise
                else:
                    stopped = folder.read_result().stopped or {}
                    with folder.editing() as result:
                        result.end("pruned" if stopped.get("by") == PRUNER else "finished")
                finally:
                    hooks.pipeline_run_finished(context=context())
        except BaseException as error:
            if folder.read_result().status == "running":  # A signal while MLflow was opening.
                _record_failure(folder, error)
            _say_how_to_go_on(folder, config)
            raise
    show_end(folder, config)


def _record_failure(folder: RunFolder, error: BaseException) -> None:
    # The disk may be the very cause, and the first error is the one to show.
    with suppress(OSError):
        with folder.editing() as result:
            result.fail(error)
        if result.status == "failed" and not folder.traceback_file.exists():
            record_traceback(folder, error)


def record_traceback(folder: RunFolder, error: BaseException) -> None:
    text = "".join(traceback.format_exception(error))
    write_text(folder.traceback_file, without_credentials(text))


def _say_how_to_go_on(folder: RunFolder, config: Config) -> None:
    result = folder.read_result()
    if result.status == "interrupted":
        say(f"Interrupted, and saved at step {result.steps:,}. To go on: pipeline resume {folder}")
    elif result.metrics:
        show_end(folder, config)
