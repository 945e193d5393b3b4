"""Asks Linux which of the project's files this process opens, in compiled code too.

Python's audit hook does not see what Arrow, HDF5 or safetensors open. The kernel's fanotify does,
and says which process it was. It needs no privilege since Linux 5.13, but a container may refuse.
"""

import ctypes
import functools
import itertools
import os
import select
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pipeline.store.locate import RUNS

MAX_NAMES, MAX_NAMES_IN_FOLDER = 50_000, 1000
"""The search for folders to watch looks at no more names, so that a data set cannot delay it."""
# These are from <sys/fanotify.h> and <fcntl.h>.
_FAN_CLOEXEC, _FAN_NONBLOCK, _FAN_REPORT_DFID_NAME, _FAN_MARK_ADD = 0x1, 0x2, 0xC00, 0x1
_FAN_MODIFY, _FAN_OPEN, _FAN_Q_OVERFLOW, _FAN_EVENT_ON_CHILD = 0x2, 0x20, 0x4000, 0x8000000
_AT_FDCWD, _AT_HANDLE_FID, _AT_SYMLINK_FOLLOW, _MAX_HANDLE_SZ = -100, 0x200, 0x400, 128
_EVENT = struct.Struct("I4xQ4xi")  # Its length, its mask and the process.
_HANDLE_START = _EVENT.size + 12


class FileEvents:
    def __init__(self, project: Path, report: Callable[[str | None, bool], None]) -> None:
        """Calls `report(path, is_written)`, mostly from a thread. None stands for lost events."""
        self.pid, self._report, self._lock = os.getpid(), report, threading.RLock()
        self._folders: dict[bytes, Path] = {}
        libc = ctypes.CDLL(None) if sys.platform == "linux" else None
        flags = _FAN_CLOEXEC | _FAN_NONBLOCK | _FAN_REPORT_DFID_NAME
        self._queue: int = libc.fanotify_init(flags, os.O_RDONLY) if libc else -1
        if libc and self._queue >= 0:
            mask = ctypes.c_uint64(_FAN_OPEN | _FAN_MODIFY | _FAN_EVENT_ON_CHILD)
            for folder in _folders_of(project):
                libc.fanotify_mark(self._queue, _FAN_MARK_ADD, mask, _AT_FDCWD, bytes(folder))
                self._folders[_handle_of(libc, folder)] = folder
            threading.Thread(target=self._keep_reporting, daemon=True).start()

    def _keep_reporting(self) -> None:
        waiting = select.poll()
        waiting.register(self._queue, select.POLLIN)
        while waiting.poll():
            self.flush()

    def flush(self) -> None:
        """Reports all that has happened so far. A fork leaves the events to its parent."""
        if self._folders and self.pid == os.getpid():
            with self._lock, suppress(BlockingIOError):
                while True:
                    self._parse(os.read(self._queue, 2**16))

    def _parse(self, events: bytes) -> None:
        start = 0
        while start < len(events):
            length, mask, pid = _EVENT.unpack_from(events, start)
            if mask & _FAN_Q_OVERFLOW:
                self._report(None, False)
            elif pid == self.pid:
                rest = events[start + _HANDLE_START : start + length]
                handle = _first_handle(rest)
                name = os.fsdecode(rest[len(handle) :].partition(b"\0")[0])
                folder = self._folders.get(handle)
                self._report(str(folder / name) if folder else None, bool(mask & _FAN_MODIFY))
            start += length


def _handle_of(libc: ctypes.CDLL, folder: Path) -> bytes:
    """Returns the bytes by which an event names the folder."""
    handle = ctypes.create_string_buffer(struct.pack("I", _MAX_HANDLE_SZ), 8 + _MAX_HANDLE_SZ)
    mount = ctypes.byref(ctypes.c_int())
    # Overlay file systems need the first flag, which Linux knows since 6.5.
    for flags in (_AT_HANDLE_FID | _AT_SYMLINK_FOLLOW, _AT_SYMLINK_FOLLOW):
        if libc.name_to_handle_at(_AT_FDCWD, bytes(folder), handle, mount, flags) == 0:
            break
    return _first_handle(handle.raw)


def _first_handle(content: bytes) -> bytes:
    """A handle has its size and its type, and then that many bytes."""
    return content[: 8 + int.from_bytes(content[:4], sys.byteorder)]


@functools.cache
def _folders_of(project: Path) -> list[Path]:
    """Returns the folders that may hold data, the topmost first. It follows links."""
    folders, visited, names = [project], {project.resolve(), (project / RUNS).resolve()}, 0
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, MAX_NAMES_IN_FOLDER):
                names += 1
                real = Path(entry).resolve() if _may_hold_data(entry) else None
                if real and real not in visited:
                    visited.add(real)
                    folders.append(Path(entry))
        if names > MAX_NAMES:
            break
    return folders


def _may_hold_data(entry: os.DirEntry[str]) -> bool:
    if not entry.is_dir() or entry.name in (".git", "__pycache__"):
        return False
    return not any(os.access(Path(entry, name), os.F_OK) for name in ("pyvenv.cfg", "conda-meta"))
