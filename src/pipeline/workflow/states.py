"""Gives the present state of anything that a stage depends on or has made, as a short text.

A name is a kind and a subject, such as `path raw.csv` or `package numpy`. A stage is as it was if
each name in its record still has the state that is recorded for it.
"""

# A Path for each of a million files is slow, so this module works on text.
# ruff: noqa: PTH100, PTH110, PTH112, PTH113, PTH118, PTH207

import glob
import hashlib
import json
import os
import platform
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.registry import project_on_path
from pipeline.store import trace
from pipeline.store.folder import RunFolder
from pipeline.store.inputs import DIGEST_LENGTH
from pipeline.store.locate import REGISTRY, RUNS, find_run
from pipeline.store.trace import ABSENT, EDITED
from pipeline.store.workflow import SHARED

DIGESTS_FILE = SHARED / "digests.jsonl"
SETTLED_NS = 2 * 10**9
"""A file system's clock is coarse, so a file that is newer may change and keep its dates."""
Stamps = list[tuple[str, str]]
_RUN_FILES = ("model*.safetensors", "model*.state", "schema.json", "rows.npz", "files/*")


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:DIGEST_LENGTH]


def path_name(path: Path | str, kind: str = "path") -> str:
    """Returns a path's name in a record. One within the project is relative, so it can move."""
    return f"{kind} {os.path.abspath(path).removeprefix(f'{Path.cwd()}{os.sep}')}"


def files_at(path: str) -> list[str]:
    """Returns the file itself, or the files in a folder or of a pattern, in a fixed order."""
    if os.path.isfile(path):
        return [path]
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    return [file for match in matches for file in _files_below(match)]


def _files_below(top: str) -> Iterator[str]:
    if os.path.isfile(top):
        yield top
    # The project itself may be named, and what it holds in runs/ is no input.
    visited = {os.path.realpath(RUNS)}
    for parent, folders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited or "pyvenv.cfg" in names:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(set(folders) - {"__pycache__", ".git", ".ipynb_checkpoints"})
        yield from (os.path.join(parent, name) for name in sorted(set(names) - {".DS_Store"}))


def stamps_at(path: str) -> Stamps:
    return [(file, trace.stamp(file)) for file in files_at(path)]


