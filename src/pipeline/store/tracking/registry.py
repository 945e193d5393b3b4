"""Finds the run behind `models:/NAME@ALIAS` or `models:/NAME/VERSION`, without importing MLflow.

A version stands for the run as it was when it was registered. That is the run's own folder while it
still has those weights, and otherwise a copy from the store, which is kept in runs/.models/.
"""

import os
import re
import secrets
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from filelock import FileLock

from pipeline.core.compat.mlflow import read_aliases
from pipeline.core.credentials import without_credentials
from pipeline.core.errors import UserError, suggest
from pipeline.core.files import PARTIAL_SUFFIX, file_sha256, write_text
from pipeline.store.folder import RunFolder
from pipeline.store.locate import REGISTRY, RUNS, run_folders
from pipeline.store.tracking import address
from pipeline.store.tracking.mirroring import ask_store
from pipeline.store.tracking.tracked import FETCHED, VERSION_FILE, Home, TrackedFolder, Version

MAX_NAME = 255
_ALIAS = re.compile(r"[A-Za-z0-9_-]+")
_RESERVED_ALIAS = re.compile(r"(?i)latest|v\d+")
_PROJECT_CONFIG = Path("conf/config.yaml")


class NotARun(UserError):
    """The store does not have the run that made a registered version."""


def parse_target(text: str) -> tuple[str, str]:
    """Returns the name and the alias in NAME@ALIAS, if MLflow would accept both."""
    name, _, alias = text.removeprefix(REGISTRY).rpartition("@")
    if not (name.strip() and alias):
        raise UserError(f"'{text}': give a model's name and an alias, as in churn@champion.")
    if set(name) & set("/:") or not name.isprintable() or max(len(name), len(alias)) > MAX_NAME:
        raise UserError(
            f"'{text}': a name and an alias have up to {MAX_NAME} characters, and no / or :."
        )
    if not _ALIAS.fullmatch(alias) or _RESERVED_ALIAS.fullmatch(alias):
        raise UserError(
            f"'{text}': an alias has only letters, digits, _ and -. MLflow keeps `latest`, and "
            "those like `v1`, for itself."
        )
    return name, alias


def _parse_reference(reference: str) -> tuple[str, str | int]:
    """Returns the name, and either the alias or the number of the version."""
    name, slash, number = reference.removeprefix(REGISTRY).partition("/")
    if name and re.fullmatch("[0-9]{1,9}", number):
        return name, int(number)
    if slash or "@" not in name:
        raise UserError(
            f"'{reference}': write it as {REGISTRY}NAME@ALIAS or {REGISTRY}NAME/VERSION."
        )
    return parse_target(name)


def configured_uri() -> str | None:
    """Returns the `tracking.uri` in the project's conf/config.yaml, if it has one."""
    if not _PROJECT_CONFIG.is_file():
        return None
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    try:
        uri = OmegaConf.select(OmegaConf.load(_PROJECT_CONFIG), "tracking.uri")
    except (OmegaConfBaseException, YAMLError, OSError, ValueError) as error:
        raise UserError(f"Cannot read tracking.uri in {_PROJECT_CONFIG}: {error}") from error
    return str(uri) if uri else None


def project_store(uri: str | None = None) -> str:
    """Returns the store that a new run would go to, given this `tracking.uri`."""
    return address.with_credentials(address.resolve(uri or configured_uri(), Path.cwd()), None)


def find_version(store: str, name: str, which: str | int) -> Version | None:
    """Returns the version with this alias or number, as the store has it now."""
    if address.is_missing(store):
        return None
    version: Version | None = ask_store(store, "versions.find_version", name, which)
    return version


def require_version(reference: str, store: str) -> Version:
    name, which = _parse_reference(reference)
    version = find_version(store, name, which)
    if version:
        return version
    problem = f"There is no {reference} in MLflow at {without_credentials(store)}."
    aliases = None if address.is_missing(store) else ask_store(store, "versions.aliases", name)
    if aliases is None:
        raise UserError(
            f"{problem} It has no model of that name. Name another store in MLFLOW_TRACKING_URI, "
            "or register a model with `pipeline promote`."
        )
    hint = suggest(which, aliases, f"{REGISTRY}{name}@") if isinstance(which, str) else ""
    raise UserError(f"{problem} {hint if aliases else ''}".strip())


def local_aliases(uri: str | None = None) -> dict[str, int]:
    """Returns the versions by NAME@ALIAS if the registry is a SQLite file, and otherwise none."""
    database = address.sqlite_file(project_store(uri))
    return read_aliases(database) if database and "MLFLOW_REGISTRY_URI" not in os.environ else {}


