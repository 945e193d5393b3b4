"""A folder that becomes one MLflow run, and the notes on its delivery in tracking.json."""

from __future__ import annotations

import hashlib
import json
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from pipeline.core.credentials import without_credentials
from pipeline.core.files import write_text
from pipeline.core.plugin.config import TrackingOptions
from pipeline.store.folder import NOTES_FILE, RunFolder
from pipeline.store.locate import REGISTRY, RUNS, all_folders
from pipeline.store.tracking import address

FETCHED = RUNS / ".models"
"""Holds the copies of the runs behind registered versions, as NAME/VERSION."""
MODEL_FILE = "MLmodel"
VERSION_FILE = "version.json"
SCORES_FILE = "evaluations.jsonl"
_RECORD_KEYS = ("delivered_record", "settled")  # Format 1 used the second name.


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True)  # Most commands use few of these.


class Home(_Model):
    """Where the folder was when it last wrote to MLflow. This tells the original from a copy."""

    host: str
    path: str
    inode: int
    """A folder keeps its inode in a move within a disk, and a copy gets another."""
    from_store: str | None
    """The path from a SQLite store, which stays the same when both are copied together."""
    in_group: str | None
    """The key of its sweep or comparison, and its path within that."""


class DeliveryNotes(_Model):
    key: str
    """Tags the MLflow run, so that one created just before a crash is found again."""
    home: Home | None = None
    host: str
    uri: str
    """This and `configured_uri` are stored without credentials."""
    configured_uri: str
    place_in_project: str | None = None
    """The path of a SQLite file that belongs to the project, and so moves with it."""
    experiment: str
    run_name: str
    tags: dict[str, str]
    register_as: dict[str, str] = {}
    """Registry names, by exporter, that were given after config.yaml was written."""
    system_metrics: bool = False
    upload_git_diff: bool = False
    outer_run_id: str | None = None
    """The run that `mlflow run` made for the command, which becomes this run's parent."""
    joins_outer_experiment: bool = False
    """The user named no experiment, so the outer run's takes the place of the default."""
    experiment_id: str | None = None
    run_id: str | None = None
    delivered: dict[str, str] = {}
    """The digest of each file that MLflow has."""
    delivered_metrics: list[str] = []
    """The keys of the metrics that MLflow has, so that a check need not read the journal."""
    delivered_record: str | None = Field(None, validation_alias=AliasChoices(*_RECORD_KEYS))
    """The digest of the record when MLflow last had everything."""

    def page(self, server: str) -> str:
        return f"{server}/#/experiments/{self.experiment_id}/runs/{self.run_id}"


class Version(_Model):
    """A version in MLflow's model registry."""

    name: str
    number: int
    run_id: str | None
    created: int
    source: str
    files: str | None
    """The folder among the run's artifacts that keeps the run as it was when it was registered."""
    weights_sha256: str | None

    @property
    def uri(self) -> str:
        return f"{REGISTRY}{self.name}/{self.number}"


class ScoredRows(_Model):
    source: str
    fingerprint: str


class Evaluation(_Model):
    """One use of `pipeline eval`, as a line of evaluations.jsonl."""

    time: float
    overrides: list[str]
    metrics: dict[str, dict[str, int | float | None]]
    id: str
    step: int
    weights_sha256: str
    model: str | None
    """The ID or the digest of the logged model that has these weights."""
    version: str | None
    """The registered version, if the command named one."""
    data: dict[str, ScoredRows]


def digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:32]


