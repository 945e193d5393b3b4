"""What a removal means for the rest of a project: warm starts, and stored DataFrames.

Deletes runs, and nothing that lies beside or within them but is not theirs.
"""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.core.console import short_path
from pipeline.core.errors import RunError, UserError
from pipeline.store.folder import RunFolder
from pipeline.store.frames import FRAME_NAME, FRAMES, is_stored_frame, readers_folder
from pipeline.store.inventory import RECORD_FILES, Inventory, source_of
from pipeline.store.lineage import parent_path
from pipeline.store.locate import RUNS, members_of
from pipeline.store.tracking import address
from pipeline.store.tracking.mirroring import request
from pipeline.store.tracking.tracked import TrackedFolder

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


class Removal:
    """What removing one run or group would delete. Making one refuses what must not go."""

    def __init__(self, path: Path, only_checkpoints: bool = False) -> None:
        self.folder = TrackedFolder(path.resolve())
        self.only_checkpoints = only_checkpoints
        project = self._require_run()
        self.members = [TrackedFolder(member) for member in members_of(self.folder.path)]
        """The folder itself, then its sweeps and trials."""
        self.paths: list[Path] = []
        """The files to delete."""
        self.kept: list[Path] = []
        """What lies in the folder, but was not written by the run."""
        self._require_idle()
        if only_checkpoints:
            for run in self.members:
                self.paths += run.inventory.files(within=run.checkpoints)
        else:
            self._require_removable(project)
            self.paths, _, self.kept = _sort_out(self.folder.path)

    def size(self) -> int:
        """A file with several links counts once."""
        found = (path.lstat() for path in self.paths if os.path.lexists(path))
        return sum({status.st_ino: status.st_size for status in found}.values())

    def carry_out(self, in_mlflow: bool = True) -> None:
        """MLflow comes first, and the records last, so that a removal cut short can be repeated."""
        if self.only_checkpoints:
            return self._delete_checkpoints()
        with self.folder.owned():
            if in_mlflow:
                self._delete_in_mlflow()
            # The folder may have changed while the user was being asked, so this looks again.
            delete_own_files(self.folder.path)

    def _delete_checkpoints(self) -> None:
        with self.folder.owned():
            for run in self.members:
                for path in run.inventory.files(within=run.checkpoints):
                    run.inventory.discard(path)
                with suppress(OSError):  # It holds a user's file.
                    run.checkpoints.rmdir()

    def _require_run(self) -> Path:
        """Returns its project. Another program's result.json does not make a folder a run."""
        try:
            return Path(self.folder.read_state().project or ".").resolve()
        except UserError as error:
            if self.folder.has_notes() or self.folder.schema_file.is_file():
                return Path.cwd()
            raise UserError(f"{error}\nIt may not be a run, so it is left alone.") from error

    def _require_idle(self) -> None:
        for folder in (*self.members, *self._groups()):
            if folder.path.is_dir() and folder.is_live():
                raise UserError(f"{folder} is running. Stop it first, or wait for its end.")

    def _groups(self) -> list[RunFolder]:
        above = [
            folder for folder in map(RunFolder, self.folder.path.parents) if folder.record_file
        ]
        return [folder for folder in above if self.folder.path in members_of(folder.path)]

    def _require_removable(self, project: Path) -> None:
        folder = self.folder
        if groups := self._groups():
            raise UserError(
                f"{folder} is part of {groups[-1]}, whose results rest on it. Remove all of "
                f"{groups[-1]}, or free space with --checkpoints."
            )
        places = {"the project": project, "the current folder": Path.cwd()}
        if folder.has_notes() and (database := address.sqlite_file(folder.notes().uri)):
            places["MLflow's store"] = database
        for what, place in places.items():
            if place.is_relative_to(folder.path):
                raise UserError(f"{folder} holds {what}, so it is left alone.")

    def _delete_in_mlflow(self) -> None:
        for member in self._in_mlflow():
            if error := request(member, None, True, "delete"):
                raise RunError(
                    f"{error}\n{short_path(self.folder.path)} is kept. Try again later, or "
                    "leave MLflow as it is with --keep-mlflow."
                )

    def _in_mlflow(self) -> Iterator[TrackedFolder]:
        for member in reversed(self.members):
            if member.has_notes() and member.notes().run_id and not member.is_copy():
                database = address.sqlite_file(member.destination()["uri"])
                if not database or database.is_file():
                    yield member


def delete_own_files(path: Path, keep_folder: bool = False) -> None:
    """The caller owns the folder. The records go last, each group's after those of its members."""
    files, folders, _ = _sort_out(path)
    last: list[Path | None] = []
    for member in map(RunFolder, reversed(members_of(path))):
        last += [member.record_file, member.inventory.file, member.path / ".owner.lock"]
    rank = {file: place for place, file in enumerate(last)}
    for file in sorted(files, key=lambda file: rank.get(file, -1)):
        file.unlink(missing_ok=True)
    for folder in folders:
        if not (keep_folder and folder == path):
            with suppress(OSError):  # It holds something that is kept.
                folder.rmdir()


def _sort_out(top: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """Returns our files, our folders with the deepest first, and what is the user's."""
    inventories = {member: Inventory(member) for member in members_of(top)}
    listed = {path for inventory in inventories.values() for path in inventory.paths()}
    listed |= inventories.keys()
    holders = {parent for path in listed for parent in path.parents}
    files: list[Path] = []
    folders: list[Path] = []

    def visit(path: Path, inventory: Inventory) -> list[Path]:
        """Returns what is kept there. A folder with nothing of ours counts as one thing."""
        inventory = inventories.get(path, inventory)
        is_ours = source_of(path) in listed or inventory.is_working_file(path)
        if path.is_symlink() or not path.is_dir():
            # A link that stands in the place of one of our folders was made by the user.
            if not is_ours or path in holders:
                return [path]
            files.append(path)
            return []
        count = len(files)
        kept = [found for child in sorted(path.iterdir()) for found in visit(child, inventory)]
        if is_ours or path in holders or len(files) > count:
            folders.append(path)
            return kept
        return [path]

    kept = visit(top, inventories[top])
    return files, folders, kept
