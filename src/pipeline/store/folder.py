"""The folder of a run, a sweep or a comparison: where its files are, and who may write them."""

import errno
import json
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock, Timeout

from pipeline.core.config.stored import from_stored, settings_of, to_stored
from pipeline.core.console import short_path
from pipeline.core.errors import RunError, UserError
from pipeline.core.files import PARTIAL_SUFFIX, replacing, write_text
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Schema
from pipeline.core.processes import Killed
from pipeline.store.frames import note_reader
from pipeline.store.inventory import RECORD_FILES, Inventory
from pipeline.store.result import Result, State, read_record

RESULT_FILE = "result.json"
SWEEP_FILE = "sweep.json"
COMPARISON_FILE = "comparison.json"
WORKFLOW_FILE = "workflow.json"
STAGE_RECORDS = ".stages"
"""This folder in a workflow's has a record of each stage that the workflow ran."""
LOG_FILE = "output.log"
KILLED = "The process was killed: by a signal, for lack of memory, or with its machine."
NOTES_FILE = "tracking.json"
HISTORY_FILE = "history.yaml"
# A new run refuses a folder that has one of these names, since it would write or read that file.
_NAMES_OF_ALL = (*RECORD_FILES, NOTES_FILE, "metrics.jsonl", "system.jsonl", "provenance", "code")
NAMES_OF_A_RUN = (
    *("config.yaml", "schema.json", "model.safetensors", "model.state", "rows.npz", "inputs.jsonl"),
    *("sample.npy", "sample.parquet", "sample_outputs.safetensors", HISTORY_FILE),
    *("checkpoints", "export", "files", "plots"),
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()
        self.config_file = self.path / "config.yaml"
        self.result_file = self.path / RESULT_FILE
        self.schema_file = self.path / "schema.json"
        self.journal_file = self.path / "metrics.jsonl"
        self.traceback_file = self.path / "traceback.txt"
        self.checkpoints = self.path / "checkpoints"
        self.exports = self.path / "export"
        self.files = self.path / "files"
        self.plots = self.path / "plots"
        self.inventory = Inventory(self.path)

    def __str__(self) -> str:
        """Returns the path as the user would type it in a command."""
        return shlex.quote(short_path(self.path))

    def weights_file(self, spec: str | None = None) -> Path:
        """Returns the file of the kept weights, or of those that were best on `spec`."""
        return self.path / (f"model_{spec}.safetensors" if spec else "model.safetensors")

    def state_file(self, spec: str | None = None) -> Path:
        """Returns the file with the rest of a user's Lightning checkpoint for those weights."""
        return self.weights_file(spec).with_suffix(".state")

    @property
    def record_file(self) -> Path | None:
        files = (self.path / name for name in RECORD_FILES)
        return next((file for file in files if file.is_file()), None)

    def holds_run(self) -> bool:
        return self.result_file.is_file()

    def require_vacant(self) -> None:
        """Refuses a folder in which a new run would overwrite anything."""
        if self.holds_run():
            raise UserError(
                f"{self} holds a run already. Continue it with `pipeline resume {self}`, "
                "or choose another hydra.run.dir."
            )
        self.require_free(NAMES_OF_A_RUN, "hydra.run.dir")

    def require_free(self, names: Sequence[str], option: str) -> None:
        """Refuses a folder in which a user's file has one of these names."""
        if self.path.is_file():
            raise UserError(f"{self} is in the way. Choose another {option}.")
        for path in (self.path / name for name in (*names, *_NAMES_OF_ALL)):
            if self.inventory.is_foreign(path) and not self.inventory.files(within=path):
                raise UserError(f"{short_path(path)} is in the way. Choose another {option}.")

    def make(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot make the folder {self}: {error.strerror}. Choose another hydra.run.dir."
            ) from error

    def remove_leftovers(self) -> None:
        """Deletes the traceback and the unfinished files of an earlier attempt."""
        if self.traceback_file.exists():
            self.inventory.discard(self.traceback_file)
        for place in (self.path, self.checkpoints):
            for leftover in place.glob(f".*{PARTIAL_SUFFIX}"):
                if self.inventory.is_working_file(leftover):
                    shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

    def discard_checkpoints(self) -> None:
        for path in self.inventory.files(within=self.checkpoints):
            self.inventory.discard(path)

    @contextmanager
    def _explaining_disk_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            ours = str(error.filename).startswith(str(self.path))
            if error.errno in _NO_ROOM or (ours and isinstance(error, PermissionError)):
                message = f"Cannot write to {self}: {error.strerror}. What was saved is safe."
                raise RunError(message) from error
            raise

    def begin(self, config: Config, result: Result) -> None:
        """Writes config.yaml and result.json in quick succession, since a resume needs both."""
        result.started_at, result.project = time.time(), result.project or str(Path.cwd())
        result.overrides = [config.hide(text) for text in config.overrides]
        result.objective_name = config.objective
        result.data_source = config.hide(result.data_source)
        if result.data_fingerprint:
            note_reader(str(getattr(config.data, "path", "")), self.path, result.started_at)
        staged = self.path / f".result{PARTIAL_SUFFIX}"
        write_text(staged, _as_text(result))
        self.write_config(config)
        staged.replace(self.result_file)

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Keeps other processes out, and lists what this one writes in the folder.

        The system frees the lock when its holder dies.
        """
        lock = FileLock(self.path / ".owner.lock")
        with self._explaining_disk_faults():
            try:
                lock.acquire(timeout=1)  # Another process's `is_live` holds the lock briefly.
            except Timeout:
                raise UserError(f"{self} is in use by another process. Wait, or stop it.") from None
            try:
                self.inventory.forget_missing()
                with self.inventory.recording():
                    yield
            finally:
                with suppress(OSError):  # A full disk must not hide the block's own error.
                    self.inventory.forget_missing()
                lock.release()

    def is_live(self) -> bool:
        try:
            with FileLock(self.path / ".owner.lock", timeout=0):
                return False
        except Timeout:
            return True

    def read_state(self) -> State:
        return read_record(self.record_file or self.result_file, State, "run folder")

    def mark_if_killed(self) -> bool:
        """Records the end of a run or group that says it is running, but has no process."""
        file = self.record_file
        if not file or self.read_state().status != "running" or self.is_live():
            return False
        # A resume may just have taken the folder.
        with suppress(UserError), self.owned(), self._record_lock():
            state = self.read_state()
            if state.status == "running":
                state.fail(Killed(KILLED))
                written = [path for path in (file, self.journal_file) if path.exists()]
                state.ended_at = max(path.stat().st_mtime for path in written)
                write_text(file, json.dumps(state.model_dump(), indent=2) + "\n")
                return True
        return False

    def record_failure(self, config: Config, error: BaseException) -> bool:
        """Records an error that the run could not record itself. Returns whether it did."""
        before = self.read_result() if self.holds_run() else None
        is_running = before and before.status == "running"
        is_new_failure = not isinstance(error, KeyboardInterrupt) and not (
            before and before.is_done
        )
        if not (is_running or is_new_failure):
            return False
        self.make()
        with suppress(UserError), self.owned():  # Another process may have taken it over.
            if not before:
                self.begin(config, Result())
            with self.editing() as result:
                result.fail(error, config.hide)
            return True
        return False

    def read_result(self) -> Result:
        return read_record(self.result_file, Result, "run folder")

    def write_result(self, result: Result) -> None:
        write_text(self.result_file, _as_text(result))

    def update(self, **fields: Any) -> None:
        with self._record_lock():
            self.write_result(Result.model_validate(self.read_result().model_dump() | fields))

    @contextmanager
    def editing(self) -> Iterator[Result]:
        with self._record_lock():
            result = self.read_result()
            yield result
            self.write_result(result)

    def _record_lock(self) -> BaseFileLock:
        """Guards result.json, where the sender writes `run_id` and the owner all the rest."""
        return FileLock(self.path / ".result.lock")

    def write_config(self, config: Config) -> None:
        text = yaml.dump(
            to_stored(config), None, yaml.CSafeDumper, sort_keys=False, allow_unicode=True
        )
        write_text(self.config_file, text)

    def read_settings(self) -> dict[str, Any]:
        """Returns the config as plain values, which needs none of the run's plugins."""
        self.read_result()  # Refuses a newer format.
        return settings_of(self.read_stored())

    def read_stored(self) -> dict[str, Any]:
        try:
            return dict(yaml.load(self.config_file.read_bytes(), yaml.CSafeLoader))
        except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
            raise UserError(f"Cannot read {short_path(self.config_file)}: {error}") from error

    def read_config(self, overrides: Sequence[str] = ()) -> Config:
        result = self.read_result()
        return from_stored(self.read_stored(), self.path, result, overrides)

    def write_schema(self, schema: Schema) -> None:
        for name, content in schema.files.items():
            self.files.mkdir(exist_ok=True)
            with replacing(self.files / name) as partial:
                partial.write_bytes(content)
        write_text(self.schema_file, schema.model_dump_json())

    def read_schema(self) -> Schema:
        if not self.schema_file.is_file():
            raise UserError(f"{self} has no schema.json: it ended before training began.")
        found = self.inventory.files(within=self.files)
        if self.inventory.is_incomplete():  # An earlier release did not list these files.
            found = [file for file in self.files.glob("[!.]*") if file.is_file()]
        files = {file.name: file.read_bytes() for file in found}
        schema = Schema.model_validate_json(self.schema_file.read_bytes())
        return schema.model_copy(update={"files": files})


def _as_text(result: Result) -> str:
    return result.model_dump_json(indent=2) + "\n"
