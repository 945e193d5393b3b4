"""Delivers what MLflow missed, from the folders alone."""

from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.config.settings import TrackingOptions
from pipeline.errors import UserError
from pipeline.record.files import without_credentials
from pipeline.tracking import address
from pipeline.tracking.link import Link
from pipeline.tracking.subject import Subject, subjects

DIED = "Its process died without a word: killed, out of memory, or the machine went down."


@dataclass
class Report:
    sent: list[Path] = field(default_factory=list)
    level: list[Path] = field(default_factory=list)
    """MLflow had everything already."""
    live: list[Path] = field(default_factory=list)
    died: list[Path] = field(default_factory=list)
    errors: dict[Path, str] = field(default_factory=dict)


def sync(
    path: Path, options: TrackingOptions | None = None, *, move: bool = False, patient: bool = False
) -> Report:
    """Delivers every run and group at or below `path` that no process is working on.

    Each goes to its own store, with the credentials of `options.uri`; with `move`, to that URI.
    """
    report, given = Report(), options.uri if options else None
    target = without_credentials(address.resolve(given, Path.cwd()))
    for subject in subjects(path):
        try:
            if subject.is_live():
                report.live.append(subject.path)
                continue
            if _settle_if_dead(subject):
                report.died.append(subject.path)
            if not subject.is_noted():
                subject.enrol(_saved_options(subject))
            if move and target != subject.notes().uri:
                subject.note(uri=target, settled=None)
            if subject.is_settled():
                report.level.append(subject.path)
            # Once a store has failed, do not wait for it again folder by folder.
            elif error := deliver(subject, given, patient and not report.errors):
                report.errors[subject.path] = error
            else:
                report.sent.append(subject.path)
        except (UserError, OSError, EOFError, ValueError, TypeError) as error:
            report.errors[subject.path] = str(error) or type(error).__name__
    return report


def deliver(subject: Subject, given: str | None, patient: bool = False) -> str | None:
    """Returns what went wrong, if anything."""
    uri = subject.notes().uri
    if (moved := address.after_move(uri, subject.path)) != uri:
        uri = subject.note(uri=moved).uri
    with closing(Link(subject.path, address.with_credentials(uri, given), patient)) as link:
        return failure(uri, link.ask("finish"))


def failure(uri: str, error: str | None) -> str | None:
    return f"MLflow at {without_credentials(uri)}: {error}" if error else None


def _saved_options(subject: Subject) -> TrackingOptions:
    if subject.is_group:
        member = next((found for found in subjects(subject.path) if not found.is_group), None)
        options = _saved_options(member) if member else TrackingOptions()
        return options.model_copy(update={"run_name": None})
    return TrackingOptions(**subject.folder.read_settings().get("tracking", {}))


def _settle_if_dead(subject: Subject) -> bool:
    if not subject.is_group:
        subject.folder.read_result()  # Refuses a newer format.
    if subject.record().get("status") != "running":
        return False
    with suppress(UserError), subject.folder.owned():  # A resume may just have taken it.
        if subject.record().get("status") == "running":
            files = [subject.record_file, subject.folder.journal_file]
            last_seen = max(file.stat().st_mtime for file in files if file and file.exists())
            subject.update_record(status="failed", error=DIED, ended_at=last_seen)
            return True
    return False
