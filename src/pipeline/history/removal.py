"""Deletes runs, and nothing that lies beside or within them but is not theirs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pipeline.console import short_path
from pipeline.errors import RunError, UserError
from pipeline.record.folder import RunFolder
from pipeline.record.inventory import Inventory, source_of
from pipeline.record.locate import members_of
from pipeline.tracking import address
from pipeline.tracking.sync import request
from pipeline.tracking.tracked import TrackedFolder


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
