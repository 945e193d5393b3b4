"""Uploads what MLflow still lacks of one folder. Any call may be cut short and repeated.

This module imports MLflow, so only the sender's process imports it.
"""

import json
import shlex
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Dataset, DatasetInput, Experiment, InputTag, Metric, Param, Run, RunTag
from mlflow.tracking.registry import UnsupportedModelRegistryStoreURIException

from pipeline.core.compat import mlflow as compat
from pipeline.core.credentials import without_credentials
from pipeline.core.errors import RunError, UserError
from pipeline.core.files import as_csv, replacing, write_text
from pipeline.store.folder import WORKFLOW_FILE
from pipeline.store.journal import JournalEntry, read_journal
from pipeline.store.tracking import address, artifacts, describe, versions
from pipeline.store.tracking.tracked import TrackedFolder, tracked_folders
from pipeline.store.workflow import WorkflowRecord, read_workflow

STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "pruned": "KILLED"}
ENTRIES_PER_BATCH = 1000
RANKING_FILE = "ranking.csv"

_opening = threading.RLock()
_inodes: dict[Path, int] = {}


class Sender:
    def __init__(self, folder: TrackedFolder, uri: str) -> None:
        self.folder = folder
        self.uri = uri
        self._is_open = False

    def begin(self) -> None:
        """Only makes sure that the run exists, since training waits for this."""
        self._with_run(lambda: None)

    def send_journal(self) -> None:
        self._with_run(self._send_journal, self._flush)

    def finish(self) -> None:
        self._with_run(self._deliver, running=False)

    def check(self) -> None:
        """Restores a deleted run, and notes it if the store has lost anything that it was sent."""
        folder = self.folder
        with FileLock(folder.path / ".sender.lock"):
            client = self._client = connect(self.uri)
            run = self._find()
            if run is None:
                folder.note(delivered_record=None)
                return
            if self._is_copy(run):
                # A copy needs its own run if the original's is deleted or has another parent.
                is_shown = run.info.lifecycle_stage != "deleted"
                if not (is_shown and self._parent_tag().items() <= run.data.tags.items()):
                    folder.leave_original()
                return
            is_deleted = run.info.lifecycle_stage == "deleted"
            if is_deleted:
                _require_active(client, client.get_experiment(run.info.experiment_id))
                folder.note(delivered_record=None)
                client.restore_run(run.info.run_id)
            models = artifacts.logged_models(client, run)
            lacking, has_models = artifacts.check(client, run, folder, models)
            if is_deleted or lacking or not (has_models and self.matches(run)):
                delivered = folder.notes().delivered
                kept = {name: value for name, value in delivered.items() if name not in lacking}
                folder.note(delivered_record=None, delivered=kept)

    def delete(self) -> None:
        self.folder.note(delivered_record=None, delivered={})
        client = self._client = connect(self.uri)
        run = self._find()
        if run and not self._is_copy(run) and self._is_known_owner(run):
            artifacts.delete_copies(client, run)
            if run.info.lifecycle_stage != "deleted":
                client.delete_run(run.info.run_id)

    def matches(self, run: Run) -> bool:
        """Returns whether the run has the folder's status, end time, metric names and parent."""
        state, keys = self.folder.read_state(), self.folder.notes().delivered_metrics
        if not keys:  # Formats 1 and 2 did not note them.
            entries = (entry for journal in self._journals() for entry in read_journal(journal))
            keys = list({describe.legal_key(name) for entry in entries for name in entry.metrics})
        return (
            run.info.status == STATUSES.get(state.status, "FAILED")
            and (not state.ended_at or run.info.end_time == _milliseconds(state.ended_at))
            and run.data.metrics.keys() >= set(keys)
            and self._parent_tag().items() <= run.data.tags.items()
        )

    def _with_run(self, *steps: Callable[[], None], running: bool = True) -> None:
        with FileLock(self.folder.path / ".sender.lock"):
            if self.folder.is_delivered():  # Its group sent it while this waited for the lock.
                return
            # After a failure, what arrived is unknown, so the next call asks MLflow.
            was_open, self._is_open = self._is_open, False
            if not was_open:
                self._open(running)
            for step in steps:
                step()
            self._is_open = True

    def _open(self, running: bool) -> None:
        folder, self._client = self.folder, connect(self.uri)
        run = self._find()
        if run and self._is_copy(run):
            folder.leave_original()
            run = None
        notes = folder.notes()
        self._run = run = run or self._create()
        self._run_id: str = run.info.run_id
        self._tags: dict[str, str] = dict(run.data.tags)
        self._steps: dict[str, set[int]] = {}
        self._last: dict[Path, tuple[int, JournalEntry]] = {}
        """By journal: the last line that was sent, and where it starts."""
        self._has_settings = False
        # Each call to the store has a fixed cost, so these go together in `_flush`.
        self._metrics: list[Metric] = []
        self._params: list[Param] = []
        self._changed_tags: dict[str, str] = {}
        if (notes.run_id, notes.experiment_id) != (self._run_id, run.info.experiment_id):
            folder.note(run_id=self._run_id, experiment_id=run.info.experiment_id, delivered={})
        # A running group writes its own record, and takes the ID from the notes.
        if not folder.is_group:
            folder.record_run_id(self._run_id)
        if running and run.info.status != "RUNNING" and run.info.lifecycle_stage != "deleted":
            self._client.update_run(self._run_id, "RUNNING")

    def _get_run(self, run_id: str | None) -> Run | None:
        return artifacts.unless_missing(self._client.get_run, run_id) if run_id else None

    def _find(self) -> Run | None:
        notes = self.folder.notes()
        run = self._get_run(notes.run_id)
        if run or not notes.experiment_id:
            return run
        experiment = _experiment_id(self._client, notes.experiment)
        found = self._client.search_runs([experiment], f"tags.`pipeline.key` = '{notes.key}'")
        return found[0] if found else None

    def _is_copy(self, run: Run) -> bool:
        """Returns whether the run belongs to another folder, of which this one is a copy."""
        owner = TrackedFolder(Path(run.data.tags.get("pipeline.folder") or self.folder.path))
        return self.folder.is_copy() or (
            owner.has_notes()
            and not owner.path.samefile(self.folder.path)
            and owner.notes().run_id == run.info.run_id
            and owner.destination()["uri"] == self.folder.destination()["uri"]
        )

    def _is_known_owner(self, run: Run) -> bool:
        """Returns whether the run is this folder's. For formats 1 and 2, its tag must say so."""
        if self.folder.notes().home:
            return True
        tagged, path = Path(run.data.tags.get("pipeline.folder", "")), self.folder.path
        database = address.sqlite_file(self.uri)
        if database and path.is_relative_to(database.parent):  # The project may have been moved.
            place = path.relative_to(database.parent).parts
            return tagged.parts[-len(place) :] == place
        is_same_host = self.folder.notes().host == socket.gethostname()
        return is_same_host and tagged.resolve() == path.resolve()

    def _create(self) -> Run:
        tags = describe.tags(self.folder) | self._parent_tag()
        outer = self._get_run(self.folder.notes().outer_run_id)
        if outer and outer.info.lifecycle_stage != "deleted":
            tags["mlflow.parentRunId"] = outer.info.run_id
            if self.folder.notes().joins_outer_experiment:
                theirs = self._client.get_experiment(outer.info.experiment_id)
                self.folder.note(experiment=theirs.name)
        name, parent = self.folder.notes().experiment, self._parent()
        if parent and parent.notes().experiment == name and parent.is_live():
            experiment = str(parent.notes().experiment_id)
        else:
            experiment = _experiment_id(self._client, name)
        # From here on the run may exist, whether or not an answer comes.
        self.folder.note(experiment_id=experiment)
        started_at = self.folder.record().get("started_at")
        return self._client.create_run(experiment, _milliseconds(started_at), tags)

    def _parent(self) -> TrackedFolder | None:
        parent = self.folder.parent()
        return parent if parent and parent.notes().uri == self.folder.notes().uri else None

    def _parent_tag(self) -> dict[str, str]:
        parent = self._parent()
        if parent is None:
            return {}
        if not parent.notes().run_id:
            Sender(parent, self.uri).begin()
        return {"mlflow.parentRunId": str(parent.notes().run_id)}

    def _add_settings(self) -> None:
        self._has_settings = True
        params = describe.params(self.folder).items()
        self._params = [Param(k, value) for k, value in params if k not in self._run.data.params]
        self._add_tags(describe.tags(self.folder) | self._parent_tag())
        record = self.folder.record()
        has_data = self._run.inputs and self._run.inputs.dataset_inputs
        fingerprint = record.get("data_fingerprint")
        if fingerprint and not has_data:
            source = record.get("data_source") or "data"
            name = source.rpartition("/")[2][: describe.MAX_KEY] or "data"
            data = Dataset(name, fingerprint[:32], "local", json.dumps({"uri": source}))
            context = InputTag("mlflow.data.context", "training")
            self._client.log_inputs(self._run_id, [DatasetInput(data, [context])])

    def _add_tags(self, tags: dict[str, str]) -> None:
        self._changed_tags |= dict(tags.items() - self._tags.items())
        self._tags |= tags

    def _flush(self) -> None:
        if not self._has_settings:
            self._add_settings()
        tags = [RunTag(*item) for item in self._changed_tags.items()]
        self._client.log_batch(self._run_id, self._metrics, self._params, tags, synchronous=True)
        self._metrics, self._params, self._changed_tags = [], [], {}

    def _send_journal(self) -> None:
        """Sends whole batches, and leaves the rest for `_flush`."""
        for journal in self._journals():
            offset = self._resume_offset(journal)
            entries = read_journal(journal, offset)
            while batch := list(islice(entries, ENTRIES_PER_BATCH)):
                self._add_metrics(batch)
                if len(batch) == ENTRIES_PER_BATCH:
                    self._flush()
                self._last[journal] = (batch[-2].end if len(batch) > 1 else offset, batch[-1])
                offset = batch[-1].end

    def _journals(self) -> list[Path]:
        journals = (self.folder.journal_file, self.folder.system_file)
        return [journal for journal in journals if self.folder.inventory.owns(journal)]

    def _resume_offset(self, journal: Path) -> int:
        """Returns the offset past the last line sent, or 0 if a resume has cut the journal."""
        if journal not in self._last:
            return 0
        start, last = self._last[journal]
        try:
            found = next(read_journal(journal, start), None)
        except (ValueError, TypeError):
            return 0
        return last.end if found and (found.time, found.end) == (last.time, last.end) else 0

    def _add_metrics(self, entries: Iterable[JournalEntry], model_id: str | None = None) -> None:
        """Queues the (key, step) pairs that MLflow lacks."""
        for entry in entries:
            for name, value in entry.metrics.items():
                key = describe.legal_key(name)
                if key != name:
                    self._add_tags(describe.fitted({f"name.{key}": name}))
                steps = self._steps_sent(key)
                if entry.step not in steps:
                    steps.add(entry.step)
                    when = _milliseconds(entry.time)
                    self._metrics.append(Metric(key, value, when, entry.step, model_id=model_id))

    def _steps_sent(self, key: str) -> set[int]:
        if key not in self._steps:
            exists = key in self._run.data.metrics
            history = self._client.get_metric_history(self._run_id, key) if exists else []
            self._steps[key] = {metric.step for metric in history}
        return self._steps[key]

    def _deliver(self) -> None:
        self.folder.record_run_id(self._run_id)
        record_digest, delivered = self.folder.record_digest(), self.folder.notes().delivered
        sent = None
        try:
            if self._run.info.lifecycle_stage != "deleted":  # Only `check` restores a run.
                self._send_everything(delivered)
            sent = record_digest
        finally:
            self.folder.note(
                delivered=delivered, delivered_metrics=sorted(self._steps), delivered_record=sent
            )

    def _send_stages(self, workflow: WorkflowRecord) -> None:
        """Logs each stage's inputs as datasets, with the stage as their context."""
        inputs = []
        for label, path, digest in workflow.datasets():
            name, source = f"{label}: {path}"[-describe.MAX_KEY :], json.dumps({"uri": path})
            context = InputTag("mlflow.data.context", label[: describe.MAX_KEY])
            inputs.append(DatasetInput(Dataset(name, digest, "local", source), [context]))
        if inputs:
            self._client.log_inputs(self._run_id, inputs)
        states = {
            f"stage.{stage.label}": f"{stage.status} {stage.result.path if stage.result else ''}"
            for stage in workflow.stages
        }
        self._add_tags(describe.fitted({key: text.strip() for key, text in states.items()}))

    def _send_everything(self, delivered: dict[str, str]) -> None:
        folder, record = self.folder, self.folder.record()
        self._send_journal()
        if (folder.path / WORKFLOW_FILE).is_file():
            self._send_stages(read_workflow(folder.path))
        ranking, ranking_file = describe.ranking(record), folder.path / RANKING_FILE
        if ranking and not folder.inventory.is_foreign(ranking_file):
            write_text(folder.inventory.add(ranking_file), as_csv(ranking))
        model, refusal = None, None
        try:
            model = artifacts.upload(self._client, self._run, folder, delivered)
            versions.register_if_asked(self._client, self._run, folder, model)
        except Exception as error:  # Each artifact store has its own errors. This is raised below.
            if isinstance(cause(error), TimeoutError):
                raise
            # An artifact store or a registry that refuses must not leave the run RUNNING.
            refusal = error
        ended_at = record.get("ended_at") or time.time()
        # A group logs its scores at the number of its members, which grows when it is extended.
        step = len(list(tracked_folders(folder.path))) - 1 if folder.is_group else record["steps"]
        summary = describe.summary(record)
        if model and not model.metrics:
            # A model that was exported later needs the scores too. MLflow drops the duplicates.
            for name in summary:
                self._steps_sent(describe.legal_key(name)).discard(step)
        self._add_metrics(
            [JournalEntry(step, ended_at, summary, 0)], model.model_id if model else None
        )
        self._add_tags(describe.tags(folder))
        self._flush()
        for key in ("error", "failure_kind"):
            if f"pipeline.{key}" in self._tags and not record.get(key):
                self._client.delete_tag(self._run_id, f"pipeline.{key}")
        status = STATUSES.get(record.get("status", ""), "FAILED")
        self._client.set_terminated(self._run_id, status, _milliseconds(ended_at))
        if refusal:
            raise refusal


