"""Deletes runs, and nothing that lies beside or within them but is not theirs."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from pipeline.console import short_path
from pipeline.errors import RunError, UserError
from pipeline.record.folder import RunFolder
from pipeline.record.locate import all_folders
from pipeline.tracking import address
from pipeline.tracking.sync import request
from pipeline.tracking.tracked import TrackedFolder, tracked_folders

# Whatever their dates: a copy gets new ones, and some of these are written after the run.
OUR_NAMES = (
    *("result.json", "sweep.json", "comparison.json", "tracking.json", "schema.json"),
    *("config.yaml", "multirun.yaml", "metrics.jsonl", "system.jsonl", "traceback.txt"),
    *("model.safetensors", "model_*.safetensors", "sample.*", "ranking.csv", "report.html"),
    *("checkpoints", "export", "plots", "provenance", "files", "tables", "figures", "tensorboard"),
    *("output.log", "train.log", ".hydra", ".submitit", ".*.lock", ".*.partial"),
)
SLACK_SECONDS = 2


class Removal:
    """What removing one run or group would delete. Making one refuses what must not go."""

    def __init__(self, path: Path, only_checkpoints: bool = False) -> None:
        self.folder = TrackedFolder(path.resolve())
        self.members = list(tracked_folders(self.folder.path))
        self.only_checkpoints = only_checkpoints
        self.kept: list[Path] = []
        """What lies in the folder, but was not written by the run."""
        project = self._require_run()
        self._require_idle()
        if only_checkpoints:
            self.paths = [run.checkpoints for run in self.members if run.checkpoints.is_dir()]
        else:
            self._require_removable(project)
            self.paths = [path for member in self.members for path in self._own_paths(member)]

    def size(self) -> int:
        return _size(self.paths)

    def carry_out(self, in_mlflow: bool = True) -> None:
        """MLflow comes first, and the records last, so that a removal cut short can be repeated."""
        with self.folder.owned():
            if in_mlflow and not self.only_checkpoints:
                self._delete_in_mlflow()
            records = [member.record_file for member in reversed(self.members)]
            rank = {record: place for place, record in enumerate(records)}
            for path in sorted(self.paths, key=lambda path: rank.get(path, -1)):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                elif path.suffix != ".lock":
                    path.unlink(missing_ok=True)
        if not self.only_checkpoints:
            for member in reversed(self.members):
                for lock in member.path.glob(".*.lock"):
                    lock.unlink()
                for path in (member.path, *member.path.parents):
                    if path.is_relative_to(self.folder.path):
                        with suppress(OSError):  # It holds something that is kept.
                            path.rmdir()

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
            if folder.is_live():
                raise UserError(f"{folder} is running. Stop it first, or wait for its end.")

    def _groups(self) -> list[RunFolder]:
        above = map(RunFolder, self.folder.path.parents)
        return [folder for folder in above if folder.record_file and not folder.holds_run()]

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

    def _own_paths(self, member: TrackedFolder) -> Iterator[Path]:
        """What has one of our names, or was written while the run lived, as by a plugin."""
        start, end = float("inf"), 0.0
        with suppress(UserError):
            state = member.read_state()
            start = state.started_at - SLACK_SECONDS
            end = (state.ended_at or _last_write(member)) + SLACK_SECONDS
        for path in sorted(member.path.iterdir()):
            is_ours = any(fnmatch(path.name, name) for name in OUR_NAMES)
            if not path.is_symlink() and next(all_folders(path), None):
                self.kept += [] if member.is_group else [path]
            elif is_ours or start <= path.lstat().st_mtime <= end:
                yield path
            else:
                self.kept.append(path)

    def _delete_in_mlflow(self) -> None:
        for member in reversed(self.members):
            if not (member.has_notes() and member.notes().run_id):
                continue
            database = address.sqlite_file(member.destination()["uri"])
            if database and not database.is_file():
                continue
            if error := request(member, None, True, "delete"):
                raise RunError(
                    f"{error}\n{short_path(self.folder.path)} is kept. Try again later, or "
                    "leave MLflow as it is with --keep-mlflow."
                )


def _last_write(folder: RunFolder) -> float:
    files = (folder.record_file, folder.journal_file)
    return max(file.stat().st_mtime for file in files if file and file.exists())


def _size(paths: Iterable[Path]) -> int:
    """A file with several links counts once."""
    inside = ([path] if path.is_symlink() else [path, *path.rglob("*")] for path in paths)
    found = (file.lstat() for files in inside for file in files if not file.is_dir())
    return sum({status.st_ino: status.st_size for status in found}.values())
