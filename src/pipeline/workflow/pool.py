"""Starts the processes of a workflow's stages, here or through a launcher, and shows their logs."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple

from pipeline.core import processes
from pipeline.core.config.references import map_text
from pipeline.core.console import say
from pipeline.core.errors import Interrupted, RunError, UserError
from pipeline.core.machine import allowed_cores, import_modules
from pipeline.core.processes import Child, Connection, Signals
from pipeline.store.inventory import Inventory
from pipeline.sweep.launchers.hydra import new_lease, recall_jobs
from pipeline.sweep.launchers.single import SingleLauncher
from pipeline.sweep.preload import LATE_IMPORTS, Portable
from pipeline.sweep.task import Concealer
from pipeline.workflow.action import Action, naming
from pipeline.workflow.job import Ending, Job

WAIT_SECONDS = 0.1


class _Running(NamedTuple):
    label: str
    log: IO[str]
    is_launched: bool


class Pool:
    def __init__(self, launcher: Sequence[str], actions: Sequence[Action]) -> None:
        """Raises UserError for a mistake in the launcher's overrides, or in a stage's own."""
        self._size = SingleLauncher(launcher).capacity if launcher else allowed_cores()
        for action in actions:
            if action.launcher != list(launcher):
                with naming(action.stage):
                    SingleLauncher(action.launcher)
        self._running: dict[Child, _Running] = {}

    @contextlib.contextmanager
    def opened(self, folder: Path, signals: Signals) -> Iterator[None]:
        """Stops every stage on leaving, and lets each save first."""
        recall_jobs(folder)
        self._folder, self._signals, self._lease = folder, signals, new_lease(folder).absolute()
        self._lease.touch()
        try:
            yield
        finally:
            try:
                self._lease.unlink(missing_ok=True)
                for child in self._running:
                    child.stop()
                if self._running:
                    say("Saving the stages that are under way. Ctrl-C again stops them at once.")
                while self._running:
                    self.poll()
            finally:
                for child, running in self._running.items():
                    child.close()
                    running.log.close()

    def is_busy(self) -> bool:
        return bool(self._running)

    def has_room(self) -> bool:
        return len(self._running) < self._size

    def start(self, action: Action, job: Job) -> None:
        log = Inventory(self._folder).add(
            self._folder.absolute() / f"{action.stage.folder_name}.log"
        )
        log.touch()
        output = log.open(encoding="utf-8", errors="replace")
        output.seek(0, os.SEEK_END)
        is_launched = bool(action.launcher) and not action.launches_trials
        is_launched = is_launched and not SingleLauncher(action.launcher).is_local
        if action.needs_torch and not is_launched:
            import_modules(LATE_IMPORTS)  # Each fork would otherwise take seconds to import them.
        # A signal in between would leave a process that is never stopped.
        with self._signals.held():
            if is_launched:
                launch = _Launch(job, action.launcher, action.variables, log, self._lease)
                child = Child(launch, log, fork=False)
            elif action.needs_torch:
                child = Child(Portable(job), log)
            else:
                # In a fresh interpreter, only what the function imports counts as its input.
                child = Child(job, log, fork=False)
            self._running[child] = _Running(action.stage.label, output, is_launched)
        self._signals.raise_if_received()

    def poll(self) -> list[tuple[str, Ending]]:
        """Waits a moment, shows what the stages have printed, and returns those that have ended."""
        if self._running:
            processes.wait(self._running, WAIT_SECONDS)
        ended = []
        for child, running in list(self._running.items()):
            ending = _ending_of(child)
            for line in running.log.readlines():
                say(f"  {running.label} | {line.rstrip()}")
            if ending:
                child.close()
                self._running.pop(child).log.close()
                ended.append((running.label, ending))
        return ended


def _ending_of(child: Child) -> Ending | None:
    """Returns None while the process runs. It must exit by itself, to flush its files."""
    if child.is_alive():
        return None
    with contextlib.suppress(EOFError, OSError):
        if child.connection.poll():
            ending: Ending = child.connection.recv()
            return ending
    return Ending(error=child.error())


def _for_launcher(job: Job, change: Callable[[str], str]) -> Job:
    """Returns the job as it runs on a node, with `change` applied to each text of its settings."""
    request, stage = job.request, job.request.stage
    settings = [stage.words, stage.arguments, list(request.tracking)]
    words, arguments, tracking = map_text(settings, lambda _, text: change(text))
    stage = replace(stage, words=words, arguments=arguments)
    local = replace(request, stage=stage, tracking=tracking, launcher=["hydra/launcher=local"])
    return replace(job, request=local)


@dataclass(frozen=True)
class _Launch:
    """Hands a job to a launcher and waits for it, in a process on this machine."""

    job: Job
    launcher: Sequence[str]
    variables: Sequence[str]
    log: Path
    lease: Path

    def __call__(self, connection: Connection) -> None:
        concealer = Concealer()
        work = _Launched(_for_launcher(self.job, concealer.conceal), self.log, self.lease)
        uses_gpu = self.job.request.stage.kind == "train"
        try:
            with Signals().handled():
                launcher = SingleLauncher(self.launcher)
                ending = launcher.call(work, self.lease, concealer, self.variables, uses_gpu)
        except (UserError, RunError) as error:
            ending = Ending(error=error)
        connection.send(ending)


@dataclass(frozen=True)
class _Launched:
    """Is called by the launcher, perhaps on another machine. It holds no secret."""

    job: Job
    log: Path
    lease: Path
    """The stage saves and stops when this file is gone."""

    def __call__(self) -> Ending:
        job = _for_launcher(self.job, Concealer.from_environment().reveal)
        if not self.lease.exists():
            return Ending(error=Interrupted())
        with Child(job, self.log, fork=False) as child:
            is_stopping = False
            while (ending := _ending_of(child)) is None:
                if not (is_stopping or self.lease.exists()):
                    is_stopping = True
                    child.stop()
                processes.wait([child])
        return ending
