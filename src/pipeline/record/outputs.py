"""Keeps a command's output from replacing a file that the command or its run reads."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.config.references import fill, texts
from pipeline.errors import UserError
from pipeline.record.folder import RunFolder
from pipeline.record.frames import is_stored_frame
from pipeline.record.inputs import input_files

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
