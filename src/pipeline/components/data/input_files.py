"""Records the files that a user's own data code reads, and finds later changes to them.

Python's audit hook shows the files that Python opens, also in forked loader workers. Compiled
libraries open theirs unseen, so the files that the code's arguments name count as well.
"""

# A Path for each of a million files is slow, so this module works on text.
# ruff: noqa: PTH100, PTH109, PTH112, PTH118, PTH120, PTH122, PTH207

import functools
import glob
import inspect
import os
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from pipeline.core.config.references import texts
from pipeline.core.plugin.custom import Custom, locate
from pipeline.core.plugin.data import DataSpec, FilesRead
from pipeline.store.folder import RESULT_FILE, SWEEP_FILE, RunFolder
from pipeline.store.inputs import (
    INPUTS_FILE,
    Input,
    Listed,
    Stamp,
    append_inputs,
    place_of,
    read_inputs,
    stamp_of,
    with_digest,
)

FOLDER_BYTES = 2**32
"""A named folder may hold far more than is used. Past this, an unopened file counts by its size."""
_LOADER_MODULES = ("torch.utils.data.", "pipeline.components.data.custom.")
_SYSTEM = ("/proc/", "/sys/", "/etc/", sysconfig.get_path("stdlib") + os.sep)
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


@contextmanager
def watching_load(spec: DataSpec) -> Iterator[FilesRead | None]:
    """Yields the files that the block reads, filled in when it ends, or None for built-in data."""
    if not isinstance(spec, Custom):
        yield None
        return
    files, watch = FilesRead(), _LoadWatch()
    before = _named_files(spec)[0]
    with _watching(watch):
        yield files
    named, files.in_folders = _named_files(spec)
    opened = {name: stamp_of(name) for name in watch.opened - named.keys()}
    files.stamps = {name: stamp for name, stamp in opened.items() if stamp} | named
    files.written = watch.written | {name for name in named if named[name] != before.get(name)}
    files.listed = {name for name in named if os.path.dirname(name) in watch.listed}
    files.in_folders -= watch.opened


def list_inputs(folder: RunFolder, files: FilesRead | None) -> None:
    """Brings the run's list up to date with what loading read, at its start and on a resume."""
    if files is None:
        return
    listed, project = read_inputs(folder.path / INPUTS_FILE), folder.read_result().project
    known = listed or (_newest_list(folder) if files.stamps else {})
    others = listed.keys() - files.stamps.keys()
    inputs: Listed = {name: None for name in others if not stamp_of(place_of(name, project))}
    room = FOLDER_BYTES
    for name, values in sorted(files.stamps.items(), key=lambda item: item[1]):
        stamp = Stamp(*values)
        room -= stamp.size if name in files.in_folders else 0
        if name in listed and listed[name] is None:
            continue
        if name in files.in_folders and room < 0:
            inputs[name] = listed.get(name) or Input(stamp, "")
        elif name in files.written or stamp == stamp_of(name):
            found = with_digest(name, stamp, known.get(name))
            inputs[name] = found._replace(is_written=name in files.written)
        else:  # A sweep loads once for all its trials, and the file was touched since.
            inputs[name] = known.get(name) or Input(stamp, "")
    changed = {name: found for name, found in inputs.items() if listed.get(name) != found}
    append_inputs(folder.path / INPUTS_FILE, changed)


@contextmanager
def watching_run(folder: RunFolder, spec: DataSpec) -> Iterator[None]:
    """Adds each file to the run's list as it is first opened, so that a kill loses none."""
    if not isinstance(spec, Custom):
        yield
        return
    with _watching(_RunWatch(folder, spec)):
        yield


def changed_input(folder: RunFolder, files: FilesRead | None) -> str | None:
    """Returns a file that has changed since the run read it. `files` come from a fresh load."""
    if files is None:
        return None
    listed, project = read_inputs(folder.path / INPUTS_FILE), folder.read_result().project
    gone = []
    for name, before in listed.items():
        if before is None or name in files.written:
            continue
        place = name if name in files.stamps else place_of(name, project)
        stamp = stamp_of(place)
        if stamp is None:
            gone.append((name, before))
        elif not _is_same(place, stamp, before):
            return name
    new = sorted(files.stamps.keys() - listed.keys() - files.written)
    return _replaced_file(gone, new, files) or _added_file(listed, new, files, bool(gone))


