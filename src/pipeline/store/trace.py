"""Notes what the processes of a workflow's stage read, list, write and import.

An audit hook appends each path to one file when it is first seen, with its size and dates. Forks
inherit the hook, trials in other processes join the trace, and a kill loses nothing. The
environment variables that the user's code reads are noted there too, as digests.
"""

# The hook runs for every file that is opened, so this module works on text.
# ruff: noqa: PTH100, PTH113, PTH116, PTH118, PTH119, PTH208

import hashlib
import itertools
import json
import os
import re
import shlex
import shutil
import stat
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Literal

from pipeline.core.files import PARTIAL_SUFFIX
from pipeline.core.plugin.imports import drop_unchecked_bytecode, reachable_files
from pipeline.store.file_events import FileEvents
from pipeline.store.locate import RUNS

Kind = Literal["read", "opened", "wrote", "listed", "config", "code", "package", "input"]
"""Compiled code `opened` a file, and Hydra read a `config`. A `package` is the top-level name of an
installed module. An `input` has the name that it gets in the record, such as `variable HOME`."""
Note = tuple[Kind, str, str]
ALL_PACKAGES, ALL_VARIABLES = "packages", "environment"
ABSENT = "absent"
EDITED = "edited"
"""Stands for the state of a file that changed while it was in use, and equals no later state."""
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_SYSTEM = ("/proc/", "/sys/", "/dev/fd/", "/etc/", "/usr/share/", _STDLIB)
_OWN_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_IMPORTERS = ("importlib._bootstrap", "importlib.metadata", "_frozen_importlib", "linecache")
_COMPOSERS = ("pipeline.core.config.", "hydra._internal.")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_EVENTS = frozenset(
    {"open", "exec", "import", "os.listdir", "os.scandir", "os.rename", "os.system"}
    | {"subprocess.Popen", "sqlite3.connect"}
)
# The environment is read on behalf of whoever called these modules, as in os.path.expandvars.
_VARIABLE_READERS = (__name__, "os", "collections.abc", "_collections_abc", "posixpath", "ntpath")
_VARIABLE_IN_SOURCE = re.compile(
    rb"""(?:environ\[|environ\.\w+\(|getenv\()\s*["'](\w+)|["'](\w+)["'] (?:not )?in \S*environ"""
)
_SHELL_VARIABLES = ("_", "PWD", "OLDPWD", "SHLVL")
_SQLITE_SUFFIXES = ("-wal", "-shm", "-journal")
_PROCESS_BEGAN_NS = time.time_ns() - time.process_time_ns()


def stamp(path: str) -> str:
    """Returns a text that changes with any write to the file. No program can set ctime back."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ABSENT
    if not stat.S_ISREG(status.st_mode):
        return "no file"
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def changed_at_ns(stamp: str) -> int:
    return int(stamp.split()[-1]) if stamp[0].isdigit() else 0


def stamp_unless_newer(path: str, began_ns: int) -> str:
    """Returns the stamp of a file that was read at an unknown time after `began_ns`."""
    state = stamp(path)
    return state if changed_at_ns(state) < began_ns else EDITED


def variable_state(name: str, variables: Mapping[str, str]) -> str:
    return _digest([name, variables[name]]) if name in variables else ABSENT


def environment_state() -> str:
    """Returns a digest of all variables, apart from those that a shell sets for each command."""
    return _digest(sorted(item for item in os.environ.items() if item[0] not in _SHELL_VARIABLES))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def listing(folder: str) -> str:
    """Returns a digest of the names in a folder, apart from those that running a stage adds."""
    try:
        names = set(os.listdir(folder)) - {"__pycache__", RUNS.name}
    except (OSError, ValueError):
        return ABSENT
    return _digest(sorted(name for name in names if not name.startswith(".")))


def installed_name(file: str) -> str | None:
    """Returns the top-level name under which a file is installed, or None if it is not."""
    for folder in ("site-packages", "dist-packages"):
        _, found, rest = file.rpartition(f"{os.sep}{folder}{os.sep}")
        if found:
            return rest.partition(os.sep)[0].partition(".")[0]
    return None


def spellings(path: Path | str) -> tuple[str, str]:
    """Returns the prefixes of what lies below a path, with and without its links resolved."""
    return os.path.abspath(path) + os.sep, os.path.realpath(path) + os.sep


@dataclass(frozen=True)
class Trace:
    file: Path
    project: Path
    ignored: tuple[str, ...] = ()
    """The prefixes of paths that are accounted for otherwise, such as upstream results."""
    environment: str = ""
    """The command's `environment_state`, taken before imports and launchers add variables."""

    def follow(self) -> None:
        """Traces this process for the rest of its life. It takes over an earlier trace's notes."""
        global _tracer
        _tracer = _tracer or _Tracer(self)
        _tracer.follow(self)

    def read(self) -> dict[tuple[Kind, str], str]:
        """Returns the state in which each path was first seen, in the order of seeing them.

        The file has paths from the project's folder, so that the project may move meanwhile.
        """
        seen: dict[tuple[Kind, str], str] = {}
        with suppress(FileNotFoundError), self.file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # A kill may have cut a line short.
                    kind, name, state = json.loads(line)
                    is_path = kind not in ("package", "input")
                    place = os.path.normpath(os.path.join(self.project, name))
                    seen.setdefault((kind, place if is_path else name), state)
        return seen

    def append(self, kind: Kind, name: str, state: str) -> None:
        name = name.removeprefix(f"{self.project}{os.sep}") if name != str(self.project) else "."
        with self.file.open("ab") as file:
            file.write(f"\n{json.dumps([kind, name, state])}".encode())


