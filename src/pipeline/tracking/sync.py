"""Sends MLflow what it missed, from the folders alone."""

from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pipeline.config.references import fill
from pipeline.errors import UserError
from pipeline.plugin.config import TrackingOptions
from pipeline.record.files import separate_twins
from pipeline.tracking import address
from pipeline.tracking.link import Action, Link
from pipeline.tracking.tracked import TrackedFolder, tracked_folders


@dataclass
class SyncOutcome:
    sent: list[Path] = field(default_factory=list)
    up_to_date: list[Path] = field(default_factory=list)
    live: list[Path] = field(default_factory=list)
    killed: list[Path] = field(default_factory=list)
    errors: dict[Path, str] = field(default_factory=dict)


def sync(
    path: Path,
    uri: str | None = None,
    *,
    move: bool = False,
    check: bool = False,
    long_timeout: bool = False,
) -> SyncOutcome:
    """Delivers every run and group at or below `path` that no process is working on.

    Each goes to its own store, with the credentials of `uri`; with `move`, to that URI. With
    `check`, the store is asked whether it still has what it was sent.
    """
    report = SyncOutcome()
    for folder in tracked_folders(path):
        try:
            if folder.is_live():
                report.live.append(folder.path)
                continue
            if folder.mark_if_killed():
                report.killed.append(folder.path)
            if check:  # Earlier releases made hard links between a run's exports.
                separate_twins(folder.inventory.files(within=folder.exports))
            if not folder.has_notes():
                folder.note_destination(_saved_options(folder))
            if move:
                target = folder.destination_at(address.resolve(uri, Path.cwd()), Path.cwd())
                if target["uri"] != folder.destination()["uri"]:
                    folder.note(**target, delivered_record=None)
            # Once a store has failed, do not wait for it again folder by folder.
            given = uri or _configured_uri(folder)
            send = partial(request, folder, given, long_timeout and not report.errors)
            if check and folder.notes().run_id and (error := send("check")):
                report.errors[folder.path] = error
            elif folder.is_delivered():
                report.up_to_date.append(folder.path)
            elif error := send("finish"):
                report.errors[folder.path] = error
            else:
                report.sent.append(folder.path)
        except (UserError, OSError, EOFError, ValueError, TypeError) as error:
            report.errors[folder.path] = str(error) or type(error).__name__
    return report


def request(
    folder: TrackedFolder, given_uri: str | None, long_timeout: bool, action: Action
) -> str | None:
    """Has the sender do one thing, and returns what went wrong, if anything."""
    if action == "finish" and folder.is_copy():
        folder.leave_original()
    destination = folder.destination()
    if (uri := destination["uri"]) != folder.notes().uri:
        folder.note(**destination)
    with closing(Link(folder.path, address.with_credentials(uri, given_uri), long_timeout)) as link:
        return link.ask(action)


def _configured_uri(folder: TrackedFolder) -> str | None:
    """It has the credentials, if they were given as references to the environment."""
    with suppress(UserError):
        return None if address.sqlite_file(folder.notes().uri) else _saved_options(folder).uri
    return None


def _saved_options(folder: TrackedFolder) -> TrackingOptions:
    if folder.is_group:
        member = next((found for found in tracked_folders(folder.path) if not found.is_group), None)
        options = _saved_options(member) if member else TrackingOptions()
        return options.model_copy(update={"run_name": None})
    saved = folder.read_settings().get("tracking", {})
    # These say where the run goes, so their references to the environment are filled in.
    for key in {"uri", "experiment"} & {key for key, value in saved.items() if value}:
        saved[key] = fill(f"tracking.{key}", saved[key], folder.path)
    return TrackingOptions(**saved)
