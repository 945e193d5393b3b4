"""Runs one stage in a process of its own, here or on a cluster, and records what it was made from.

The process holds a lock on the stage's key. Another that needs the same stage waits for it, and
then finds the result.
"""

import itertools
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from pipeline.core.config.references import texts
from pipeline.core.console import say, warn
from pipeline.core.credentials import hide_secrets
from pipeline.core.errors import RunError, UserError
from pipeline.core.machine import tune_process
from pipeline.core.plugin import imports
from pipeline.core.plugin.registry import forget_plugins, project_on_path
from pipeline.core.processes import Connection, Signals
from pipeline.store import trace
from pipeline.store.inventory import Inventory
from pipeline.store.result import describe
from pipeline.store.trace import EDITED, Trace
from pipeline.store.workflow import SHARED, StageRecord, attempts, attempts_in
from pipeline.workflow.action import Action, Request, action_for
from pipeline.workflow.cache import find_result
from pipeline.workflow.inputs import Seen, traced_inputs, written_names
from pipeline.workflow.stage import CALL
from pipeline.workflow.states import Stamps, States, files_at, path_name, stamps_at


class Ending(NamedTuple):
    """How a job ended."""

    record: str | None = None
    """The file of the stage's record, if it has a result."""
    was_reused: bool = False
    error: BaseException | None = None


@dataclass(frozen=True)
class Job:
    request: Request
    project: Path
    workflow: Path
    """The workflow's folder, from the project."""
    is_forced: bool
    upstream_outputs: dict[str, str]
    """The states in which the stage must leave the results that it reads."""
    environment: str
    """The state of all of the command's environment variables."""

    def __call__(self, connection: Connection) -> None:
        """Is the work of a `Child`, and sends its parent an `Ending`."""
        tune_process()
        os.chdir(self.project)
        forget_project_code()
        try:
            with Signals().handled(), project_on_path():
                ending = self._perform()
        except (UserError, RunError) as error:
            # A subclass may take other arguments, and then could not be unpickled.
            kind = next(k for k in type(error).__mro__ if k.__module__ == UserError.__module__)
            ending = Ending(error=kind(self._hide(str(error))))
        except (Exception, SystemExit) as error:  # A stage runs the user's code.
            print(self._hide(traceback.format_exc()), end="", flush=True)
            ending = Ending(error=RunError(self._hide(describe(error))))
        connection.send(ending)

    def _perform(self) -> Ending:
        states = States(environment=self.environment)
        # The trace begins before it has a file, since plugins may read as they are imported.
        ignored = _prefixes([*self.request.paths.values(), SHARED])
        Trace(Path(os.devnull), self.project, ignored, self.environment).follow()
        action = action_for(self.request, states)
        key, settings, paths = action.identify()
        with locked(key, "Another process is computing this stage. Waiting for it."):
            found = None if self.is_forced else find_result(key, states)
            if found:
                return Ending(str(found.file), was_reused=True)
            began_ns = time.time_ns()
            stamps = {path: stamps_at(path) for path in paths}
            named = states.of_all(["python", *map(path_name, paths)])
            record = self._unfinished(action, key, paths, named) or self._new_record(key, settings)
            folder = Path(record.folder)
            record.start()
            # It is not yet known which packages it will use, and one may be upgraded meanwhile.
            packages = [f"package {name}" for name in states.distributions]
            record.inputs = named | states.of_all(packages)
            record.save()
            try:
                self._run(action, record, stamps)
                record.end()
            except BaseException as error:  # The record must say how it ended, whatever the cause.
                record.fail(error, self._hide)
                raise
            finally:
                trace.end_trace()
                record.seconds += (time.time_ns() - began_ns) / 1e9
                if not action.can_resume and folder.is_dir():  # Any program may have written here.
                    Inventory(folder.parent).adopt([folder, *folder.rglob("*")])
                record.save()
            Inventory(self.project / folder.parent).discard(_trace_file(record))
        return Ending(str(record.file))

    def _new_record(self, key: str, settings: dict[str, Any]) -> StageRecord:
        stage = self.request.stage
        with locked(self.workflow.name):
            taken = {Path(attempt.folder) for attempt in attempts_in(self.workflow)}
            first = self.workflow / stage.folder_name
            later = (first.with_name(f"{first.name}.try{count}") for count in itertools.count(2))
            folders = itertools.chain([first], later)
            folder = next(f for f in folders if f not in taken and not os.path.lexists(f))
            record = StageRecord(
                name=stage.name,
                kind=stage.kind,
                key=key,
                folder=folder.as_posix(),
                is_forced=self.is_forced,
                settings=settings,
                upstream=dict(self.request.upstream),
                started_at=time.time(),
            )
            record.save()
        return record

    def _unfinished(
        self, action: Action, key: str, paths: list[str], named: dict[str, str]
    ) -> StageRecord | None:
        """Returns an attempt that can go on, because all that it has read is still the same."""
        for attempt in attempts(key) if action.can_resume else ():
            was_cut = attempt.failure_kind != "error"
            is_wanted = not self.is_forced or (attempt.is_forced and was_cut)
            has_same_files = named.items() <= attempt.inputs.items()
            if attempt.status == "finished" or not (is_wanted and has_same_files):
                continue
            if attempt.upstream != self.request.upstream or not action.can_continue(attempt):
                continue
            traced = Trace(_trace_file(attempt), self.project)
            seen = traced.read()
            inputs = _inputs(action, attempt, seen)
            # What the settings name is known by its content, so it may have been touched.
            known = {path_name(file) for path in paths for file in files_at(path)}
            if not action.states.changed({n: s for n, s in inputs.items() if n not in known}):
                traced.file.write_bytes(b"")
                for (kind, name), state in seen.items():
                    is_file = kind in ("read", "opened", "code", "config")
                    traced.append(kind, name, trace.stamp(name) if is_file else state)
                return attempt
        return None

    def _run(self, action: Action, record: StageRecord, stamps: dict[str, Stamps]) -> None:
        folder, states = Path(record.folder), action.states
        early = trace.current_trace()
        assert early
        file = Inventory(folder.parent).add(_trace_file(record))
        own = _prefixes([folder] if action.can_resume else [])
        traced = replace(early, file=file, ignored=early.ignored + own)
        if not action.can_resume:
            folder.mkdir()
        search_path = list(sys.path)
        traced.follow()
        product = action.run(folder)
        trace.end_trace()
        sys.path[:] = search_path  # The next command looks modules up without the stage's changes.
        seen = traced.read()
        named = _named_inputs(action, record, stamps, seen)
        record.named = [name.partition(" ")[2] for name in named]
        record.inputs = _inputs(action, record, seen) | named
        if not _has_key(action, record.key):
            record.inputs["settings"] = EDITED
        for name in states.changed(self.upstream_outputs):
            record.inputs = {}  # No later attempt may go on from this one.
            raise RunError(
                f"{name.partition(' ')[2]} changed while this stage read it. A stage must leave "
                "the results of other stages as they are."
            )
        edited = [name.split(" ", 1)[-1] for name, s in record.inputs.items() if s == EDITED]
        if edited:
            warn(f"{', '.join(edited[:3])} changed while the stage ran, so it will run again.")
        record.result, record.outputs = product.result, states.of_all(product.outputs)

    def _hide(self, text: str) -> str:
        """Keeps the values of the stage's environment variables out of an error's text."""
        stage = self.request.stage
        return hide_secrets(text, texts([stage.words, stage.arguments]).values())


