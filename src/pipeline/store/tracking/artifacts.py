"""Uploads a folder's files, and its MLflow exports as logged models.

A 2.x server has no logged models. It takes a model as a folder among the run's artifacts.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from mlflow import MlflowClient, MlflowException
from mlflow.entities import FileInfo, LoggedModel, LoggedModelOutput, Run
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from pipeline.core.compat.mlflow import local_path, uses_unity_catalog
from pipeline.core.errors import RunError
from pipeline.core.files import copy_file
from pipeline.store.folder import NOTES_FILE
from pipeline.store.tracking import describe
from pipeline.store.tracking.address import is_databricks, upload_timeout
from pipeline.store.tracking.tracked import MODEL_FILE, TrackedFolder, digest

MAIN_MODEL = "model"
TOP_LEVEL_SUFFIXES = (".json", ".yaml", ".txt", ".safetensors", ".html", ".csv", ".md")
RUN_FOLDERS = (describe.FOLDER, "plots", "export", "files")
GROUP_FOLDERS = (describe.FOLDER, "tables", "figures")
REGISTERED = "registered"
FILES_TAG = "pipeline.run_files"
"""Names the folder among the run's artifacts that has a version's copy of the run."""
WEIGHTS_TAG = "pipeline.weights_sha256"
EVALUATION_TAG = "pipeline.evaluation"
DIGEST_TAG = "pipeline.digest"
"""The digest of the MLmodel file from which a model was logged."""
CONTENT_TAG = "pipeline.content"
"""The digest of a logged model's files, as they were when it was first logged."""
HISTORY_TAG = "mlflow.log-model.history"
"""Lists the artifact folders that a 2.x server's UI shows as models."""


@dataclass(frozen=True)
class Export:
    """An export in MLflow's format."""

    name: str
    """Its name in MLflow, which for the kept weights is MAIN_MODEL."""
    exporter: str
    path: Path
    files: dict[str, Path]
    """The files that the exporter wrote, by their names within it."""
    may_lack_files: bool
    """An earlier release did not record what a plugin's exporter wrote."""

    @property
    def artifact_folder(self) -> str:
        """Where a 2.x server keeps it."""
        return self.name if self.name == MAIN_MODEL else f"models/{self.name}"

    def digest(self) -> str:
        """Identifies the export by MLmodel, which gets a new UUID each time it is written."""
        return digest(self.path / MODEL_FILE)

    def content_digest(self) -> str:
        digests = {name: digest(file) for name, file in self.files.items()}
        return hashlib.sha256(repr(digests).encode()).hexdigest()[:32]


def upload(
    client: MlflowClient, run: Run, folder: TrackedFolder, delivered: dict[str, str]
) -> LoggedModel | None:
    """Sends what is new or has changed, and returns the logged model of the kept weights.

    It adds the digest of each file that it sends to `delivered`.
    """
    exports = _exports(folder)
    earlier = logged_models(client, run) if exports else []
    among_files = exports if earlier is None else []
    wanted = dict(_uploads(folder, exports, with_models=earlier is None))
    for name, file in wanted.items():
        current = digest(file)
        if delivered.get(name) != current:
            # After a power cut, `sync` finds a short copy by its size and sends the file again.
            upload_file(client, run, name, file, durably=False)
            delivered[name] = current
    for name in _outdated(folder, among_files, wanted, delivered):
        get_artifact_repository(run.info.artifact_uri, client.tracking_uri).delete_artifacts(name)
        del delivered[name]
    if earlier is None:
        _list_in_history(client, run, exports)
        return None
    models = {export.name: log_model(client, run, export, earlier) for export in exports}
    linked = [output.model_id for output in run.outputs.model_outputs] if run.outputs else []
    for model in models.values():
        if model.model_id not in linked:
            step = folder.record().get("best_step") or 0
            client.log_outputs(run.info.run_id, [LoggedModelOutput(model.model_id, step)])
    return models.get(MAIN_MODEL)