class States:
    """Reads a file only if its size or dates have changed since any workflow last read it."""

    def __init__(self, may_write: bool = True, environment: str = "") -> None:
        """A stage's process is given `environment`, the state of the command's variables."""
        self._may_write, self.environment = may_write, environment or trace.environment_state()
        self._digests: dict[str, tuple[str, str]] = {}
        self._new: list[str] = []
        self._bytes_read = 0
        self.distributions = _distributions()

    def of(self, name: str) -> str:
        kind, _, subject = name.partition(" ")
        state: str = getattr(self, f"_{kind}", lambda _: EDITED)(subject)
        return state

    def of_all(self, names: Iterable[str]) -> dict[str, str]:
        self._load()
        self.distributions = _distributions()
        states = {name: self.of(name) for name in names}
        self._save()
        return states

    def changed(self, recorded: Mapping[str, str]) -> list[str]:
        now = self.of_all(recorded)
        return [name for name, state in recorded.items() if state == EDITED or now[name] != state]

    def _path(self, path: str) -> str:
        """The content of a file, or the names and content of the files in a folder or pattern."""
        if os.path.isfile(path):
            # While a SQLite database is open, its latest rows may be only in this log beside it.
            log = Path(f"{path}-wal")
            has_log = os.path.isfile(log) and log.stat().st_size
            return self._file(path) + (self._file(str(log)) if has_log else "")
        files = files_at(path)
        if not files and not os.path.isdir(path):
            return ABSENT
        return digest_of([(file.removeprefix(path), self._file(file)) for file in files])

    def _listing(self, folder: str) -> str:
        return trace.listing(folder)

    def _variable(self, name: str) -> str:
        return trace.variable_state(name, os.environ)

    def _environment(self, _: str) -> str:
        return self.environment

    def _python(self, _: str) -> str:
        return f"{platform.python_implementation()} {platform.python_version()}"

    def _package(self, name: str) -> str:
        """A distribution's version, and a digest that differs for another build of it."""
        folder = self.distributions.get(name)
        if folder is None:
            return ABSENT
        files = [self._file(f"{folder}/{file}") for file in ("METADATA", "PKG-INFO", "RECORD")]
        return f"{Path(folder).stem.partition('-')[2]} {digest_of(files)[:8]}"

    def _packages(self, _: str) -> str:
        return digest_of([(name, self._package(name)) for name in sorted(self.distributions)])

    def _module(self, name: str) -> str:
        """Where an import finds the name, since a new file may take a module's place."""
        with project_on_path(), suppress(ImportError, ValueError):
            # importlib.util.find_spec would answer with a module that is already loaded.
            for spec in filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)):
                place = spec.origin or "namespace"
                if trace.installed_name(place) or place.startswith(sys.base_prefix):
                    return "installed"
                return place.removeprefix(f"{Path.cwd()}{os.sep}")
        return ABSENT

    def _model(self, name: str) -> str:
        """The weights, preprocessing and scores of a run, or of a sweep's winner."""
        try:
            run = find_run(name)
            result = run.read_result()
        except UserError:
            return ABSENT
        files = sorted(file for pattern in _RUN_FILES for file in run.path.glob(pattern))
        content = [(file.name, self._file(str(file))) for file in files]
        return digest_of([result.status, result.metrics, result.used_code, content])

    def _comparison(self, folder: str) -> str:
        with suppress(UserError):
            record = dict(RunFolder(folder).read_state())
            return digest_of([record.get(key) for key in ("status", "verdicts", "experiments")])
        return ABSENT

    def _alias(self, subject: str) -> str:
        """The version that holds an alias. If the store does not answer, the stage runs."""
        from pipeline.store.tracking.registry import pin

        target, _, store = subject.rpartition(" in ")
        with suppress(UserError, RunError):
            return pin(f"{REGISTRY}{target}", store)
        return ABSENT

    def _file(self, path: str) -> str:
        stamp = trace.stamp(path)
        if not stamp[0].isdigit():
            return stamp
        known = self._digests.get(path)
        if known and known[0] == stamp:
            return known[1]
        is_settled = time.time_ns() - trace.changed_at_ns(stamp) > SETTLED_NS
        try:
            with open(path, "rb") as file:  # noqa: PTH123
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
        except OSError:
            return "unreadable"
        if is_settled and trace.stamp(path) == stamp:
            self._digests[path] = stamp, digest
            self._new.append(json.dumps([path, stamp, digest]))
        return digest

    def _load(self) -> None:
        """Takes in the digests that other processes have added."""
        with suppress(OSError), DIGESTS_FILE.open("rb") as lines:
            lines.seek(self._bytes_read)
            for line in lines:
                with suppress(ValueError, TypeError):  # A kill may have cut a line short.
                    path, stamp, digest = json.loads(line)
                    self._digests[path] = stamp, digest
            self._bytes_read = lines.tell()

    def _save(self) -> None:
        if self._new and self._may_write:
            with suppress(OSError), DIGESTS_FILE.open("ab") as file:
                file.write("".join(f"\n{line}" for line in self._new).encode())
        self._new.clear()


def _distributions() -> dict[str, str]:
    """Returns each installed distribution's folder of metadata, by its name."""
    found, project = {}, str(Path.cwd())
    # The folders' names are enough, and importlib.metadata would parse every package's file.
    for entry in reversed([entry for entry in sys.path if entry not in ("", project)]):
        for name in sorted(glob.glob("*-info", root_dir=entry)):
            stem = name.rpartition(".")[0]
            found[stem.partition("-")[0].lower().replace(".", "_")] = os.path.join(entry, name)
    return found


def providers(modules: set[str]) -> dict[str, set[str]]:
    """Returns the distributions that hold each of these top-level modules."""
    found: dict[str, set[str]] = {}
    for name, folder in _distributions().items():
        held = {name}
        for listing in (Path(folder, "RECORD"), Path(folder, "top_level.txt")):
            with suppress(OSError):
                held.update(re.findall(r"\n(\w+)", "\n" + listing.read_text(errors="replace")))
        for module in held & modules:
            found.setdefault(module, set()).add(name)
    return found
