"""Writes files atomically, copies them, and writes CSV that is safe to open in a spreadsheet."""

import csv
import functools
import hashlib
import io
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
_FICLONE = 0x40049409  # This is fcntl.FICLONE, which Python has only from 3.12 on.


@contextmanager
def replacing(path: Path, *, durably: bool = True) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block succeeds.

    Without `durably` it does not wait for the disk, and a power cut may leave the file short.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield partial
        if durably:
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def file_sha256(file: Path) -> str:
    status = file.stat()
    return _sha256(file.resolve(), status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=64)
def _sha256(file: Path, *_version: int) -> str:
    """Caches each version of the file, so that a sweep's trials do not all read it."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def copy_file(source: Path, target: Path, *, durably: bool = True) -> None:
    """Copies a file. A hard link would not do, since an edit of the source would change it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target, durably=durably) as partial:
        if not _clone(source, partial):
            shutil.copyfile(source, partial)


def _clone(source: Path, target: Path) -> bool:
    """Tries a copy-on-write clone, which Btrfs and XFS offer. Returns whether that worked."""
    if sys.platform != "linux":
        return False
    import fcntl

    with source.open("rb") as original, target.open("wb") as clone:
        try:
            fcntl.ioctl(clone, _FICLONE, original.fileno())
        except OSError:
            return False
    return True


def unshare_hard_links(files: Iterable[Path]) -> None:
    """Replaces files that are hard links to each other with independent copies."""
    seen = set()
    for file in files:
        if not file.is_symlink():
            inode = file.stat().st_ino
            if inode in seen:
                copy_file(file, file)
            seen.add(inode)


_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER_OR_SIGN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?%?|[=+\-@]")


def as_spreadsheet_text(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER_OR_SIGN.fullmatch(text) else text


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns CSV with a column for each key of any row. Lists and dicts are written as JSON."""

    def cell(value: object) -> object:
        if isinstance(value, list | tuple | dict):
            return json.dumps(value, ensure_ascii=False)
        return as_spreadsheet_text(value) if isinstance(value, str) else value

    columns = list({key: None for row in rows for key in row})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([map(cell, columns), *([cell(row.get(k)) for k in columns] for row in rows)])
    return text.getvalue()