def _outdated(
    folder: TrackedFolder, exports: list[Export], wanted: Collection[str], sent: Collection[str]
) -> set[str]:
    """Returns the artifacts that the store must not keep."""
    # A file that only the model's earlier export had would change what the new one loads.
    model_folders = tuple(f"{export.artifact_folder}/" for export in exports)
    outdated = {name for name in sent if name not in wanted and name.startswith(model_folders)}
    for name in sent:
        # A resume moves the exports that it finds to such a name.
        before = re.sub(r"^(export/[^/]+)\.before-step-\d+/", r"\1/", name)
        if before != name and before in sent and not (folder.path / before).exists():
            outdated.add(before)
    return outdated


def upload_file(
    client: MlflowClient, run: Run, name: str, file: Path, durably: bool = True
) -> None:
    home = local_path(run.info.artifact_uri)
    if home:
        copy_file(file, home / name, durably=durably)
        return
    with upload_timeout(file.stat().st_size):
        client.log_artifact(run.info.run_id, str(file), name.rpartition("/")[0] or None)


def check(
    client: MlflowClient, run: Run, folder: TrackedFolder, models: list[LoggedModel] | None
) -> tuple[set[str], bool]:
    """Returns the files that the store lacks or has at another size, and whether it has each model.

    `models` is what `logged_models` returns for the run.
    """
    exports = _exports(folder, find_main=models is None)
    by_digest = {export.digest(): export for export in exports}
    if folder.inventory.is_incomplete():
        _unshare_hard_links(client, run, models or [], by_digest)
    has_models = models is None or all(
        any(m.tags.get(DIGEST_TAG) == key and _is_whole(client, m, export) for m in models)
        for key, export in by_digest.items()
    )
    uploads = _uploads(folder, exports, with_models=models is None)
    wanted = {name: file.stat().st_size for name, file in uploads}
    # The client's own listing also searches for logged models, which a 2.x server refuses.
    store = get_artifact_repository(run.info.artifact_uri, client.tracking_uri)
    stored = _stored_sizes(run.info.artifact_uri, store.list_artifacts, wanted)
    return {name for name, size in wanted.items() if stored.get(name) != size}, has_models


def _stored_sizes(
    location: str, listing: Callable[[str | None], list[FileInfo]], names: Collection[str]
) -> dict[str, int]:
    home = local_path(location)
    if home:
        return {name: (home / name).stat().st_size for name in names if (home / name).is_file()}
    parents = {name.rpartition("/")[0] or None for name in names}
    return {item.path: item.file_size or 0 for parent in parents for item in listing(parent)}


def main_export(folder: TrackedFolder) -> Export | None:
    return next((export for export in _exports(folder) if export.name == MAIN_MODEL), None)


def _list_in_history(client: MlflowClient, run: Run, exports: list[Export]) -> None:
    run_id = run.info.run_id
    listed = json.loads(client.get_run(run_id).data.tags.get(HISTORY_TAG, "[]"))
    places = {export.artifact_folder: export for export in exports}
    history = [entry for entry in listed if entry.get("artifact_path") not in places]
    for place, export in places.items():
        _require_all_files(export)
        fields = yaml.safe_load(export.files[MODEL_FILE].read_bytes())
        entry = {key: fields.get(key) for key in ("utc_time_created", "model_uuid", "flavors")}
        history.append({"run_id": run_id, "artifact_path": place, **entry})
    client.set_tag(run_id, HISTORY_TAG, json.dumps(history, default=str), synchronous=True)