def _milliseconds(seconds: float | None) -> int:
    return round((seconds or time.time()) * 1000)


def find_intact(client: MlflowClient, paths: list[Path]) -> list[Path]:
    """Returns the delivered folders of which the store still has everything.

    Two searches cover them all. The others need `Sender.check`, which says what is wrong.
    """
    notes = {path: TrackedFolder(path).notes() for path in paths}
    experiments = list({str(each.experiment_id) for each in notes.values()})
    query = f"attributes.run_id IN ({', '.join(repr(each.run_id) for each in notes.values())})"
    found = artifacts.all_pages(partial(client.search_runs, experiments, query))
    runs = {run.info.run_id: run for run in found}
    models = artifacts.logged_models(client, *found) if found else None
    intact = []
    for path, each in notes.items():
        if each.run_id in runs:
            run, folder = runs[each.run_id], TrackedFolder(path)
            own = models and [model for model in models if model.source_run_id == each.run_id]
            with suppress(UserError, OSError, ValueError):
                lacking, has_models = artifacts.check(client, run, folder, own)
                if has_models and not lacking and Sender(folder, client.tracking_uri).matches(run):
                    intact.append(path)
    return intact


def warm_up(uri: str) -> None:
    """Does the slow part of `connect` and leaves nothing on disk, since no run may follow."""
    database = address.sqlite_file(uri)
    if database and not _holds_data(database):
        with _opening:
            compat.blank_database()
    else:
        connect(uri).search_experiments(max_results=1)


