"""Trains a stack: several runs in one process. When one of them fails, the others go on."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO

from pipeline.core.errors import Interrupted, RunError, UserError
from pipeline.core.machine import is_out_of_memory
from pipeline.core.plugin.trainer import FitContext
from pipeline.core.processes import Signals
from pipeline.run.active import ActiveRun
from pipeline.run.job import RunJob, open_any
from pipeline.run.parts import threads
from pipeline.store import tracking
from pipeline.store.folder import LOG_FILE, RunFolder
from pipeline.store.result import Result

OUT_OF_MEMORY = (
    "Out of memory in a stack, so its trials go on one by one. "
    "Lower trainer.trials_per_stack to keep them together."
)


def train_together(jobs: Sequence[RunJob]) -> Iterator[tuple[RunJob, Result]]:
    """Starts or resumes each job, and yields it as it ends. Its failure is in its result.

    The jobs must share their trainer's `stack_key`. After a signal, all save and then it raises.
    When memory runs out it raises too, and leaves the jobs under way as interrupted.
    """
    with threads(jobs[0].config), Signals().handled() as signals, signals.held():
        members = [_Member(job, signals) for job in jobs]
        try:
            for member in members:
                signals.raise_if_received()
                member.open()
                if not member.context:
                    yield from member.close()
                _raise_if_out_of_memory(members)
            training = {member.context: member for member in members if member.context}
            trainer = jobs[0].config.trainer
            for context, ending in trainer.fit_together(list(training)) if training else ():
                yield from training.pop(context).close(ending)
                _raise_if_out_of_memory(members)
            if training:
                raise RunError(f"trainer={trainer.name} left this run unfinished.")
        except Exception as error:  # A trainer plugin's failure is that of every open run.
            for member in members:
                yield from member.close(error)
            _raise_if_out_of_memory(members)
        except BaseException as error:  # After a signal, each run still records how it ended.
            for member in members:
                list(member.close(error))
            raise
    signals.raise_if_received()


class _Member:
    def __init__(self, job: RunJob, signals: Signals) -> None:
        self.job, self._folder, self._signals = job, RunFolder(job.path), signals
        self.context: FitContext | None = None
        self.ran_out_of_memory = False
        self._run: ActiveRun | None = None
        self._is_open = False
        self._owning, self._fitting = ExitStack(), ExitStack()

    def open(self) -> None:
        self._is_open = True
        with self._logged(), ExitStack() as stack, self._interrupted_if_out_of_memory():
            parts = open_any(self.job, stack)
            if parts:
                log = stack.enter_context(self._open_log())
                run = ActiveRun(self._folder, parts, self._signals, self.job.pruner, log)
                stack.enter_context(run.recorded())
                if not parts.has_trained:
                    self.context = self._fitting.enter_context(run.fitting())
                self._run, self._owning = run, stack.pop_all()

    def close(self, error: BaseException | None = None) -> Iterator[tuple[RunJob, Result]]:
        if not self._is_open:
            return
        run, self._run, self.context, self._is_open = self._run, None, None, False
        if run:
            with self._logged(), self._owning, self._interrupted_if_out_of_memory():
                with self._fitting:
                    if error:
                        raise error
                run.score_and_export(self.job.export, plots=not self.job.is_trial)
        if self._folder.holds_run():
            yield self.job, self._folder.read_result()

    def _open_log(self) -> TextIO:
        self._folder.make()
        log = self._folder.inventory.add(self._folder.path / LOG_FILE)
        return log.open("a", 1, "utf-8", "backslashreplace")

    @contextmanager
    def _interrupted_if_out_of_memory(self) -> Iterator[None]:
        """Interrupts the run if memory runs out, so that its sweep can resume it by itself."""
        try:
            yield
        except Exception as error:  # Any kind of error may report a lack of memory.
            if not is_out_of_memory(error):
                raise
            self.ran_out_of_memory = True
            print(OUT_OF_MEMORY)
            raise Interrupted from error

    @contextmanager
    def _logged(self) -> Iterator[None]:
        """Records what the block prints or raises in this run's folder, so the stack goes on."""
        with self._open_log() as log, redirect_stdout(log), redirect_stderr(log):
            try:
                yield
            except KeyboardInterrupt:
                if not (self._signals.received or self.ran_out_of_memory):
                    raise
            except (Exception, SystemExit) as error:  # The user's code may raise anything.
                is_explained = isinstance(error, UserError | RunError)
                text = f"error: {error}" if is_explained else traceback.format_exc()
                config = self.job.config
                print(config.hide(text))
                if self._folder.record_failure(config, error):
                    tracking.update(self._folder, config.tracking, hide=config.hide)


def _raise_if_out_of_memory(members: Sequence[_Member]) -> None:
    if any(member.ran_out_of_memory for member in members):
        raise RunError(OUT_OF_MEMORY)