def delete_copies(client: MlflowClient, run: Run) -> None:
    """Deletes the run's evaluations, its logged models and its files in a local store, except
    what a registered version needs."""
    query = f"tags.`mlflow.parentRunId` = '{run.info.run_id}'"
    for child in all_pages(partial(client.search_runs, [run.info.experiment_id], query)):
        if EVALUATION_TAG in child.data.tags:
            client.delete_run(child.info.run_id)
    if uses_unity_catalog(client):  # It cannot say which versions come from a run.
        return
    models = logged_models(client, run) or []
    versions = client.search_model_versions(f"run_id = '{run.info.run_id}'")
    sources = [version.source or "" for version in versions]
    for model in models:
        if not any(model.model_id in source for source in sources):
            _delete_local(model.artifact_location, model.model_id)
            client.delete_logged_model(model.model_id)
    # A version needs the run's files, or its own copy of them.
    if not sources:
        _delete_local(run.info.artifact_uri, run.info.run_id)
    elif all(FILES_TAG in version.tags for version in versions):
        home = local_path(run.info.artifact_uri)
        for path in home.iterdir() if home and home.parent.name == run.info.run_id else ():
            if path.name != REGISTERED:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _delete_local(location: str, owner_id: str) -> None:
    home = local_path(location)
    if home and home.parent.name == owner_id and home.is_dir():
        shutil.rmtree(home.parent)


def _unshare_hard_links(
    client: MlflowClient, run: Run, models: list[LoggedModel], exports: dict[str, Export]
) -> None:
    """Replaces an earlier release's hard links by copies, which no edit of the run can reach."""
    for model in models:
        export = exports.get(model.tags.get(DIGEST_TAG, ""))
        if export and CONTENT_TAG not in model.tags:
            client.set_logged_model_tags(model.model_id, {CONTENT_TAG: export.content_digest()})
    for location in (run.info.artifact_uri, *(model.artifact_location for model in models)):
        home = local_path(location)
        for file in sorted(home.rglob("*")) if home else ():
            if file.is_file() and file.stat().st_nlink > 1:
                copy_file(file, file)


def _exports(folder: TrackedFolder, find_main: bool = True) -> list[Export]:
    """Without `find_main`, it saves reading the config, and no export is named MAIN_MODEL."""
    exports: dict[str, Export] = {}
    for export_name, paths in folder.record().get("exports", {}).items():
        for exporter, path in paths.items():
            root = folder.path / path
            own = (file for file in folder.inventory.files(root) if file.suffix != ".pyc")
            files = {file.relative_to(root).as_posix(): file for file in sorted(own)}
            if MODEL_FILE not in files:
                continue
            may_lack_files = False
            if exporter != "mlflow" and folder.inventory.is_incomplete():
                found = (file for file in root.rglob("*") if file.suffix != ".pyc")
                may_lack_files = sum(map(Path.is_file, found)) > len(files)
            is_main = find_main and export_name == folder.read_settings().get("export_name")
            name = MAIN_MODEL if is_main else export_name
            name = re.sub(r"[^\w-]", "_", f"{name}-{exporter}" if name in exports else name)
            exports[name] = Export(name, exporter, root, files, may_lack_files)
    return list(exports.values())


def _uploads(
    folder: TrackedFolder, exports: list[Export], with_models: bool
) -> Iterator[tuple[str, Path]]:
    """Yields the name and the path of each artifact. Only a 2.x server takes models among them."""
    models = tuple(f"{export.path.relative_to(folder.path).as_posix()}/" for export in exports)
    inner = GROUP_FOLDERS if folder.is_group else RUN_FOLDERS
    sends_diff = folder.notes().upload_git_diff
    for name, file in folder.inventory.files_by_name().items():
        top, *below = name.split("/")
        is_wanted = top in inner if below else file.suffix in TOP_LEVEL_SUFFIXES
        if not is_wanted or name == NOTES_FILE or "/." in f"/{name}" or name.startswith(models):
            continue
        if file.is_symlink():
            own = (other.resolve() for other in folder.inventory.files() if not other.is_symlink())
            if file.resolve() not in own:
                continue  # The run owns the link, but not the user's file that it points to.
        if sends_diff or file.name != describe.DIFF_FILE:
            yield name, file
    for export in exports if with_models else ():
        for name, file in export.files.items():
            yield f"{export.artifact_folder}/{name}", file