def current_trace() -> Trace | None:
    return _tracer.trace if _tracer else None


def end_trace() -> None:
    """Makes the hook idle, since Python cannot remove it."""
    if _tracer:
        _tracer.flush()
        _tracer.has_ended = True


def prepare_untraced(names: Sequence[str]) -> list[Note]:
    """Returns what a new Python process may read, if it runs these modules or scripts.

    It also makes sure that such a process imports the project's files as they are now.
    """
    assert _tracer
    scripts = [Path(name).absolute() for name in names if name.endswith(".py")]
    files = {script: script.read_bytes() for script in scripts if script.is_file()}
    for root in {_tracer.trace.project, *(script.parent for script in scripts)}:
        files |= reachable_files(root, [f"{name}.__main__" for name in names], files)
    notes: list[Note] = [("input", ALL_PACKAGES, "")]
    for path, content in files.items():
        drop_unchecked_bytecode(path)
        notes.append(("read", str(path), stamp(str(path))))
        variables = (b"".join(groups).decode() for groups in _VARIABLE_IN_SOURCE.findall(content))
        notes += map(_tracer.variable_note, variables)
    return notes


class _TracedEnviron(os._Environ):  # type: ignore[type-arg]
    """The class of `os.environ` in a traced process. Python has no audit event for reading it."""

    def __getitem__(self, name: Any) -> Any:
        if _tracer:
            _tracer.note_variable(os.fsdecode(name))
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[Any]:
        if _tracer:
            _tracer.note_variable(None)
        return super().__iter__()


