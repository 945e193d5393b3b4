"""What the sender does in MLflow's registry, and how it logs the scores of `pipeline eval`.

`ask_store` calls the public functions by name, with a client. Each may be cut short and repeated.
"""

import json
import random
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import yaml
from mlflow import MlflowClient, MlflowException
from mlflow.entities import (
    Dataset,
    DatasetInput,
    InputTag,
    LoggedModel,
    LoggedModelInput,
    Metric,
    Param,
    Run,
    ViewType,
)
from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from pipeline.core.errors import RunError
from pipeline.core.files import file_sha256
from pipeline.store.folder import NOTES_FILE
from pipeline.store.tracking import artifacts, describe
from pipeline.store.tracking.artifacts import unless_missing
from pipeline.store.tracking.tracked import SCORES_FILE, Evaluation, TrackedFolder, Version

VERSION_SUFFIXES = (".json", ".jsonl", ".yaml", ".safetensors", ".state", ".npz")
VERSION_FOLDERS = (describe.FOLDER, "plots", "files")
# The outputs belong to the sample rows, which never leave the run's own folder.
_NOT_FETCHED = ("export", "model", "models", artifacts.REGISTERED, "sample_outputs.safetensors")
CLAIM_TAG = "promotion.claim."
ABANDONED_SECONDS = 60
"""A claim lasts for a few requests, so one that stands for this long has lost its process."""


def _as_version(found: ModelVersion) -> Version:
    return Version(
        name=found.name,
        number=int(found.version),
        run_id=found.run_id or None,
        created=found.creation_timestamp,
        source=found.source or "",
        files=found.tags.get(artifacts.FILES_TAG),
        weights_sha256=found.tags.get(artifacts.WEIGHTS_TAG),
    )


def aliases(client: MlflowClient, name: str) -> dict[str, str] | None:
    """Returns the versions by alias, or None if there is no such model."""
    model = unless_missing(client.get_registered_model, name)
    return None if model is None else dict(model.aliases)


def find_version(client: MlflowClient, name: str, which: str | int) -> Version | None:
    # Asking for an alias that nobody holds gives the same error as a malformed request.
    number = which if isinstance(which, int) else (aliases(client, name) or {}).get(which)
    found = number and unless_missing(client.get_model_version, name, str(number))
    return _as_version(found) if found else None


def register_run(client: MlflowClient, path: Path, name: str) -> Version:
    """Returns the version of the run's model, which is added unless it exists."""
    folder = TrackedFolder(path)
    run = client.get_run(str(folder.notes().run_id))
    export, earlier = artifacts.main_export(folder), artifacts.logged_models(client, run)
    assert export is not None
    model = None if earlier is None else artifacts.log_model(client, run, export, earlier)
    return _as_version(_register(client, run, folder, export, model, name))


def _versions_of(client: MlflowClient, name: str) -> list[ModelVersion]:
    """Returns a registered model's versions, and creates the model if it is new."""
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    # Unity Catalog takes no other filter than the name, and a filter cannot hold a quote.
    query = None if "'" in name else f"name='{name}'"
    found = artifacts.all_pages(partial(client.search_model_versions, query))
    return [version for version in found if version.name == name]


def register_if_asked(
    client: MlflowClient, run: Run, folder: TrackedFolder, model: LoggedModel | None
) -> None:
    """Follows `register_as`, for the kept weights alone: others would become the latest version."""
    export = artifacts.main_export(folder)
    if export:
        options = folder.read_settings().get("exporter", {}).get(export.exporter, {})
        name = folder.notes().register_as.get(export.exporter, options.get("register_as"))
        if name:
            _register(client, run, folder, export, model, name)


def _register(
    client: MlflowClient,
    run: Run,
    folder: TrackedFolder,
    export: artifacts.Export,
    model: LoggedModel | None,
    name: str,
) -> ModelVersion:
    """Returns the export's version, and adds it if it is new.

    A resume replaces the run's artifacts, so each version gets its own copy of the run's files. On
    a 2.x server, it needs a copy of the model too.
    """
    place = f"{artifacts.REGISTERED}/{export.digest()}"
    # For some of Databricks' registries, MLflow gives the model's location as the source.
    own_place = (f"{run.info.artifact_uri}/{place}",)
    sources = (model.model_uri, model.artifact_location) if model else own_place
    found = next((v for v in _versions_of(client, name) if v.source in sources), None)
    # A search leaves the tags out in some registries.
    version = found and client.get_model_version(name, found.version)
    if version and artifacts.FILES_TAG in version.tags:
        return version
    files = {f"{place}.run/{inner}": file for inner, file in _files_of_version(folder)}
    if not (model or version):
        files |= {f"{place}/{inner}": file for inner, file in export.files.items()}
    for inner, file in files.items():
        artifacts.upload_file(client, run, inner, file)
    weights = folder.weights_file()
    tags = {artifacts.WEIGHTS_TAG: file_sha256(weights)} if weights.is_file() else {}
    tags[artifacts.FILES_TAG] = f"{place}.run"
    if version:
        for key, value in tags.items():
            client.set_model_version_tag(name, version.version, key, value)
        return client.get_model_version(name, version.version)
    # A SQL registry looks the model up in the global store, not in this client's.
    mlflow.set_tracking_uri(client.tracking_uri)
    return client.create_model_version(
        name, sources[0], run.info.run_id, tags, model_id=model.model_id if model else None
    )


