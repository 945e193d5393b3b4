"""Deletes runs without touching a user's files, and finds what else depends on those runs."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.core.console import short_path
from pipeline.core.errors import RunError, UserError
from pipeline.core.files import PARTIAL_SUFFIX
from pipeline.store.folder import RunFolder
from pipeline.store.frames import FRAME_NAME, FRAMES, is_stored_frame, readers_folder
from pipeline.store.inventory import RECORD_FILES, Inventory, source_of
from pipeline.store.lineage import parent_path
from pipeline.store.locate import RUN_ID, RUNS, members_of
from pipeline.store.tracking import address
from pipeline.store.tracking.mirroring import request
from pipeline.store.tracking.tracked import TrackedFolder
from pipeline.store.workflow import attempts_in, keep_only


class Removal:
    """Plans the removal of one run or group, and raises if it must not be removed."""

    def __init__(
        self, path: Path, only_checkpoints: bool = False, shared: Collection[Path] = ()
    ) -> None:
        """`shared` has the folders of workflows' stages that other workflows still use."""
        self.folder = TrackedFolder(path.resolve())
        self.only_checkpoints = only_checkpoints
        project = self._require_run()
        self.members = [TrackedFolder(member) for member in members_of(self.folder.path)]
        """The folder itself, then its sweeps and trials."""
        self.paths: list[Path] = []
        """The files to delete."""
        self.kept: list[Path] = []
        """What lies in the folder, but was not written by the run."""
        self.shared = [stage for stage in shared if stage.parent == self.folder.path]
        """With any of these the workflow stays, and only its other stages go."""
        self._require_idle()
        if only_checkpoints:
            for run in self.members:
                self.paths += run.inventory.files(within=run.checkpoints)
        else:
            self._require_removable(project)
            self.paths, _, self.kept = _sort_out(self.folder.path)
            self.paths = list(filter(self._goes, self.paths))
            self.members = [member for member in self.members if self._goes(member.path)]

    def _goes(self, path: Path) -> bool:
        if not self.shared:
            return True
        top = self.folder.path.joinpath(*path.relative_to(self.folder.path).parts[:1])
        return top not in self.shared and top in self._stages

    @functools.cached_property
    def _stages(self) -> set[Path]:
        return {self.folder.path / Path(each.folder).name for each in attempts_in(self.folder.path)}

    def size(self) -> int:
        """Returns the bytes that would be freed. A file with several hard links counts once."""
        found = (path.lstat() for path in self.paths if os.path.lexists(path))
        return sum({status.st_ino: status.st_size for status in found}.values())

    def carry_out(self, in_mlflow: bool = True) -> None:
        """Deletes from MLflow first and the records last, so it can be repeated after a kill."""
        with self.folder.owned():
            if self.only_checkpoints:
                for run in self.members:
                    run.discard_checkpoints()
                    with suppress(OSError):  # It holds a user's file.
                        run.checkpoints.rmdir()
                return
            if in_mlflow:
                self._delete_in_mlflow()
            # The folder may have changed while the user was being asked, so this looks again.
            delete_own_files(self.folder.path, only=self._goes)
            if self.shared:
                keep_only(self.folder.path, self.shared)

    def _require_run(self) -> Path:
        """Returns the run's project, and refuses a folder with another program's result.json."""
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
        path = self.folder.path
        return [RunFolder(above) for above in path.parents if path in members_of(above)]

    def _require_removable(self, project: Path) -> None:
        folder = self.folder
        groups = self._groups()
        if groups:
            raise UserError(
                f"{folder} is part of {groups[-1]}, whose results rest on it. Remove all of "
                f"{groups[-1]}, or free space with --checkpoints."
            )
        places = {"the project": project, "the current folder": Path.cwd()}
        database = address.sqlite_file(folder.notes().uri) if folder.has_notes() else None
        if database:
            places["MLflow's store"] = database
        for what, place in places.items():
            if place.is_relative_to(folder.path):
                raise UserError(f"{folder} holds {what}, so it is left alone.")

    def _delete_in_mlflow(self) -> None:
        for member in reversed(self.members):
            if not (member.has_notes() and member.notes().run_id) or member.is_copy():
                continue
            try:
                if not address.is_missing(member.destination()["uri"]):
                    request(member, "delete", long_timeout=True)
            except RunError as error:
                raise RunError(
                    f"{error}\n{short_path(self.folder.path)} is kept. Try again later, or "
                    "leave MLflow as it is with --keep-mlflow."
                ) from error


def delete_own_files(
    path: Path, keep_folder: bool = False, only: Callable[[Path], bool] = lambda path: True
) -> None:
    """Deletes the files of a folder that the caller owns, and each record after its members."""
    files, folders, _ = _sort_out(path)
    last: list[Path | None] = []
    for member in map(RunFolder, reversed(members_of(path))):
        last += [member.record_file, member.inventory.file, member.path / ".owner.lock"]
    rank = {file: place for place, file in enumerate(last)}
    for file in sorted(filter(only, files), key=lambda file: rank.get(file, -1)):
        file.unlink(missing_ok=True)
    for folder in filter(only, folders):
        if not (keep_folder and folder == path):
            with suppress(OSError):  # It holds something that is kept.
                folder.rmdir()