def logged_models(client: MlflowClient, *runs: Run) -> list[LoggedModel] | None:
    """Returns the runs' logged models, or None if the server is too old to have any."""
    ids, experiments = [run.info.run_id for run in runs], {run.info.experiment_id for run in runs}
    query = f"source_run_id IN {tuple(ids)}" if ids[1:] else f"source_run_id = '{ids[0]}'"
    # Databricks takes no filter on the run.
    query_if_allowed = None if is_databricks(client.tracking_uri) else query
    try:
        found = all_pages(partial(client.search_logged_models, list(experiments), query_if_allowed))
    except MlflowException as error:
        if error.error_code != "ENDPOINT_NOT_FOUND":
            raise
        return None
    return [model for model in found if model.source_run_id in ids]


def unless_missing(get: Callable[..., Any], *arguments: Any) -> Any:
    """Returns what a method of the client gets, or None if the store has no such thing."""
    try:
        return get(*arguments)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
            raise
        return None


def all_pages(search: Callable[..., Any]) -> list[Any]:
    page = search()
    found = list(page)
    while page.token:
        page = search(page_token=page.token)
        found += page
    return found


def _is_whole(client: MlflowClient, model: LoggedModel, export: Export) -> bool:
    if model.status != "READY":
        return False
    wanted = {name: file.stat().st_size for name, file in export.files.items()}
    listing = partial(client.list_logged_model_artifacts, model.model_id)
    stored = _stored_sizes(model.artifact_location, listing, wanted)
    del wanted[MODEL_FILE]  # The stored one also names the run.
    if not stored.get(MODEL_FILE):
        return False
    return wanted.items() <= stored.items() or _was_edited(model, export)


def _was_edited(model: LoggedModel, export: Export) -> bool:
    """Returns whether the export has changed since it was logged, so cannot repair the model."""
    return CONTENT_TAG in model.tags and model.tags[CONTENT_TAG] != export.content_digest()


def log_model(
    client: MlflowClient, run: Run, export: Export, earlier: list[LoggedModel]
) -> LoggedModel:
    """Returns the export's logged model, which is added or completed unless `earlier` has it."""
    run_id, experiment = run.info.run_id, run.info.experiment_id
    tags = {DIGEST_TAG: export.digest()}
    same = (m for m in earlier if m.name == export.name and tags.items() <= m.tags.items())
    model = next(same, None)
    if model and _is_whole(client, model, export):
        return model
    _require_all_files(export)
    if model is None:
        tags[CONTENT_TAG] = export.content_digest()
        model = client.create_logged_model(experiment, export.name, run_id, tags)
    elif _was_edited(model, export):
        raise RunError(f"{export.path} was edited after it was logged. Run `pipeline export` again")
    _upload_model_files(client, model, export.files)
    links = {"run_id": run_id, "model_id": model.model_id}
    with TemporaryDirectory() as scratch:
        fields = yaml.safe_load(export.files[MODEL_FILE].read_bytes()) | links
        Path(scratch, MODEL_FILE).write_text(yaml.safe_dump(fields), encoding="utf-8")
        _upload_model_files(client, model, {MODEL_FILE: Path(scratch, MODEL_FILE)})
    client.finalize_logged_model(model.model_id, "READY")
    return model


def _require_all_files(export: Export) -> None:
    if export.may_lack_files:
        raise RunError(
            f"{export.path} holds files that may not be the exporter's. Move yours out of it, "
            "and run `pipeline export` again"
        )


def _upload_model_files(client: MlflowClient, model: LoggedModel, files: dict[str, Path]) -> None:
    home = local_path(model.artifact_location)
    if home:
        for name, file in files.items():
            copy_file(file, home / name)
        return
    # MLflow uploads a whole folder, so it gets one with links to these files alone.
    with TemporaryDirectory() as scratch:
        for name, file in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).symlink_to(file)
        with upload_timeout(max(file.stat().st_size for file in files.values())):
            client.log_model_artifacts(model.model_id, scratch)