def way_around(changed: str | None, files: FilesRead | None) -> str:
    """Returns a hint for the error message, if the changed file may only lie beside the data."""
    if files is None or changed not in files.in_folders:
        return ""
    return (
        f"\n{changed} counts because the data's arguments name its folder. If your code does not "
        "read it, move it out of that folder and run this again."
    )


def _is_same(path: str, stamp: Stamp, before: Input) -> bool:
    if stamp.size != before.stamp.size:
        return False
    return not before.digest or with_digest(path, stamp, before).digest == before.digest


def _replaced_file(gone: list[tuple[str, Input]], new: list[str], files: FilesRead) -> str | None:
    """Returns a new file that seems to replace a lost one, but has other content.

    A lost file alone proves nothing, since the code may read it later from its new place.
    """
    if not gone:
        return None
    lost = {(before.stamp.size, before.digest) for _, before in gone}
    found = {}
    for name in new:
        stamp = Stamp(*files.stamps[name])
        is_known_by_size = (stamp.size, "") in lost
        found[name] = stamp.size, "" if is_known_by_size else with_digest(name, stamp, None).digest
    still_lost = lost - set(found.values())
    suffixes = {
        _folder_and_suffix(name)[1]
        for name, before in gone
        if (before.stamp.size, before.digest) in still_lost
    }
    unknown = (name for name in new if found[name] not in lost)
    return next((name for name in unknown if _folder_and_suffix(name)[1] in suffixes), None)


def _added_file(listed: Listed, new: list[str], files: FilesRead, has_moved: bool) -> str | None:
    """Returns a new file that has the suffix of known ones, in a folder that the code lists."""
    if has_moved or not new:
        return None
    kinds = set(map(_folder_and_suffix, listed))
    return next(
        (name for name in new if name in files.listed and _folder_and_suffix(name) in kinds), None
    )


def _folder_and_suffix(name: str) -> tuple[str, str]:
    return os.path.dirname(name), os.path.splitext(name)[1]


def _newest_list(folder: RunFolder) -> Listed:
    """Returns the newest list of a neighbouring run, whose digests save reading files again."""
    with suppress(OSError):
        others = set(folder.path.parent.glob(f"*/{INPUTS_FILE}")) - {folder.path / INPUTS_FILE}
        if others:
            return read_inputs(max(others, key=lambda file: file.stat().st_mtime))
    return {}


def _named_files(spec: Custom) -> tuple[dict[str, Any], set[str]]:
    """Returns the stamps of the files that the arguments name, and those named only by folder."""
    named: set[str] = set()
    in_folders: set[str] = set()
    for text in filter(None, texts(spec.arguments).values()):
        if "\0" in text:
            continue
        path = os.path.expanduser(text)  # noqa: PTH111
        is_pattern = not os.path.lexists(path) and bool(os.path.splitext(path)[1])
        for match in glob.glob(path, recursive=True) if is_pattern else [path]:
            if not os.path.isdir(match):
                named.add(_relative_name(match))
            elif not Path.cwd().is_relative_to(os.path.abspath(match)):
                in_folders.update(_files_below(_relative_name(match)))
    stamps = {name: stamp_of(name) for name in named | in_folders if _may_be_data(name)}
    return {name: stamp for name, stamp in stamps.items() if stamp}, in_folders - named


def _files_below(folder: str) -> Iterator[str]:
    """Yields the files below a folder, without hidden ones, runs, sweeps and the temp folder."""
    visited = {os.path.realpath(tempfile.gettempdir())}
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited or RESULT_FILE in names or SWEEP_FILE in names:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (os.path.join(parent, name) for name in names if not name.startswith("."))


def _relative_name(path: str | bytes | os.PathLike[str]) -> str:
    """Returns the path relative to the current folder if it lies there, so a project can move."""
    return os.path.abspath(os.fsdecode(path)).removeprefix(os.getcwd() + os.sep)