def connect(uri: str) -> MlflowClient:
    with _opening:
        if not address.is_http(uri):
            compat.disable_database_retries()
        database = address.sqlite_file(uri)
        if database:
            _require_readable_path(uri, database)
            artifacts = str(address.artifact_root(uri))
            if not _holds_data(database):
                _create_database(database, artifacts)
            # A notebook may delete runs/ between runs, and open connections keep the old file.
            inode = database.stat().st_ino
            if _inodes.setdefault(database, inode) != inode:
                compat.close_connections(uri, artifacts)
                _inodes[database] = inode
        try:
            client = MlflowClient(uri)
        except UnsupportedModelRegistryStoreURIException as error:  # A tracking URI raises it too.
            raise RunError("a store's URI must begin like https:// or sqlite:///") from error
        if database:
            compat.move_artifact_root(database, artifacts)
        return client


def _require_readable_path(uri: str, database: Path) -> None:
    """SQLAlchemy 2.0 takes a quoted path as it stands, and would make a file of that name."""
    if "%" in uri.partition("?")[0] and version("sqlalchemy").startswith("2.0."):
        raise RunError(
            f"the path {database} holds % or ?, which needs SQLAlchemy 2.1. Upgrade it, or choose "
            "a store with another path"
        )


def _experiment_id(client: MlflowClient, name: str) -> str:
    if address.is_databricks(client.tracking_uri) and not name.startswith("/"):
        name = f"/Users/{compat.databricks_user(client.tracking_uri)}/{name}"
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        # The tag opens the UI on runs rather than on traces.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        root = address.artifact_root(client.tracking_uri)
        if root:
            tags[compat.OWN_EXPERIMENT_TAG] = "true"
        try:
            return client.create_experiment(name, root, tags)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            return _experiment_id(client, name)
    _require_active(client, experiment)
    return str(experiment.experiment_id)


def _require_active(client: MlflowClient, experiment: Experiment) -> None:
    if experiment.lifecycle_stage != "deleted":
        return
    uri = client.tracking_uri
    restore = ["-m", "mlflow", "experiments", "restore", "-x", experiment.experiment_id]
    command = shlex.join([sys.executable, *restore])
    if uri == without_credentials(uri):
        advice = f"`MLFLOW_TRACKING_URI={shlex.quote(uri)} {command}`"
    else:
        advice = f"`{command}`, with the store's URI and credentials in MLFLOW_TRACKING_URI"
    raise RunError(f"the experiment '{experiment.name}' was deleted; restore it with {advice}")


def cause(error: BaseException) -> BaseException:
    """Returns the network's own error, which MLflow and requests wrap in theirs."""
    root = error
    while root.__context__:
        root = root.__context__
    return root if isinstance(root, OSError) and isinstance(error, MlflowException) else error


def _holds_data(database: Path) -> bool:
    return database.exists() and database.stat().st_size > 0


def _create_database(database: Path, artifacts: str) -> None:
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(database.with_name(f".{database.name}.lock")):
        if not _holds_data(database):
            with replacing(database) as unfinished:
                compat.write_database(unfinished, artifacts)