class TrackedFolder(RunFolder):
    """The folder of a run, or of a group of runs: a sweep or a comparison."""

    def __init__(self, path: Path) -> None:
        super().__init__(os.path.normpath(path.absolute()))
        self.system_file = self.path / "system.jsonl"

    @property
    def is_group(self) -> bool:
        return not self.holds_run()

    def record(self) -> dict[str, Any]:
        file = self.record_file
        return dict(json.loads(file.read_bytes())) if file else {}

    def record_digest(self) -> str:
        file = self.record_file
        return digest(file) if file else ""

    def record_run_id(self, run_id: str) -> None:
        """Stores the ID in the record. Tracking writes no other field there."""
        record, file = self.record(), self.record_file
        if record.get("run_id") == run_id:
            return
        if not self.is_group:
            self.update(run_id=run_id)
        elif file:
            text = json.dumps(record | {"run_id": run_id}, indent=2, ensure_ascii=False)
            write_text(file, text + "\n")

    def parent(self) -> TrackedFolder | None:
        for path in self.path.parents:
            if (path / NOTES_FILE).is_file() and TrackedFolder(path).is_group:
                group = TrackedFolder(path)
                return group if group.has_notes() else None
        return None

    def fetched_version(self) -> Version | None:
        """Returns the registered version of which this folder is a copy, if it is one."""
        file = self.path / VERSION_FILE
        if not (file.is_file() and self.inventory.owns(file)):
            return None
        return Version.model_validate_json(file.read_bytes())

    def mlflow_export(self) -> Path | None:
        """Returns the MLmodel file of the kept weights' export, if they have one."""
        paths = self.record().get("exports", {}).get(self.read_settings()["export_name"], {})
        files = (self.path / path / MODEL_FILE for path in paths.values())
        return next((file for file in files if self.inventory.files(file)), None)

    def evaluations(self) -> list[Evaluation]:
        file, found = self.path / SCORES_FILE, []
        if file.is_file() and self.inventory.owns(file):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError):  # Format 2 did not say what a line had scored.
                    found.append(Evaluation.model_validate_json(line))
        return found

    def has_notes(self) -> bool:
        try:
            return bool(self.notes())
        except (OSError, ValueError):
            return False

    def notes(self) -> DeliveryNotes:
        return DeliveryNotes.model_validate_json((self.path / NOTES_FILE).read_bytes())

    def note(self, **fields: Any) -> DeliveryNotes:
        with FileLock(self.path / ".notes.lock"):
            known = self.notes().model_dump(exclude_unset=True) if self.has_notes() else {}
            notes = DeliveryNotes.model_validate(known | fields)
            file = self.inventory.add(self.path / NOTES_FILE)
            write_text(file, notes.model_dump_json(indent=2, exclude_unset=True))
            return notes

    def note_destination(self, options: TrackingOptions) -> DeliveryNotes:
        """Notes where this folder goes. It keeps its first store until `tracking.uri` changes."""
        if self.is_copy():
            self.leave_original()
        record, parent = self.record(), self.parent()
        project = Path(record.get("project") or Path.cwd())
        configured = without_credentials(options.uri or "")
        fields: dict[str, Any] = {
            "host": socket.gethostname(),
            "configured_uri": configured,
            "tags": {key: str(value) for key, value in options.tags.items()},
            "system_metrics": options.system_metrics,
            "upload_git_diff": options.upload_git_diff,
            "delivered_record": None,
        }
        source = self if self.has_notes() else parent
        if source is not self:
            default = os.environ.get("MLFLOW_EXPERIMENT_NAME") or project.name or "Default"
            fields |= {
                "key": uuid.uuid4().hex,
                "run_id": record.get("run_id"),
                "run_name": self.path.name,
                "experiment": source.notes().experiment if source else default,
            }
        outer_run_id = os.environ.get("MLFLOW_RUN_ID")
        if source is None and outer_run_id:
            is_named = options.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
            fields |= {"outer_run_id": outer_run_id, "joins_outer_experiment": not is_named}
        if source and configured in ("", source.notes().configured_uri):
            fields |= source.destination()
        else:
            fields |= self.destination_at(address.resolve(options.uri, project), project)
        chosen = {"experiment": options.experiment, "run_name": options.run_name}
        fields |= {key: value for key, value in chosen.items() if value}
        return self.note(**fields, home=self._home(fields["uri"], parent))

    def is_copy(self) -> bool:
        """Returns whether the MLflow run in the notes may belong to another folder.

        A move to another disk or machine looks the same as a copy, and so counts as one.
        """
        if not self.has_notes():
            return False
        notes, parent = self.notes(), self.parent()
        then, now = notes.home, self._home(self.destination()["uri"], parent)
        if then is None:
            # Formats 1 and 2 noted only the host. The sender also looks for the original.
            is_in_project = self.path.is_relative_to(self.record().get("project") or self.path)
            return notes.host != now.host and not is_in_project and now.from_store is None
        # Any two of these agree after a rename, on a shared disk, or after a backup is restored.
        agreeing = [then.host == now.host, then.path == now.path, then.inode == now.inode]
        if sum(agreeing) >= 2 or (now.from_store and now.from_store == then.from_store):
            return False
        return not (parent and now.in_group == then.in_group and not parent.is_copy())

    def leave_original(self) -> None:
        """Gives up the original's MLflow run, so that the next delivery makes a new one."""
        parent = self.parent()
        if parent and parent.is_copy():
            parent.leave_original()
        home = self._home(self.destination()["uri"], parent)
        self.note(key=uuid.uuid4().hex, run_id=None, home=home, delivered={}, delivered_record=None)

    def _home(self, uri: str, parent: TrackedFolder | None) -> Home:
        real, database = self.path.resolve(), address.sqlite_file(uri)
        return Home(
            host=socket.gethostname(),
            path=str(real),
            inode=real.stat().st_ino,
            from_store=database and os.path.relpath(real, database.parent),
            in_group=parent and f"{parent.notes().key}/{self.path.relative_to(parent.path)}",
        )

    def destination(self) -> dict[str, Any]:
        """Returns the notes' fields that name the store, corrected if the store has moved."""
        notes, project = self.notes(), Path(self.record().get("project") or ".")
        place = notes.place_in_project
        if "place_in_project" not in notes.model_fields_set:  # Format 1 did not note it.
            place = address.place_in_project(notes.uri, project, project)
            if place and not any((parent / place).is_file() for parent in self.path.parents):
                place = address.place_in_project(notes.uri, self.path, project)
        return {"uri": address.after_move(notes.uri, self.path, place), "place_in_project": place}

    def destination_at(self, uri: str, project: Path) -> dict[str, Any]:
        place = address.place_in_project(uri, self.path, project)
        return {"uri": without_credentials(uri), "place_in_project": place}

    def must_wait_for_sync(self) -> bool:
        """Returns whether another host must deliver this folder to its SQLite store.

        A cluster's trials outlive an interrupted sweep, so the sweep's host stays the only writer.
        """
        parent = self.parent()
        is_open = parent and not parent.read_state().is_done
        home = parent.notes().host if parent and is_open else None
        return address.is_on_another_host(self.notes().uri, home)

    def in_live_group(self) -> bool:
        parent = self.parent()
        return parent is not None and parent.is_live()

    def is_delivered(self) -> bool:
        return self.has_notes() and self.notes().delivered_record == self.record_digest()


def tracked_folders(root: Path) -> Iterator[TrackedFolder]:
    return map(TrackedFolder, all_folders(root))