def _prefixes(paths: list[Path | str]) -> tuple[str, ...]:
    return tuple(prefix for path in paths for prefix in trace.spellings(path))


def _inputs(action: Action, record: StageRecord, seen: Seen) -> dict[str, str]:
    folder, began_ns = Path(record.folder), int(record.started_at * 1e9)
    with_configs, with_listed = action.counts_config_files, action.stage.kind == CALL
    traced = traced_inputs(seen, action.states, folder, began_ns, with_configs, with_listed)
    for name in traced.keys() & record.inputs.keys():
        if name.startswith("package "):
            traced[name] = record.inputs[name]
    found = action.found_inputs(folder, written_names(seen))
    if not action.can_resume:  # A run's record has the very bytes, but a function's is a guess.
        found = {name: s for name, s in found.items() if s is None or name not in traced}
    return {name: state for name, state in (traced | found).items() if state is not None}


def _named_inputs(
    action: Action, record: StageRecord, stamps: dict[str, Stamps], seen: Seen
) -> dict[str, str]:
    """Returns the state of each path that the settings name. `stamps` are from before the run."""
    written, declared, named = written_names(seen), action.stage.files(), {}
    for path, before in stamps.items():
        name, after = path_name(path), stamps_at(path)
        changed = {path_name(file) for file, _ in set(before) ^ set(after)}
        is_data = path in declared or (action.can_resume and Path(path).is_dir())
        if not changed:
            named[name] = record.inputs[name]
        elif changed & written and not is_data:
            continue  # It is a log or the like. If the stage read it too, the trace has that.
        elif changed <= written and Path(path).is_dir():
            named[name] = action.states.of(name)  # Code may keep a cache beside its data.
        else:
            named[name] = EDITED
    return named


def _has_key(action: Action, key: str) -> bool:
    """Returns whether the stage's settings still resolve as they did when it began."""
    try:
        return not action.can_resume or action.identify()[0] == key
    except UserError:
        return False


def _trace_file(record: StageRecord) -> Path:
    return record.file.with_suffix(".trace").absolute()


def clear_unfinished(record: StageRecord) -> None:
    """Deletes what a stage wrote before it failed or was killed, unless it is still at work."""
    folder = Path(record.folder)
    inventory = Inventory(folder.parent)
    with suppress(Timeout), FileLock(SHARED / f"{record.key}.lock", timeout=0):
        seen = Trace(_trace_file(record), Path.cwd()).read()
        written = [Path(path) for kind, path in seen if kind == "wrote"]
        inventory.adopt(path for path in written if path.is_relative_to(folder.absolute()))
        for file in [*inventory.files(within=folder), _trace_file(record), record.file]:
            file.unlink(missing_ok=True)
        for inner in sorted([folder, *folder.rglob("*")], reverse=True):
            with suppress(OSError):  # It is a user's file, or holds one.
                inner.rmdir()
        inventory.forget_missing()


@contextmanager
def locked(name: str, waiting: str = "") -> Iterator[None]:
    """Holds a lock that all of the project's workflows share. It is freed if its holder dies."""
    lock = FileLock((SHARED / f"{name}.lock").absolute())
    try:
        lock.acquire(timeout=1)
    except Timeout:
        if waiting:
            say(waiting)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def forget_project_code() -> None:
    """Makes a forked process import the project's files as they are now."""
    project = Path.cwd()
    imports.forget(project, [source.path for source in imports.imported(project).values()])
    forget_plugins()
    sys.path_importer_cache.clear()