def pin(reference: str, uri: str | None = None) -> str:
    """Returns models:/NAME/VERSION for the version that the reference means now."""
    name, which = _parse_reference(reference)
    number = local_aliases(uri).get(f"{name}@{which}") if isinstance(which, str) else None
    if number:
        return f"{REGISTRY}{name}/{number}"
    return require_version(reference, project_store(uri)).uri


def find_registered_run(reference: str) -> tuple[RunFolder, Version]:
    store = project_store()
    version = require_version(reference, store)
    return run_of(version, store), version


def run_of(version: Version, store: str) -> RunFolder:
    """Returns the run's own folder if it still has the version's weights, and otherwise a copy."""
    weights = version.weights_sha256 or weights_digest(fetch(version, store))
    for run in run_folders(RUNS):
        # Reading the text first is faster than validating every record.
        is_named = version.run_id and version.run_id.encode() in run.result_file.read_bytes()
        if is_named:
            result = run.read_result()
            is_its_run = result.run_id == version.run_id and result.is_complete
            if is_its_run and weights_digest(run) == weights:
                return run
    return fetch(version, store)


def weights_digest(run: RunFolder) -> str:
    return file_sha256(run.weights_file()) if run.weights_file().is_file() else ""


def place_of(reference: str) -> Path | None:
    """Returns where the copy of a numbered version lies once it is fetched. An alias has none."""
    name, which = _parse_reference(reference)
    return _place(name, which) if isinstance(which, int) else None


def _place(name: str, number: int) -> Path:
    # A dot is quoted too, so that a name such as `..` stays a plain folder.
    return (FETCHED / quote(name, safe="").replace(".", "%2E") / str(number)).absolute()


def fetch(version: Version, store: str) -> RunFolder:
    """Returns the copy of a version's run, which is downloaded unless it is here already."""
    copy = TrackedFolder(_place(version.name, version.number))
    try:
        copy.path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot keep a copy of {version.uri} in {FETCHED}: {error.strerror}."
        ) from error
    with FileLock(copy.path.parent / ".lock"):
        if not _is_copy_of(version, store, copy):
            _download_run(version, store, copy)
    return RunFolder(copy.path)


def _is_copy_of(version: Version, store: str, copy: TrackedFolder) -> bool:
    """Another store, or a model that was deleted and registered anew, reuses the numbers."""
    known = copy.fetched_version()
    return (
        known is not None
        and (known.run_id, known.created) == (version.run_id, version.created)
        and known.weights_sha256 == weights_digest(copy)
        and copy.has_notes()
        and copy.destination()["uri"] == without_credentials(store)
    )


def _download_run(version: Version, store: str, copy: TrackedFolder) -> None:
    with TemporaryDirectory(PARTIAL_SUFFIX, ".", copy.path.parent) as scratch:
        staged = TrackedFolder(Path(scratch, "run"))
        staged.make()
        staged.inventory.file.touch()
        downloads = Path(scratch, "downloads")
        facts = ask_store(store, "versions.download_run", version, downloads)
        for file in sorted(filter(Path.is_file, downloads.rglob("*"))):
            file.replace(staged.inventory.add(staged.path / file.relative_to(downloads)))
        if facts is None or not (staged.holds_run() and staged.weights_file().is_file()):
            raise NotARun(
                f"{version.uri} is not a run: MLflow has no run of `pipeline train` with its "
                "weights. Load it with mlflow.pyfunc.load_model."
            )
        weights = weights_digest(staged)
        if version.weights_sha256 not in (None, weights):
            raise NotARun(f"The weights that MLflow keeps for {version.uri} have been altered.")
        # The registered model is the only export that came along.
        name = staged.read_settings()["export_name"]
        staged.update(exports={name: {"mlflow": f"{staged.exports.name}/{name}/mlflow"}})
        staged.note(
            key=secrets.token_hex(16),
            home=Home(host="", path="", inode=0, from_store=None, in_group=None),
            host="",
            uri=without_credentials(store),
            configured_uri="",
            place_in_project=None,
            tags={},
            run_id=version.run_id,
            delivered_record=staged.record_digest(),
            **facts,
        )
        known = version.model_copy(update={"weights_sha256": weights})
        write_text(staged.inventory.add(staged.path / VERSION_FILE), known.model_dump_json())
        if copy.path.exists():  # It may hold exports and scores that exist nowhere else.
            copy.path.rename(
                copy.path.with_name(f"{copy.path.name}.earlier-{secrets.token_hex(4)}")
            )
        staged.path.rename(copy.path)
