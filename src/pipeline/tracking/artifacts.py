"""Uploads a folder's files, and its MLflow exports as logged models."""

import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import yaml
from mlflow import MlflowClient, MlflowException
from mlflow.entities import LoggedModel, LoggedModelOutput, Run

from pipeline.tracking import provenance
from pipeline.tracking.tracked import NOTES_FILE, TrackedFolder, digest

MODEL_FILE = "MLmodel"
MAIN_MODEL = "model"
TOP_LEVEL_SUFFIXES = (".json", ".yaml", ".txt", ".safetensors", ".html", ".csv", ".md")


def upload_files(client: MlflowClient, run: Run, folder: TrackedFolder) -> None:
    """Sends each file that is new or has changed."""
    delivered = folder.notes().delivered
    try:
        for file in _files(folder):
            name, current = file.relative_to(folder.path).as_posix(), digest(file)
            if delivered.get(name) != current:
                client.log_artifact(run.info.run_id, str(file), name.rpartition("/")[0] or None)
                delivered[name] = current
    finally:
        folder.note(delivered=delivered)


def log_models(client: MlflowClient, run: Run, folder: TrackedFolder) -> LoggedModel | None:
    """Returns the kept weights' model. Each step first asks whether it was done."""
    models: dict[str, LoggedModel] = {}
    for export, exporter, path in _models(folder):
        settings = folder.read_settings()
        name = MAIN_MODEL if export == settings.get("export_name") else export
        name = re.sub(r"[^\w-]", "_", f"{name}-{exporter}" if name in models else name)
        model = models[name] = _log_model(client, run, name, path)
        if model.model_id not in [output.model_id for output in _outputs(run)]:
            step = folder.record().get("best_step") or 0
            client.log_outputs(run.info.run_id, [LoggedModelOutput(model.model_id, step)])
        configured = settings.get("exporter", {}).get(exporter, {}).get("register_as")
        # Another eval spec's weights would become the registry's latest version.
        if name == MAIN_MODEL and (wanted := folder.notes().register_as.get(exporter, configured)):
            _register(client, model, wanted)
    return models.get(MAIN_MODEL)


def _outputs(run: Run) -> list[LoggedModelOutput]:
    return run.outputs.model_outputs if run.outputs else []


def _models(folder: TrackedFolder) -> Iterator[tuple[str, str, Path]]:
    for export, paths in folder.record().get("exports", {}).items():
        for exporter, path in paths.items():
            if (folder.path / path / MODEL_FILE).is_file():
                yield export, exporter, folder.path / path


def _files(folder: TrackedFolder) -> Iterator[Path]:
    models = [path for _, _, path in _models(folder)]
    files = [file for file in folder.path.iterdir() if file.suffix in TOP_LEVEL_SUFFIXES]
    for inner in (folder.path / provenance.FOLDER, folder.plots, folder.exports):
        files += inner.rglob("*")
    for file in sorted(files):
        hidden = any(part.startswith(".") for part in file.relative_to(folder.path).parts)
        in_model = any(file.is_relative_to(model) for model in models)
        if file.is_file() and file.name != NOTES_FILE and not hidden and not in_model:
            yield file


def _log_model(client: MlflowClient, run: Run, name: str, path: Path) -> LoggedModel:
    run_id, experiment = run.info.run_id, run.info.experiment_id
    # MLmodel has a new UUID each time it is written, so it stands for the whole export.
    tags = {"pipeline.digest": digest(path / MODEL_FILE)}
    earlier = client.search_logged_models([experiment], f"source_run_id = '{run_id}'")
    same = (m for m in earlier if m.name == name and tags.items() <= m.tags.items())
    model = next(same, None) or client.create_logged_model(experiment, name, run_id, tags)
    if model.status != "READY":
        client.log_model_artifacts(model.model_id, str(path))
        links = {"run_id": run_id, "model_id": model.model_id}
        with TemporaryDirectory() as scratch:
            fields = yaml.safe_load((path / MODEL_FILE).read_bytes()) | links
            Path(scratch, MODEL_FILE).write_text(yaml.safe_dump(fields), encoding="utf-8")
            client.log_model_artifacts(model.model_id, scratch)
        client.finalize_logged_model(model.model_id, "READY")
    return model


def _register(client: MlflowClient, model: LoggedModel, name: str) -> None:
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    versions = client.search_model_versions(f"run_id = '{model.source_run_id}'")
    if not any((v.name, v.source) == (name, model.model_uri) for v in versions):
        # A SQL registry looks the model up in the global store, not in this client's.
        mlflow.set_tracking_uri(client.tracking_uri)
        client.create_model_version(
            name, model.model_uri, model.source_run_id, model_id=model.model_id
        )