def _sort_out(top: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """Returns the run's files, its folders with the deepest first, and the user's paths."""
    inventories = {member: Inventory(member) for member in members_of(top)}
    listed = {path for inventory in inventories.values() for path in inventory.paths()}
    listed |= inventories.keys()
    holders = {parent for path in listed for parent in path.parents}
    files: list[Path] = []
    folders: list[Path] = []

    def visit(path: Path, inventory: Inventory) -> list[Path]:
        """Returns the user's paths there. A folder that is wholly theirs is one path."""
        inventory = inventories.get(path, inventory)
        is_ours = source_of(path) in listed or inventory.is_working_file(path)
        if path.is_symlink() or not path.is_dir():
            # A link that stands in the place of one of our folders was made by the user.
            if not is_ours or path in holders:
                return [path]
            files.append(path)
            return []
        if not is_ours and path not in holders and _is_run(path):
            return [path]  # The user has put another run here, whose list and locks are its own.
        count = len(files)
        kept = [found for child in sorted(path.iterdir()) for found in visit(child, inventory)]
        if is_ours or path in holders or len(files) > count:
            folders.append(path)
            return kept
        return [path]

    kept = visit(top, inventories[top])
    return files, folders, kept


class Dependents:
    """Finds the warm starts, the forks and the stored DataFrames that a removal affects."""

    def __init__(self, removed: Sequence[RunFolder]) -> None:
        """`removed` holds every run and group that is about to go, trials included."""
        self._removed = {folder.path: folder for folder in removed if folder.record_file}
        self._by_start = {_started_at(folder): folder for folder in self._removed.values()}
        self._projects = {path: _project_of(folder) for path, folder in self._removed.items()}
        self._frames = {
            self._projects[path] / FRAMES / name
            for path, folder in self._removed.items()
            for name in _frame_names(folder)
        }

    def children(self) -> Iterator[tuple[RunFolder, RunFolder]]:
        """Yields each remaining run that was started from a removed one, with that parent."""
        for run in filter(RunFolder.holds_run, self._others):
            with suppress(UserError, KeyError):  # It is damaged, or its parent stays.
                source, recorded = parent_path(run), run.read_result().parent
                if source is None:
                    continue
                place = (source.parent if source.is_file() else source).resolve()
                start = recorded.started_at if recorded else None
                # Its start identifies a parent that has since been moved or replaced.
                has_moved = start and _started_at(RunFolder(place)) != start
                yield run, self._by_start[start] if has_moved else self._removed[place]

    def forks(self) -> Iterator[tuple[RunFolder, RunFolder]]:
        """Yields each remaining fork of a removed run, with that parent."""
        for run in filter(RunFolder.holds_run, self._others):
            with suppress(UserError):  # A damaged run cannot say where it came from.
                fork = run.read_result().fork
                if fork and fork.started_at in self._by_start:
                    yield run, self._by_start[fork.started_at]

    def unused_frames(self) -> list[Path]:
        """Returns the stored DataFrames that only the removed runs read."""
        if not self._frames:
            return []
        used = {name for folder in self._others for name in _frame_names(folder)}
        unused = [frame for frame in sorted(self._frames) if frame.name not in used]
        return [frame for frame in unused if is_stored_frame(frame) and not self._readers(frame)]

    def delete_frames(self, frames: Sequence[Path]) -> None:
        """Deletes what `unused_frames` returned earlier. Call this once the runs are gone."""
        for frame in self._frames:
            for note in set(readers_folder(frame).glob("*")) - set(self._readers(frame)):
                note.unlink()
            if frame in frames and not self._readers(frame):
                frame.unlink(missing_ok=True)
                for folder in (readers_folder(frame), frame.parent):
                    with suppress(OSError):  # It holds something else.
                        folder.rmdir()

    def _readers(self, frame: Path) -> list[Path]:
        """Returns the notes of the remaining runs. A missing run counts, as it may have moved."""
        gone = set(map(repr, self._by_start))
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


def delete_if_unused(frame: Path) -> None:
    """Deletes a stored DataFrame that no run has read, and that no record in the project names."""
    if not is_stored_frame(frame) or any(readers_folder(frame).glob("*")):
        return
    folders = (RunFolder(path) for root in (RUNS, Path.cwd()) for path in _walk(root))
    if not any(frame.name in _frame_names(folder) for folder in folders):
        frame.unlink(missing_ok=True)


def _walk(root: Path) -> Iterator[Path]:
    for folder, inner, files in os.walk(root):
        # MLflow keeps its copies of the records in RUN_ID/artifacts.
        has_copies = RUN_ID.fullmatch(Path(folder).name) and inner == ["artifacts"]
        if has_copies or "pyvenv.cfg" in files:
            inner.clear()
        inner[:] = [name for name in inner if name != ".git" and not name.endswith(PARTIAL_SUFFIX)]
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
    """Returns the folder's project, which may have been moved or copied along with it."""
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
    """Returns the frames named in the config or the record, which covers pending trials."""
    names = set()
    for file in (folder.config_file, folder.record_file):
        if file and file.is_file():
            names |= set(FRAME_NAME.findall(file.read_text(encoding="utf-8", errors="replace")))
    return names