def _may_be_data(name: str) -> bool:
    return not (name.endswith((".py", ".pyc")) or _is_installed(name))


def _is_installed(path: str) -> bool:
    return path.startswith(_SYSTEM) or "site-packages" in path or "dist-packages" in path


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _imports_a_library(frame: FrameType) -> bool:
    """Returns whether the frame imports a library, which then reads its own settings and caches."""
    is_import = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
    return is_import and _is_installed(frame.f_code.co_filename)


class _LoadWatch:
    """Watches the loading of the data, during which every opened file counts."""

    def __init__(self) -> None:
        self.opened: set[str] = set()
        self.written: set[str] = set()
        self.listed: set[str] = set()

    def note_listing(self, name: str) -> None:
        self.listed.add(name)

    def note_file(self, name: str, is_writing: bool) -> None:
        names = self.written if is_writing else self.opened
        if name not in names and not any(map(_imports_a_library, _frames())):
            names.add(name)

    def before_fork(self) -> None:
        """Does nothing, since a worker reads its files again in training."""


class _RunWatch:
    """Watches training, during which a file counts if a loader or the data's module opens it."""

    def __init__(self, folder: RunFolder, spec: Custom) -> None:
        self._file, self._own = folder.path / INPUTS_FILE, _relative_name(folder.path) + os.sep
        self._known = functools.cache(lambda: _newest_list(folder))
        target = locate(spec.import_path, "data._target_")
        self._modules = {getattr(target, "__module__", None)} - {"__main__"}
        self._listed: Listed = {}
        self._bytes_read = 0
        self.before_fork()

    def note_listing(self, name: str) -> None:
        """Does nothing, since only loading shows new files early enough to refuse them."""

    def note_file(self, name: str, is_writing: bool) -> None:
        if name in self._listed and not (is_writing and self._listed[name]):
            return
        if name.startswith(self._own) or not self._is_for_data():
            return
        found = None
        if not is_writing:
            stamp = stamp_of(name)
            if stamp is None:
                return
            found = with_digest(name, stamp, self._known().get(name))
        self._listed[name] = found
        append_inputs(self._file, {name: found})

    def before_fork(self) -> None:
        """Reads what earlier workers listed, so that the next ones do not list it again."""
        start = self._bytes_read
        self._bytes_read = self._file.stat().st_size if self._file.exists() else 0
        self._listed |= read_inputs(self._file, start)

    def _is_for_data(self) -> bool:
        for frame in _frames():
            module = str(frame.f_globals.get("__name__"))
            if _imports_a_library(frame):
                return False
            if module in self._modules or module.startswith(_LOADER_MODULES):
                return True
        return False


_watches: list[_LoadWatch | _RunWatch] = []
_this_thread = threading.local()


@contextmanager
def _watching(watch: _LoadWatch | _RunWatch) -> Iterator[None]:
    _install_hooks()
    _watches.append(watch)
    try:
        yield
    finally:
        _watches.remove(watch)


@functools.cache
def _install_hooks() -> None:
    """Installs the hooks once. Python cannot remove them, so they idle while there is no watch."""
    sys.addaudithook(_on_audit_event)
    os.register_at_fork(before=_before_fork)


def _before_fork() -> None:
    with _unwatched():
        for watch in _watches:
            watch.before_fork()


@contextmanager
def _unwatched() -> Iterator[None]:
    """Ignores the files that a watch opens itself, and keeps its errors from the user's code."""
    _this_thread.is_busy = True
    try:
        with suppress(OSError):
            yield
    finally:
        _this_thread.is_busy = False


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watches or event not in ("open", "os.listdir", "os.scandir"):
        return
    if getattr(_this_thread, "is_busy", False) or isinstance(arguments[0], int | None):
        return
    with _unwatched():
        name = _relative_name(arguments[0])
        for watch in _watches if _may_be_data(name) else ():
            if event == "open":
                watch.note_file(name, bool(arguments[2] & _WRITING))
            else:
                watch.note_listing(name)
