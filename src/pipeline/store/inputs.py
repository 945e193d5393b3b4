"""Records the files that a run read, and keeps a command's output from replacing one of them.

inputs.jsonl lists the files that a user's own data code read, with their digests. A file is read
again only if its size or dates have changed, so checking one costs a single `stat`.
"""

import glob
import hashlib
import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

from pipeline.core.config.references import fill, texts
from pipeline.core.errors import UserError
from pipeline.store.folder import RunFolder
from pipeline.store.frames import is_stored_frame

INPUTS_FILE = "inputs.jsonl"
ROWS_FILE = "rows.npz"
_REPORT_FILE = "report.html"
DIGEST_LENGTH = 32


class Stamp(NamedTuple):
    """A file's size and dates. Any write changes `changed_ns`, and no program can set it back."""

    size: int
    modified_ns: int
    changed_ns: int


class Input(NamedTuple):
    stamp: Stamp
    digest: str
    """Empty for a file that is known by its size alone."""
    is_written: bool = False
    """Whether the code wrote it while loading. Such a cache may differ from run to run."""


Listed = dict[str, Input | None]
"""Entries by path, relative within the project. None marks a file that moved or training wrote."""


def stamp_of(path: str) -> Stamp | None:
    """Returns None for anything but a regular file, since reading a pipe would use up its rows."""
    try:
        status = os.stat(path)  # noqa: PTH116 (A Path for each of a million files is slow.)
    except (OSError, ValueError):
        return None
    is_plain = stat.S_ISREG(status.st_mode)
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns) if is_plain else None


def with_digest(path: str, stamp: Stamp, known: Input | None) -> Input:
    """Returns the file's entry. It reads the file unless `known` has the same stamp."""
    if known and known.digest and known.stamp == stamp:
        return Input(stamp, known.digest)
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            digest = hashlib.sha256()
            # hashlib.file_digest would set up a large buffer for each small file.
            for piece in iter(lambda: file.read(min(stamp.size + 1, 2**20)), b""):
                digest.update(piece)
    except OSError:
        return Input(stamp, "")
    return Input(stamp, digest.hexdigest()[:DIGEST_LENGTH])


def append_inputs(file: Path, inputs: Mapping[str, Input | None]) -> None:
    """Adds the entries in one write, since ranks and loader workers all append to the file."""
    rows = (
        [name, *found.stamp, found.digest, found.is_written] if found else [name]
        for name, found in inputs.items()
    )
    # The first line break ends a line that a kill may have cut short.
    text = "".join(f"\n{json.dumps(row)}" for row in rows)
    with file.open("ab") as opened:
        opened.write(text.encode())


def read_inputs(file: Path, start: int = 0) -> Listed:
    """Returns the last entry for each path, after skipping the first `start` bytes."""
    listed: Listed = {}
    with suppress(FileNotFoundError), file.open("rb") as lines:
        lines.seek(start)
        for line in lines:
            try:
                name, *facts = json.loads(line)
            except (ValueError, TypeError):
                continue
            listed[name] = Input(Stamp(*facts[:3]), *facts[3:]) if facts else None
    return listed


def differing_input(runs: Iterable[RunFolder]) -> str | None:
    """Returns a file that these runs read with different content, if there is one."""
    digests: dict[str, str] = {}
    for run in runs:
        for name, found in read_inputs(run.path / INPUTS_FILE).items():
            if found is None or found.is_written:
                continue
            if found.digest and digests.setdefault(name, found.digest) != found.digest:
                return name
    return None


def split_digest(run: RunFolder) -> str:
    """Returns a digest of the split, or "" if the data and the settings alone decided it."""
    # `pipeline diff` starts faster without NumPy. A stored boolean is the last byte of its entry.
    with suppress(FileNotFoundError, KeyError), ZipFile(run.path / ROWS_FILE) as arrays:
        if arrays.read("has_moved.npy")[-1]:
            return hashlib.sha256(arrays.read("splits.npy")).hexdigest()
    return ""


def splits_differ(runs: Iterable[RunFolder]) -> bool:
    """Returns whether repeated rows or a warm start made these runs hold out different rows."""
    return len(set(map(split_digest, runs))) > 1


def place_of(name: str, project: str) -> str:
    """Returns where a listed file is now: in the current folder, or else in the run's project."""
    return name if os.path.exists(name) else os.path.join(project, name)  # noqa: PTH110, PTH118


def input_files(run: RunFolder) -> list[Path]:
    """Returns the files that the run's own data code read. Its config names all other inputs."""
    listed = read_inputs(run.path / INPUTS_FILE)
    project = run.read_result().project if listed else ""
    return [Path(place_of(name, project)).absolute() for name, found in listed.items() if found]


def require_not_read(output: Path, runs: Sequence[RunFolder], sources: Sequence[Path] = ()) -> None:
    """Refuses an output that would replace a file of a run, or a file that is being read.

    `sources` are the command's own inputs, as files or as glob patterns.
    """
    if not output.is_file():
        return
    if any(_reads(source, output) for source in sources):
        raise UserError(f"-o: '{output}' is the input. Name another file.")
    for run in runs:
        if any(_reads(source, output) for source in _inputs(run)):
            raise UserError(f"-o: '{output}' is read by {run}. Name another file.")
    real = output.resolve()
    if is_stored_frame(real):
        raise UserError(f"-o: '{output}' is a stored DataFrame. Name another file.")
    for folder in map(RunFolder, real.parents):
        if folder.record_file and folder.inventory.owns(real) and real.name != _REPORT_FILE:
            raise UserError(f"-o: '{output}' is a part of {folder}. Name another file.")


def _inputs(run: RunFolder) -> Iterator[Path]:
    """Yields each path that any setting names, since a plugin may take a path under any key."""
    yield from input_files(run)
    project = run.read_result().project
    for key, text in texts(run.read_settings()).items():
        with suppress(UserError):  # Its environment variable is not set.
            named = Path(os.path.expanduser(fill(key, text, run.path)))  # noqa: PTH111
            for path in (Path(project, named), named):
                if key.startswith(("data.", "eval.")) and key.endswith(".path"):
                    yield from (path, Path(glob.escape(str(path)), "**", "*"))
                elif os.path.isfile(path):  # noqa: PTH113 (Path raises for a long text.)
                    yield path


def _reads(source: Path, file: Path) -> bool:
    if source.is_file():
        return source.samefile(file)
    matches = glob.iglob(str(source), recursive=True)  # noqa: PTH207
    return any(os.path.exists(match) and file.samefile(match) for match in matches)  # noqa: PTH110
