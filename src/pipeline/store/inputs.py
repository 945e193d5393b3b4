"""inputs.jsonl: the files that a user's own data code read, with digests of their content.

A file is read again only when its size or dates differ from those listed, so a check of many
files costs one `stat` each. This module also tells whether runs were scored on the same rows.

Keeps a command's output from replacing a file that the command or its run reads.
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

from pipeline.core.config.references import fill, texts
from pipeline.core.errors import UserError
from pipeline.store.folder import RunFolder
from pipeline.store.frames import is_stored_frame

INPUTS_FILE = "inputs.jsonl"
ROWS_FILE = "rows.npz"
DIGEST_LENGTH = 32


class Stamp(NamedTuple):
    """While this stays the same, so does the content. No program can set `changed_ns` back."""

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
"""By path, which is relative within the project. None: training wrote it, or it has moved."""


def stamp_of(path: str) -> Stamp | None:
    """None unless it is a plain file: reading a pipe would take its rows from the data code."""
    try:
        status = os.stat(path)  # noqa: PTH116 (A Path for each of a million files is slow.)
    except (OSError, ValueError):
        return None
    is_plain = stat.S_ISREG(status.st_mode)
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns) if is_plain else None


def with_digest(path: str, stamp: Stamp, known: Input | None) -> Input:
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
    """In one write, since a run's ranks and its loaders' workers all add to the file."""
    rows = (
        [name, *found.stamp, found.digest, found.is_written] if found else [name]
        for name, found in inputs.items()
    )
    # The first line break ends a line that a kill may have cut short.
    text = "".join(f"\n{json.dumps(row)}" for row in rows)
    with file.open("ab") as opened:
        opened.write(text.encode())


def read_inputs(file: Path, start: int = 0) -> Listed:
    """A later line for a path replaces an earlier one. `start` is a number of bytes to skip."""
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
    """A file that these runs did not all read with the same content."""
    digests: dict[str, str] = {}
    for run in runs:
        for name, found in read_inputs(run.path / INPUTS_FILE).items():
            is_compared = found and found.digest and not found.is_written
            if found and is_compared and digests.setdefault(name, found.digest) != found.digest:
                return name
    return None


def split_digest(run: RunFolder) -> str:
    """Empty if the data and the settings alone decided the split, as in every earlier release."""
    import numpy as np

    with suppress(FileNotFoundError), np.load(run.path / ROWS_FILE) as arrays:
        if arrays.get("has_moved"):
            return hashlib.sha256(arrays["splits"].tobytes()).hexdigest()
    return ""


def splits_differ(runs: Iterable[RunFolder]) -> bool:
    """Whether copies or a parent's rows led these runs to hold out different rows."""
    return len(set(map(split_digest, runs))) > 1


def place_of(name: str, project: str) -> str:
    """Where a listed file is now: in the current folder, or else in the run's project."""
    return name if os.path.exists(name) else os.path.join(project, name)  # noqa: PTH110, PTH118


def input_files(run: RunFolder) -> list[Path]:
    """The files that the run's own data code read. Its config names all its other inputs."""
    listed = read_inputs(run.path / INPUTS_FILE)
    project = run.read_result().project if listed else ""
    return [Path(place_of(name, project)).absolute() for name, found in listed.items() if found]


REPORT_FILE = "report.html"


def require_not_read(output: Path, runs: Sequence[RunFolder], sources: Sequence[Path] = ()) -> None:
    """`sources` are the command's own inputs: files, or patterns that match files."""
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
        if folder.record_file and folder.inventory.owns(real) and real.name != REPORT_FILE:
            raise UserError(f"-o: '{output}' is a part of {folder}. Name another file.")


def _inputs(run: RunFolder) -> Iterator[Path]:
    """Whatever a setting names, since a plugin's option can be a path under any key."""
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
