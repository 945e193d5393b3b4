"""Says which folders' files may be unpickled, as `pipeline resume --trust` allows.

The permission lies in the environment, so that ranks and trials inherit it. It is never stored:
a folder that someone else sent must not be able to vouch for itself.
"""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from pipeline.core.machine import with_variables
from pipeline.store.folder import COMPARISON_FILE, SWEEP_FILE, RunFolder

_VARIABLE = "PIPELINE_TRUSTED_FOLDER"


def trusted_folder() -> Path | None:
    name = os.environ.get(_VARIABLE)
    return Path(name) if name else None


def is_trusted(path: Path) -> bool:
    folder = trusted_folder()
    return folder is not None and path.resolve().is_relative_to(folder)


def trusting(folder: Path | None) -> AbstractContextManager[None]:
    """Within the block, files at or below `folder` may be unpickled. None changes nothing."""
    return with_variables({_VARIABLE: str(folder.resolve())} if folder else {})


def trusting_command(run: RunFolder) -> str:
    """Returns the command that resumes the run, or the group that still waits for it."""
    records = (SWEEP_FILE, COMPARISON_FILE)
    groups = [path for path in run.path.parents if any((path / r).is_file() for r in records)]
    is_awaited = groups and not (run.holds_run() and run.read_result().is_complete)
    return f"pipeline resume {RunFolder(groups[-1]) if is_awaited else run} --trust"
