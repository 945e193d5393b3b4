"""Registers a run's model, and gives it an alias if it beats the version that holds it."""

import dataclasses
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pipeline.components.evaluation.interval import CONFIDENCE
from pipeline.core.credentials import without_credentials
from pipeline.core.errors import PromotionRefused, RunError, UserError
from pipeline.core.plugin.registry import project_on_path
from pipeline.run.saved.contest import Comparison, NotComparable, compare_runs
from pipeline.run.saved.export import export_run, read_config
from pipeline.run.saved.network import hide_unused_gpus, kept_weights
from pipeline.run.saved.output import is_present
from pipeline.store.folder import RunFolder
from pipeline.store.locate import REGISTRY, find_run, is_registered
from pipeline.store.tracking import address, registry
from pipeline.store.tracking.mirroring import ask_store, sync
from pipeline.store.tracking.tracked import TrackedFolder, Version


@dataclass(frozen=True)
class Promotion:
    name: str
    alias: str
    version: int
    """The version that holds the alias now."""
    changed: bool
    """False if the run held the alias already."""
    reason: str
    comparison: Comparison | None = None

    @property
    def uri(self) -> str:
        return f"{REGISTRY}{self.name}/{self.version}"

    def __str__(self) -> str:
        verb = "is now" if self.changed else "is still"
        return f"{REGISTRY}{self.name}@{self.alias} {verb} version {self.version}. {self.reason}"


@project_on_path()
def promote(
    run: str | os.PathLike[str],
    target: str,
    *,
    force: bool = False,
    data: str | os.PathLike[str] | None = None,
    metric: str | None = None,
) -> Promotion:
    """Does what `pipeline promote RUN NAME@ALIAS` does. A sweep stands for its winner.

    Raises PromotionRefused, and leaves the alias alone, unless nobody holds the alias, the run
    beats its holder, or `force` is set.
    """
    name, alias = registry.parse_target(target)
    path = None if data is None else str(Path(data).expanduser())
    if path and not is_present(Path(path)):
        raise UserError(f"--data: there is no file '{path}'.")
    given: Version | None
    if is_registered(os.fspath(run)):
        store, (folder, given) = registry.project_store(), registry.find_registered_run(str(run))
    else:
        folder = find_run(os.fspath(run))
        _require_ended(folder)
        store, given = _store_of(folder), TrackedFolder(folder.path).fetched_version()
    hide_unused_gpus(read_config(folder))

    holder = registry.find_version(store, name, alias)
    comparison, is_win, reason = None, True, "Nobody held the alias."
    if holder:
        try:
            if _is_same_model(holder, folder, store):
                return Promotion(name, alias, holder.number, False, "It holds the alias already.")
            comparison = compare_runs(folder, registry.run_of(holder, store), path, metric)
            is_win, reason = comparison.is_win, str(comparison)
        except (NotComparable, registry.NotARun) as error:
            is_win, reason = False, str(error)

    version = _register(folder, given, store, name)
    outcome = "promoted" if is_win else "forced" if force else "refused"
    evidence = {
        "outcome": outcome,
        "reason": read_config(folder).hide(reason),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        **({"holder_version": holder.number} if holder else {}),
        **({**dataclasses.asdict(comparison), "confidence": CONFIDENCE} if comparison else {}),
    }
    if outcome != "refused":
        _move_alias(store, version, alias, holder, evidence)
        return Promotion(name, alias, version.number, True, reason, comparison)
    assert holder is not None
    _record(store, version, alias, evidence)
    verdict = "is not shown to beat" if comparison else "cannot be compared with"
    raise PromotionRefused(
        f"{version.uri} {verdict} version {holder.number}, which keeps the alias {alias}.\n"
        f"{reason}\nTo move the alias all the same, add --force."
    )


def _require_ended(folder: RunFolder) -> None:
    result = folder.read_result()
    if not result.is_complete or folder.is_live():
        status = "in use" if result.is_complete else result.status
        raise UserError(f"{folder} is {status}, and only a run that has finished can be promoted.")
    kept_weights(folder)


def _store_of(run: RunFolder) -> str:
    """Returns the run's store, which must be the project's if the project names one."""
    folder = TrackedFolder(run.path)
    configured = read_config(run).tracking.uri
    if not folder.has_notes():
        return registry.project_store(configured)
    stored, wanted = folder.destination()["uri"], registry.project_store()
    is_named = registry.configured_uri() or os.environ.get("MLFLOW_TRACKING_URI")
    if is_named and without_credentials(wanted) != stored:
        other = without_credentials(wanted)
        raise UserError(
            f"{run} is tracked in {stored}, but models:/ means the registry in {other}. Send the "
            f"run there with `pipeline sync {run} --move --uri {other}`, or name its own store "
            "in MLFLOW_TRACKING_URI."
        )
    return wanted if is_named else address.with_credentials(stored, configured)


def _is_same_model(holder: Version, folder: RunFolder, store: str) -> bool:
    if holder.run_id != folder.read_result().run_id:
        return False
    weights = holder.weights_sha256 or registry.weights_digest(registry.run_of(holder, store))
    return weights == registry.weights_digest(folder)


def _register(folder: RunFolder, given: Version | None, store: str, name: str) -> Version:
    """Returns the model's version under this name. MLflow first gets what it lacks of the run."""
    if given:
        if given.name == name:
            return given
        copy: Version = ask_store(store, "versions.register_copy", given, name)
        return copy
    tracked = TrackedFolder(folder.path)
    if tracked.mlflow_export() is None:
        export_run(folder, ["exporter=[mlflow]"])
    if tracked.mlflow_export() is None:
        raise RunError(f"{folder} has no `mlflow` export, so there is no model to register.")
    moves = not tracked.has_notes()
    report = sync(folder.path, store, move=moves, check=True, long_timeout=True)
    if report.errors or report.live:
        cause = next(iter(report.errors.values()), f"{folder} is in use.")
        raise RunError(f"{cause}\nNothing was promoted.")
    version: Version = ask_store(store, "versions.register_run", tracked.path, name)
    return version


def _record(store: str, version: Version, alias: str, evidence: dict[str, object]) -> None:
    ask_store(store, "versions.record_evidence", version, f"promotion.{alias}.", evidence)


def _move_alias(
    store: str, version: Version, alias: str, holder: Version | None, evidence: dict[str, object]
) -> None:
    # The evidence goes first, so that no version holds an alias without it.
    _record(store, version, alias, evidence | {"outcome": "pending"})
    now = ask_store(store, "versions.move_alias", version, alias, holder and holder.number)
    if now != version.number:
        change = f"Version {now} took" if now else "Someone deleted"
        reason = f"{change} {version.name}@{alias} meanwhile, so {version.uri} did not get it."
        _record(store, version, alias, evidence | {"outcome": "refused", "reason": reason})
        raise PromotionRefused(f"{reason} Run this again, to be judged against the new holder.")
    _record(store, version, alias, evidence)
