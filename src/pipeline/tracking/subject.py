"""A folder that becomes one MLflow run, and the tracker's notes on it in tracking.json."""

from __future__ import annotations

import hashlib
import json
import os
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel, ConfigDict

from pipeline.config.settings import TrackingOptions
from pipeline.record.files import without_credentials, write_text
from pipeline.record.folder import RESULT_FILE, RunFolder
from pipeline.record.locate import COMPARISON_FILE, SWEEP_FILE
from pipeline.tracking import address

NOTES_FILE = "tracking.json"


class Notes(BaseModel):
    model_config = ConfigDict(defer_build=True)

    key: str
    """Tags the MLflow run, so that one created just before a crash is found again."""
    host: str
    uri: str
    """Without credentials, as is `configured_uri`."""
    configured_uri: str
    experiment: str
    run_name: str
    tags: dict[str, str]
    register_as: dict[str, str] = {}
    """Registry names, by exporter, that were given after config.yaml was written."""
    experiment_id: str | None = None
    run_id: str | None = None
    delivered: dict[str, str] = {}
    """The digest of each file that MLflow has."""
    settled: str | None = None
    """The digest of the record when MLflow last had everything."""

    def page(self, server: str) -> str:
        return f"{server}/#/experiments/{self.experiment_id}/runs/{self.run_id}"


def digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:32]


class Subject:
    """A run, or a group of runs: a sweep or a comparison."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(os.path.normpath(path.absolute()))
        self.path = self.folder.path

    @property
    def is_group(self) -> bool:
        return not self.folder.holds_run()

    @property
    def record_file(self) -> Path | None:
        files = (self.path / name for name in (RESULT_FILE, SWEEP_FILE, COMPARISON_FILE))
        return next((file for file in files if file.is_file()), None)

    def record(self) -> dict[str, Any]:
        return dict(json.loads(self.record_file.read_bytes())) if self.record_file else {}

    def record_digest(self) -> str:
        return digest(self.record_file) if self.record_file else ""

    def update_record(self, **fields: Any) -> None:
        if not self.is_group:
            self.folder.update(**fields)
        elif self.record_file:
            text = json.dumps(self.record() | fields, indent=2, ensure_ascii=False)
            write_text(self.record_file, text + "\n")

    def group_lock(self) -> BaseFileLock:
        return FileLock(self.path / ".group.lock", timeout=1)

    def is_live(self) -> bool:
        if not self.is_group:
            return self.folder.is_live()
        try:
            with self.group_lock().acquire(timeout=0):
                return self.folder.is_live()
        except Timeout:
            return True

    def parent(self) -> Subject | None:
        for path in self.path.parents:
            if (path / NOTES_FILE).is_file() and (found := Subject(path)).is_group:
                return found if found.is_noted() else None
        return None

    def is_noted(self) -> bool:
        try:
            return bool(self.notes())
        except (FileNotFoundError, ValueError):
            return False

    def notes(self) -> Notes:
        return Notes.model_validate_json((self.path / NOTES_FILE).read_bytes())

    def note(self, **fields: Any) -> Notes:
        with FileLock(self.path / ".notes.lock"):
            known = self.notes().model_dump() if self.is_noted() else {}
            notes = Notes.model_validate(known | fields)
            write_text(self.path / NOTES_FILE, without_credentials(notes.model_dump_json(indent=2)))
            return notes

    def enrol(self, options: TrackingOptions) -> Notes:
        """Notes where this folder goes. The first store holds until `tracking.uri` changes."""
        record, parent = self.record(), self.parent()
        project = Path(record.get("project") or Path.cwd())
        configured = without_credentials(options.uri or "")
        fields: dict[str, Any] = {
            "host": socket.gethostname(),
            "configured_uri": configured,
            "tags": {key: str(value) for key, value in options.tags.items()},
            "settled": None,
        }
        if self.is_noted():
            source: Notes | None = self.notes()
        else:
            source = parent.notes() if parent else None
            default = os.environ.get("MLFLOW_EXPERIMENT_NAME") or project.name or "Default"
            fields |= {
                "key": uuid.uuid4().hex,
                "run_id": record.get("run_id"),
                "run_name": self.path.name,
                "experiment": source.experiment if source else default,
            }
        if source and configured in ("", source.configured_uri):
            fields["uri"] = address.after_move(source.uri, self.path)
        else:
            fields["uri"] = without_credentials(address.resolve(options.uri, project))
        chosen = {"experiment": options.experiment, "run_name": options.run_name}
        return self.note(**fields | {key: value for key, value in chosen.items() if value})

    def must_wait_for_sync(self) -> bool:
        """A cluster's trials outlive an interrupted sweep, so its host stays the only writer."""
        parent = self.parent()
        is_open = parent and parent.record().get("status") in ("running", "interrupted")
        home = parent.notes().host if parent and is_open else None
        return address.is_out_of_reach(self.notes().uri, home)

    def in_live_group(self) -> bool:
        parent = self.parent()
        return parent is not None and parent.is_live()

    def is_settled(self) -> bool:
        return self.is_noted() and self.notes().settled == self.record_digest()


def subjects(root: Path) -> Iterator[Subject]:
    """Every run and group at or below `root`, each group before its members."""
    subject = Subject(root)
    if subject.record_file:
        yield subject
    if subject.is_group:
        for child in sorted(root.glob("[!.]*")):
            # MLflow keeps its copies of result.json in RUN_ID/artifacts.
            is_copy = child.name == "artifacts" and len(root.name) == 32
            if child.is_dir() and not is_copy:
                yield from subjects(child)