def _files_of_version(folder: TrackedFolder) -> Iterator[tuple[str, Path]]:
    """Yields what another machine needs to work with the run. No row of the data is among it."""
    sends_code = folder.notes().upload_git_diff
    for name, file in folder.inventory.files_by_name().items():
        top, *below = name.split("/")
        if "/." in f"/{name}" or file.is_symlink() or name in (NOTES_FILE, SCORES_FILE):
            continue
        if top == "code" or file.name == describe.DIFF_FILE:
            is_wanted = sends_code
        else:
            is_wanted = top in VERSION_FOLDERS if below else file.suffix in VERSION_SUFFIXES
        if is_wanted:
            yield name, file


def register_copy(client: MlflowClient, version: Version, name: str) -> Version:
    """Returns the version of another name that has the same model, and adds it if need be."""
    tags = {artifacts.FILES_TAG: version.files, artifacts.WEIGHTS_TAG: version.weights_sha256}
    for found in _versions_of(client, name):
        if found.source == version.source:
            return _as_version(found)
    mlflow.set_tracking_uri(client.tracking_uri)
    known = {key: value for key, value in tags.items() if value}
    return _as_version(client.create_model_version(name, version.source, version.run_id, known))


def record_evidence(
    client: MlflowClient, version: Version, prefix: str, evidence: Mapping[str, object]
) -> None:
    """Replaces the version's tags that begin with `prefix`."""
    name, number = version.name, str(version.number)
    tags = describe.fitted({prefix + key: value for key, value in evidence.items()})
    earlier = client.get_model_version(name, number).tags
    for key in earlier.keys() - tags.keys():
        if key.startswith(prefix):
            client.delete_model_version_tag(name, number, key)
    for key, value in tags.items() - earlier.items():
        client.set_model_version_tag(name, number, key, value)


def move_alias(
    client: MlflowClient, version: Version, alias: str, holder: int | None
) -> int | None:
    """Gives the alias to the version if `holder` still has it. Returns who holds it afterwards."""
    with _claimed(client, version.name):
        found = find_version(client, version.name, alias)
        now = found.number if found else None
        if now != holder:
            return now
        client.set_registered_model_alias(version.name, alias, str(version.number))
    return version.number


@contextmanager
def _claimed(client: MlflowClient, name: str) -> Iterator[None]:
    """Keeps other promotions of the model out, since MLflow cannot look and move in one step.

    Each sets a tag of its own and then reads the tags, so of two, at least one sees the other.
    Whoever sees another's tag takes its own back, and tries again after a random pause.
    """
    own = CLAIM_TAG + secrets.token_hex(8)
    first_seen: dict[tuple[str, str], float] = {}
    try:
        while True:
            # The value differs at each attempt, which tells a waiting rival from a dead one.
            client.set_registered_model_tag(name, own, str(time.time()))
            tags = client.get_registered_model(name).tags
            rivals = [tag for tag in tags.items() if tag[0].startswith(CLAIM_TAG) and tag[0] != own]
            if not rivals:
                break
            client.delete_registered_model_tag(name, own)
            now = time.monotonic()
            for rival in rivals:
                if now - first_seen.setdefault(rival, now) > ABANDONED_SECONDS:
                    client.delete_registered_model_tag(name, rival[0])
            time.sleep(random.uniform(0, 0.5))
        yield
        if own not in client.get_registered_model(name).tags:
            raise RunError(
                f"this promotion stalled for so long that another of {name} went ahead, and it may "
                "have undone that one. See which version holds the alias, and promote again"
            )
    finally:
        client.delete_registered_model_tag(name, own)


def download_run(client: MlflowClient, version: Version, target: Path) -> dict[str, str] | None:
    """Downloads the run's files and the model. Returns the fields of tracking.json that name the
    run in MLflow, or None if the store does not have the run as it was when it was registered."""
    run = version.run_id and unless_missing(client.get_run, version.run_id)
    if not run or not (version.files or _is_current_model(client, run, version)):
        return None
    _download(client, run.info.artifact_uri, version.files or "", target, skipped=_NOT_FETCHED)
    if not (target / "config.yaml").is_file():
        return None
    export_name = yaml.safe_load((target / "config.yaml").read_bytes())["export_name"]
    exports = json.loads((target / "result.json").read_bytes())["exports"]
    if not exports.get(export_name) or Path(export_name).name != export_name:
        return None  # A resume has trained on, and exported nothing.
    mlflow.set_tracking_uri(client.tracking_uri)
    location = client.get_model_version_download_uri(version.name, str(version.number))
    _download(client, location, "", target / "export" / export_name / "mlflow")
    return {
        "run_name": run.info.run_name,
        "experiment_id": run.info.experiment_id,
        "experiment": client.get_experiment(run.info.experiment_id).name,
    }