class _Tracer:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.has_ended = trace, False
        self._seen: dict[tuple[Kind, str], str] = {}
        self._opened_by_python: set[str] = set()
        self._project, self._runs = spellings(trace.project), spellings(trace.project / RUNS)
        self._this_thread = threading.local()
        # What the stage sets itself, as `load_dotenv` does, is no input.
        self._variables, self._began_ns = dict(os.environ), time.time_ns()
        self._events = FileEvents(trace.project, self._note_opened)
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                # `vars` would load a lazy module.
                file = object.__getattribute__(module, "__dict__").get("__file__")
                if isinstance(file, str):
                    self._note_code(file, is_loaded=True)
        for environ in (os.environ, getattr(os, "environb", os.environ)):
            environ.__class__ = _TracedEnviron
        sys.addaudithook(self.on_event)

    def follow(self, trace: Trace) -> None:
        if self._events.pid != os.getpid():
            self._events = FileEvents(trace.project, self._note_opened)
        if trace != self.trace:
            self.flush()
            self._opened_by_python.clear()  # Looking for a result to reuse has read its inputs.
            self.trace = trace
            for (kind, name), state in list(self._seen.items()):
                trace.append(kind, name, state)

    def flush(self) -> None:
        self._events.flush()

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or self.has_ended:
            return
        if event == "open" and not isinstance(arguments[0], int):
            self._opened_by_python.add(os.path.abspath(os.fsdecode(arguments[0])))
        if getattr(self._this_thread, "is_busy", False):
            return
        self._this_thread.is_busy = True
        try:
            self._handle(event, arguments)
        finally:
            self._this_thread.is_busy = False

    def _handle(self, event: str, arguments: tuple[Any, ...]) -> None:
        subject = arguments[0]
        if event == "exec":
            self._note_code(getattr(subject, "co_filename", ""))
        elif event == "import":  # Only a compiled module comes with its file.
            self._note_code(arguments[1] or "")
        elif event == "open":
            self._note_path("wrote" if arguments[2] & _WRITING else "read", subject)
        elif event == "os.rename":
            self._note_path("wrote", arguments[1])
            self.flush()  # A trial's process may end at any time after it has saved its result.
        elif event == "sqlite3.connect":
            self._note_database(subject)
        elif event in ("os.listdir", "os.scandir"):
            self._note_path("listed", "." if subject is None else subject)
        elif _caller(sys._getframe(2)) == "user":
            self._note_command(subject if event == "os.system" else arguments[1])

    def note_variable(self, name: str | None) -> None:
        """Notes a variable that the user's code reads. None stands for all of them."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_globals.get("__name__") in _VARIABLE_READERS:
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else "<none>"
        is_export = file.startswith(self._runs) or PARTIAL_SUFFIX in file  # It has our own code.
        if self.has_ended or is_export or not _is_users(file):
            return
        if name is None:
            self._note("input", ALL_VARIABLES, self.trace.environment)
        elif ("input", ALL_VARIABLES) not in self._seen:
            self._note(*self.variable_note(name))

    def variable_note(self, name: str) -> Note:
        return "input", f"variable {name}", variable_state(name, self._variables)

    def _note_opened(self, path: str | None, is_written: bool) -> None:
        """Notes what the kernel reports, unless the audit hook has seen it."""
        if self.has_ended or path in self._opened_by_python:
            return
        if path is None:
            self._note("input", "files", EDITED)
        elif is_written:
            self._note("wrote", path, "")
        elif not (path.endswith(_SQLITE_SUFFIXES) or self._is_ignored(path)):
            self._note("opened", path, stamp_unless_newer(path, self._began_ns))

    def _note_code(self, file: str, is_loaded: bool = False) -> None:
        package = installed_name(file)
        if package:
            self._note("package", package, "")
        elif file and not file.startswith(("<", _STDLIB)):
            path = os.path.abspath(file)
            state = stamp_unless_newer(path, _PROCESS_BEGAN_NS) if is_loaded else stamp(path)
            if state != ABSENT:
                self._note("code", path, state)

    def _note_database(self, name: Any) -> None:
        path = os.path.abspath(os.fsdecode(name).removeprefix("file:").partition("?")[0])
        self._opened_by_python.add(path)
        if not path.startswith(self._runs) and stamp(path) != ABSENT:  # MLflow's store is there.
            self._note_path("read", path)

    def _note_command(self, command: Any) -> None:
        """Notes the files that a program's words name, since what it reads is not seen."""
        given = [command] if isinstance(command, str | bytes | os.PathLike) else command
        words = list(map(os.fsdecode, given))
        for word in list(words):
            with suppress(ValueError):  # A shell gets its whole command as one word.
                words += shlex.split(word)
        for word in [*words, shutil.which(words[0]) or ""]:
            if os.path.isfile(word):
                self._note_path("read", word)
        # Its other words are not kept, since they may be secret.
        if any(
            os.path.basename(word).startswith("python") or word.endswith(".py") for word in words
        ):
            modules = [word for flag, word in itertools.pairwise(words) if flag == "-m"]
            scripts = [word for word in words if word.endswith(".py") and os.path.isfile(word)]
            for note in prepare_untraced([*modules, *scripts]):
                self._note(*note)

    def _note_path(self, kind: Kind, given: Any) -> None:
        if isinstance(given, int):
            return
        path = os.path.abspath(os.fsdecode(given))
        if (kind, path) in self._seen or "__pycache__" in path or installed_name(path):
            return
        if self._is_ignored(path):
            return
        if (path + os.sep).startswith(_SYSTEM) and not path.startswith(self._project):
            return
        if kind == "wrote":
            return self._note(kind, path, "")
        caller = _caller(sys._getframe(2))
        is_in_runs = (path + os.sep).startswith(self._runs)
        if caller == "composer" and kind == "read":
            self._note("config", path, stamp(path))
        elif is_in_runs and (caller != "user" or kind == "listed"):
            return
        elif caller in ("user", "data") or (caller is None and path.startswith(self._project)):
            self._note(kind, path, listing(path) if kind == "listed" else stamp(path))

    def _is_ignored(self, path: str) -> bool:
        return (path + os.sep).startswith(self.trace.ignored)

    def _note(self, kind: Kind, name: str, state: str) -> None:
        if (kind, name) not in self._seen:
            self._seen[kind, name] = state
            self.trace.append(kind, name, state)


def _caller(frame: FrameType | None) -> Literal["user", "data", "composer", "other"] | None:
    """Says for whom a library acts, or returns None in a thread that runs only libraries' code."""
    while frame:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if module.startswith(_IMPORTERS):
            return "other"
        if module.startswith(_COMPOSERS):
            return "composer"
        if file.startswith(_OWN_PACKAGE):
            if module != __name__:
                return "data" if module.startswith("pipeline.components.data.") else "other"
        elif _is_users(file):
            return "user"
        frame = frame.f_back
    return None


def _is_users(file: str) -> bool:
    return not (file.startswith(("<", _STDLIB, _OWN_PACKAGE)) or installed_name(file))


_tracer: _Tracer | None = None
