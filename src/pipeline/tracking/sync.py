"""Sends MLflow what it missed, from the folders alone."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import UserError
from pipeline.plugin.config import TrackingOptions
from pipeline.record.files import without_credentials
from pipeline.tracking import address
from pipeline.tracking.link import Action, Link
from pipeline.tracking.tracked import TrackedFolder, tracked_folders


@dataclass
class Report:
    sent: list[Path] = field(default_factory=list)
    up_to_date: list[Path] = field(default_factory=list)
    live: list[Path] = field(default_factory=list)
    killed: list[Path] = field(default_factory=list)
    errors: dict[Path, str] = field(default_factory=dict)


def sync(
    path: Path, uri: str | None = None, *, move: bool = False, long_timeout: bool = False
) -> Report:
    """Delivers every run and group at or below `path` that no process is working on.

    Each goes to its own store, with the credentials of `uri`; with `move`, to that URI.
    """
    report = Report()
    target = without_credentials(address.resolve(uri, Path.cwd()))
    for folder in tracked_folders(path):
        try:
            if folder.is_live():
                report.live.append(folder.path)
                continue
            if folder.mark_if_killed():
                report.killed.append(folder.path)
            if not folder.has_notes():
                folder.note_destination(_saved_options(folder))
            if move and target != folder.notes().uri:
                folder.note(uri=target, delivered_record=None)
            if folder.is_delivered():
                report.up_to_date.append(folder.path)
            # Once a store has failed, do not wait for it again folder by folder.
            elif error := request(folder, "finish", uri, long_timeout and not report.errors):
                report.errors[folder.path] = error
            else:
                report.sent.append(folder.path)
        except (UserError, OSError, EOFError, ValueError, TypeError) as error:
            report.errors[folder.path] = str(error) or type(error).__name__
    return report


def request(
    folder: TrackedFolder, action: Action, given_uri: str | None, long_timeout: bool = False
) -> str | None:
    """Has the sender do one thing, and returns what went wrong, if anything."""
    uri = folder.notes().uri
    if (moved := address.after_move(uri, folder.path)) != uri:
        uri = folder.note(uri=moved).uri
    with closing(Link(folder.path, address.with_credentials(uri, given_uri), long_timeout)) as link:
        return link.ask(action)


def _saved_options(folder: TrackedFolder) -> TrackingOptions:
    if folder.is_group:
        member = next((found for found in tracked_folders(folder.path) if not found.is_group), None)
        options = _saved_options(member) if member else TrackingOptions()
        return options.model_copy(update={"run_name": None})
    return TrackingOptions(**folder.read_settings().get("tracking", {}))