def _download(
    client: MlflowClient, location: str, place: str, target: Path, skipped: Sequence[str] = ()
) -> None:
    store = get_artifact_repository(location, client.tracking_uri)
    target.mkdir(parents=True, exist_ok=True)
    for item in store.list_artifacts(place or None):
        name = item.path.rstrip("/").rpartition("/")[2]
        if name not in skipped and not name.startswith("."):
            with TemporaryDirectory(prefix=".", dir=target) as scratch:
                fetched = store.download_artifacts(item.path, scratch)
                if (target / name).is_dir():  # An earlier attempt was cut short.
                    shutil.rmtree(target / name)
                Path(fetched).replace(target / name)


def _is_current_model(client: MlflowClient, run: Run, version: Version) -> bool:
    """Returns whether a version that was registered in another way is the run's latest model.

    Only then are the run's artifacts those of the version, since a resume replaces them.
    """
    if "pipeline.key" not in run.data.tags:
        return False
    main = artifacts.MAIN_MODEL
    sources = [f"runs:/{run.info.run_id}/{main}", f"{run.info.artifact_uri}/{main}"]
    models = [m for m in artifacts.logged_models(client, run) or () if m.name == main]
    if models:
        latest = max(models, key=lambda model: model.creation_timestamp)
        sources += [latest.model_uri, latest.artifact_location]
    return version.source in sources


def log_evaluations(client: MlflowClient, run_id: str, evaluations: Sequence[Evaluation]) -> int:
    """Gives each evaluation a child run, unless it has one. Returns how many were sent."""
    run = unless_missing(client.get_run, run_id)
    if run is None:
        raise RunError("it no longer has the run that was scored")
    experiment, sent = run.info.experiment_id, 0
    for evaluation in evaluations:
        query = f"tags.`{artifacts.EVALUATION_TAG}` = '{evaluation.id}'"
        query += f" and tags.`mlflow.parentRunId` = '{run_id}'"
        found = client.search_runs([experiment], query, ViewType.ALL)
        if found and (found[0].info.end_time or found[0].info.lifecycle_stage == "deleted"):
            continue
        child = found[0] if found else _start_evaluation(client, run, evaluation)
        _log_scores(client, run, child, evaluation)
        sent += 1
    return sent


def _start_evaluation(client: MlflowClient, run: Run, evaluation: Evaluation) -> Run:
    tags = {
        "mlflow.runName": f"eval {', '.join(evaluation.metrics)}"[: describe.MAX_KEY],
        "mlflow.parentRunId": run.info.run_id,
        "mlflow.source.name": "pipeline eval",
        artifacts.EVALUATION_TAG: evaluation.id,
        artifacts.WEIGHTS_TAG: evaluation.weights_sha256,
    }
    if evaluation.version:
        tags["pipeline.model_version"] = evaluation.version
    return client.create_run(run.info.experiment_id, round(evaluation.time * 1000), tags)


def _log_scores(client: MlflowClient, run: Run, child: Run, evaluation: Evaluation) -> None:
    model_id, when = _scored_model(client, run, evaluation), round(evaluation.time * 1000)
    inputs, metrics = [], []
    for spec, scores in evaluation.metrics.items():
        rows = evaluation.data[spec]
        source = json.dumps({"uri": rows.source})
        dataset = Dataset(spec, rows.fingerprint[:32], "local", source)
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", "eval")]))
        for name, value in scores.items():
            if value is not None:
                key = describe.legal_key(f"{spec}/{name}")
                links = {"dataset_name": spec, "dataset_digest": dataset.digest}
                metrics.append(Metric(key, value, when, evaluation.step, model_id, **links))
    typed = describe.fitted({"overrides": " ".join(evaluation.overrides)})
    params = [Param(key, value) for key, value in typed.items() if value]
    child_id = child.info.run_id
    if not (child.inputs and child.inputs.dataset_inputs):
        client.log_inputs(child_id, inputs, [LoggedModelInput(model_id)] if model_id else None)
    client.log_batch(child_id, metrics, params, synchronous=True)
    client.set_terminated(child_id, "FINISHED", when)


def _scored_model(client: MlflowClient, run: Run, evaluation: Evaluation) -> str | None:
    """Returns the ID of the logged model that has the scored weights, if there is one."""
    for model in artifacts.logged_models(client, run) or ():
        if evaluation.model in (model.model_id, model.tags.get(artifacts.DIGEST_TAG, "")):
            return str(model.model_id)
    return None
