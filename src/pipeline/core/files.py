"""Writes files so that a reader, or a crash, meets the old content or the new and never a part."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
_FICLONE = 0x40049409  # Python names this request of Linux only from 3.12 on.


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def copy_file(source: Path, target: Path) -> None:
    """Makes a copy that no later edit of the source can reach, as it would through a hard link."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as partial:
        if not _clone(source, partial):
            shutil.copyfile(source, partial)


def _clone(source: Path, target: Path) -> bool:
    """Returns whether the file system, as Btrfs and XFS do, made a copy that takes no space."""
    if sys.platform != "linux":
        return False
    import fcntl

    with source.open("rb") as original, target.open("wb") as clone:
        try:
            fcntl.ioctl(clone, _FICLONE, original.fileno())
        except OSError:
            return False
    return True


def separate_twins(files: Iterable[Path]) -> None:
    """Gives each file its own bytes, where two of them are hard links to each other."""
    seen = set()
    for file in files:
        if not file.is_symlink():
            inode = file.stat().st_ino
            if inode in seen:
                copy_file(file, file)
            seen.add(inode)
