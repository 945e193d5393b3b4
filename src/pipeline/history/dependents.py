"""What a removal means for the rest of a project: warm starts, and stored DataFrames."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.errors import UserError
from pipeline.record.folder import RunFolder
from pipeline.record.frames import FRAME_NAME, FRAMES, is_stored_frame, readers_folder
from pipeline.record.lineage import parent_path
from pipeline.record.locate import RUNS
from pipeline.record.older_files import RECORD_FILES

_MLFLOW_ID = re.compile(r"[0-9a-f]{32}")


class Dependents:
    def __init__(self, removed: Sequence[RunFolder]) -> None:
        """`removed` holds every run and group that is about to go, trials included."""
        self._removed = {folder.path: folder for folder in removed if folder.record_file}
        self._starts = {path: _started_at(folder) for path, folder in self._removed.items()}
        self._projects = {path: _project_of(folder) for path, folder in self._removed.items()}
        self._frames = {
            self._projects[path] / FRAMES / name
            for path, folder in self._removed.items()
            for name in _frame_names(folder)
        }

    def children(self) -> list[tuple[RunFolder, RunFolder]]:
        """Each run that stays and was started from one that goes, with that parent."""
        found = []
        by_start = {start: path for path, start in self._starts.items()}
        for run in filter(RunFolder.holds_run, self._others):
            with suppress(UserError, KeyError):  # A damaged run cannot say where it came from.
                source, recorded = parent_path(run), run.read_result().parent
                if source is None:
                    continue
                place = (source.parent if source.is_file() else source).resolve()
                if recorded and recorded.started_at:
                    # Its start identifies a parent that has since been moved or replaced.
                    is_there = _started_at(RunFolder(place)) == recorded.started_at
                    place = place if is_there else by_start[recorded.started_at]
                found.append((run, self._removed[place]))
        return found

    def unused_frames(self) -> list[Path]:
        """The stored DataFrames that only the removed runs read."""
        if not self._frames:
            return []
        used = {name for folder in self._others for name in _frame_names(folder)}
        unused = [frame for frame in sorted(self._frames) if frame.name not in used]
        return [frame for frame in unused if is_stored_frame(frame) and not self._readers(frame)]

    def delete_frames(self, frames: Sequence[Path]) -> None:
        """Call it once the runs are gone, with what `unused_frames` returned before."""
        for frame in self._frames:
            for note in set(readers_folder(frame).glob("*")) - set(self._readers(frame)):
                note.unlink()
            if frame in frames and not self._readers(frame):
                frame.unlink(missing_ok=True)
                for folder in (readers_folder(frame), frame.parent):
                    with suppress(OSError):  # It holds something else.
                        folder.rmdir()

    def _readers(self, frame: Path) -> list[Path]:
        """The notes of the runs that stay. One that cannot be found may only have been moved."""
        gone = {repr(start) for start in self._starts.values()}
        staying = []
        for note in readers_folder(frame).glob("*"):
            run = RunFolder(Path(os.fsdecode(note.read_bytes())).resolve())
            is_there = run.path not in self._removed and repr(_started_at(run)) == note.name
            if is_there or note.name not in gone:
                staying.append(note)
        return staying

    @functools.cached_property
    def _others(self) -> list[RunFolder]:
        projects = set(self._projects.values())
        # runs/ may be a link to another disk, and the walk follows no link.
        roots = {*projects, *(project / RUNS for project in projects), RUNS}
        real = {root.resolve() for root in roots}
        outermost = [root for root in real if real.isdisjoint(root.parents)]
        found = {path for root in outermost for path in _walk(root)}
        for outer in self._removed.keys() - found:  # Runs outside a project tend to lie together.
            if outer.parent not in self._removed:
                found |= {path for path in outer.parent.iterdir() if _is_run(path)}
        return [RunFolder(path) for path in sorted(found - self._removed.keys())]


def _walk(root: Path) -> Iterator[Path]:
    for folder, inner, files in os.walk(root):
        if "pyvenv.cfg" in files:
            inner.clear()
        # MLflow keeps its copies of the records in RUN_ID/artifacts.
        has_copies = _MLFLOW_ID.fullmatch(Path(folder).name) and inner == ["artifacts"]
        inner[:] = [] if has_copies else [name for name in inner if name != ".git"]
        if any(name in files for name in RECORD_FILES):
            yield Path(folder)


def _is_run(path: Path) -> bool:
    return os.access(path, os.X_OK) and RunFolder(path).record_file is not None


def _started_at(folder: RunFolder) -> float | None:
    try:
        return folder.read_state().started_at
    except (UserError, OSError):
        return None


def _project_of(folder: RunFolder) -> Path:
    """The recorded project, unless the folder has been copied or moved along with its own."""
    recorded = Path.cwd()
    with suppress(UserError):
        recorded = Path(folder.read_state().project).resolve()
    if folder.path.is_relative_to(recorded):
        return recorded
    if folder.path.is_relative_to(RUNS.resolve()) or folder.path.is_relative_to(Path.cwd()):
        return Path.cwd()
    above = (path.parent for path in folder.path.parents if path.name == RUNS.name)
    return next(above, recorded)


def _frame_names(folder: RunFolder) -> set[str]:
    """A sweep's record counts too, since its pending trials have no config yet."""
    names = set()
    for file in (folder.config_file, folder.record_file):
        if file and file.is_file():
            names |= set(FRAME_NAME.findall(file.read_text(encoding="utf-8", errors="replace")))
    return names
