"""Has the sender's process mirror a folder into MLflow, during a run or afterwards with `sync`.

A failure during a run costs only one warning, because the folder keeps everything.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.core.compat.mlflow import active_run
from pipeline.core.config.references import fill
from pipeline.core.console import say, warn
from pipeline.core.credentials import hide_credentials, without_credentials
from pipeline.core.errors import RunError, UserError
from pipeline.core.files import unshare_hard_links
from pipeline.core.plugin.config import TrackingOptions
from pipeline.store.folder import RunFolder
from pipeline.store.locate import run_folders
from pipeline.store.result import describe as describe_error
from pipeline.store.tracking import address, describe
from pipeline.store.tracking.link import SenderLink, shared_sender
from pipeline.store.tracking.service import Action
from pipeline.store.tracking.tracked import FETCHED, Evaluation, TrackedFolder, tracked_folders

BEGIN_SECONDS = 60
RUNS_PER_SEARCH = 100
Hide = Callable[[str], str]
"""This is `Config.hide`, which keeps secrets out of the tags, the run's name and the git diff."""


def mirror(
    folder: RunFolder, options: TrackingOptions, active: bool = True, hide: Hide = hide_credentials
) -> AbstractContextManager["Mirror"]:
    """Sends the metrics during the block, and the files and the final status after it.

    With `active`, the user's `mlflow.log_*` calls reach the run. Without it, entering does not wait
    for MLflow and sets nothing global, so many mirrors can be open at once.
    """
    return Mirror(folder.path, options, hide).following(active)


def mirror_group(
    path: Path, options: TrackingOptions, hide: Hide = hide_credentials
) -> AbstractContextManager["Mirror"]:
    """Makes one parent run for the runs and groups inside `path`, and delivers them on leaving.

    Own the folder and write its record before entering, and its last status before leaving.
    """
    return mirror(RunFolder(path), options, active=False, hide=hide)


def update(
    folder: RunFolder,
    options: TrackingOptions,
    register_as: Mapping[str, str] | None = None,
    hide: Hide = hide_credentials,
) -> None:
    """Sends what was added to a run that has ended.

    `register_as` has registry names, by exporter, that config.yaml does not.
    """
    if not TrackedFolder(folder.path).fetched_version():
        Mirror(folder.path, options, hide).update(register_as or {})


def send_if_behind(
    folder: RunFolder, options: TrackingOptions, hide: Hide = hide_credentials
) -> None:
    """Sends a run or a group that has ended, unless MLflow has all of it."""
    if not TrackedFolder(folder.path).is_delivered():
        update(folder, options, hide=hide)


def send_evaluation(
    run: RunFolder, evaluation: Evaluation, options: TrackingOptions, hide: Hide
) -> None:
    """Sends the scores of `pipeline eval`, after the run itself if MLflow lacks that."""
    folder = TrackedFolder(run.path)
    if not folder.has_notes():
        return say(f"MLflow does not have this run. `pipeline sync {folder}` sends it, with these.")
    if not (folder.notes().run_id or folder.is_live()):
        update(folder, options, hide=hide)
    if not folder.notes().run_id:
        return None  # `update` has warned, or the run's own process will.
    try:
        if not folder.must_wait_for_sync():
            _send_evaluations(folder, [evaluation], options.uri, long_timeout=False)
    except RunError as error:
        warn(f"tracking is behind ({error}). Send the scores later with `pipeline sync {folder}`.")


def _send_evaluations(
    folder: TrackedFolder, evaluations: Sequence[Evaluation], given: str | None, long_timeout: bool
) -> bool:
    """Returns whether MLflow lacked any of them."""
    if not evaluations:
        return False
    call = ("versions.log_evaluations", folder.notes().run_id, evaluations)
    return bool(ask_store(_store_of(folder, given), *call, long_timeout=long_timeout))


def ask_store(uri: str, function: str, *arguments: Any, long_timeout: bool = True) -> Any:
    """Has the sender call MODULE.NAME of this package. Returns its value, or raises RunError."""
    try:
        with closing(SenderLink(Path.cwd(), uri, long_timeout)) as link:
            return link.call(function, *arguments)
    except (OSError, EOFError) as error:
        raise RunError(f"The process that talks to MLflow stopped: {error!r}") from error


def where(run: RunFolder, options: TrackingOptions) -> str:
    """Returns a link or a command that opens the run, or the group, in MLflow."""
    folder = TrackedFolder(run.path)
    if not folder.is_delivered():
        if folder.in_live_group():
            return f"pipeline ui {run}"
        return f"not all there yet; run `pipeline sync {run}`"
    notes = folder.notes()
    return notes.page(notes.uri) if address.is_http(notes.uri) else f"pipeline ui {run}"


class Mirror:
    def __init__(self, path: Path, options: TrackingOptions, hide: Hide) -> None:
        self._folder = TrackedFolder(path)
        tags = {key: hide(str(value)) for key, value in options.tags.items()}
        name = options.run_name and hide(options.run_name)
        self._options = options.model_copy(update={"tags": tags, "run_name": name})
        self._hide = hide
        self._link: SenderLink | None = None
        self._active: tuple[str, str | None, str | None] | None = None
        self._warned = False
        self._earlier_run_id = self.run_id

    @property
    def run_id(self) -> str | None:
        """The ID of the MLflow run, or None until MLflow has been reached."""
        return self._folder.notes().run_id if self._folder.has_notes() else None

    def active(self) -> AbstractContextManager[None]:
        """Returns a context in which the user's `mlflow.log_*` calls reach this run."""
        self._create_run()
        return active_run(*self._active) if self._active else nullcontext()

    def _create_run(self) -> None:
        if self._link and not self._active:
            with self._warning():
                self._warn(self._link.ask("begin", BEGIN_SECONDS))
            experiment_id = self._folder.notes().experiment_id if self.run_id else None
            self._active = (self._link.uri, self.run_id, experiment_id)

    @contextmanager
    def following(self, active: bool) -> Iterator["Mirror"]:
        folder = self._folder
        with ExitStack() as stack:
            with self._warning():
                project = Path(folder.record().get("project") or Path.cwd())
                is_trial = folder.in_live_group()
                edited = [] if is_trial else describe.edited_plugins(folder.path)
                # Only the runs of an earlier release lack the record that would tell for sure.
                runs = (run.read_result() for run in run_folders(folder.path))
                if edited and not all(result.keeps_code for result in runs):
                    warn(
                        f"{', '.join(edited)} changed since {folder} began. If it is in use "
                        "here, the results will mix the old code with the new."
                    )
                describe.write(folder.path, project, self._options.git_diff, is_trial, self._hide)
                stored = folder.note_destination(self._options).uri
                if not folder.must_wait_for_sync():
                    uri = address.with_credentials(stored, self._options.uri)
                    self._link = stack.enter_context(closing(SenderLink(folder.path, uri)))
                    self._link.tell("follow")
                    if folder.is_group:
                        self._create_run()
                        stack.enter_context(shared_sender())
            if active:
                stack.enter_context(self.active())
            stack.callback(self._finish)
            yield self

    def _finish(self) -> None:
        folder = self._folder
        with self._warning():
            if folder.must_wait_for_sync():
                return
            if folder.is_group:
                # If MLflow lost the group's own run, it has probably lost the members too.
                was_lost = self._earlier_run_id not in (None, self.run_id)
                report = sync(folder.path, self._options.uri, check=was_lost)
                self._warn(next(iter(report.errors.values()), None))
            if self._link:
                with suppress(OSError, EOFError):  # If the sender was killed, another takes over.
                    if self._link.is_shared and not folder.is_group and folder.in_live_group():
                        # The next trial need not wait: the group checks every delivery at its end.
                        return self._link.tell("finish")
                    return self._warn(self._link.ask("finish"))
            request(folder, "finish", self._options.uri)

    def update(self, register_as: Mapping[str, str]) -> None:
        with self._warning():
            notes = self._folder.note_destination(self._options)
            if register_as:
                self._folder.note(register_as=notes.register_as | dict(register_as))
        self._finish()

    @contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever goes wrong in tracking, the run must go on.
            self._warn(describe_error(error))

    def _warn(self, error: str | None) -> None:
        if not error or self._warned:
            return
        self._warned = True
        with suppress(OSError):
            if self._folder.in_live_group():
                return  # The group warns once for all its members.
        warn(
            f"tracking is behind ({without_credentials(error)}). The folder keeps everything; "
            f"send it later with `pipeline sync {self._folder}`."
        )


@dataclass
class SyncOutcome:
    sent: set[Path] = field(default_factory=set)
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
    folders = list(tracked_folders(path))
    intact = _find_intact(folders, uri, long_timeout) if check and not move else set()
    for folder in [*folders, *(tracked_folders(path / FETCHED.name) if check else ())]:
        # Once a store has failed, do not wait for it again folder by folder.
        is_patient = long_timeout and not report.errors
        try:
            is_behind = False
            if not folder.fetched_version():  # MLflow can lack only the scores of such a copy.
                if folder.is_live():
                    report.live.append(folder.path)
                    continue
                if folder.mark_if_killed():
                    report.killed.append(folder.path)
                if check and folder.inventory.is_incomplete():
                    # Earlier releases made hard links between a run's exports.
                    unshare_hard_links(folder.inventory.files(within=folder.exports))
                if not folder.has_notes():
                    folder.note_destination(_saved_options(folder))
                if move:
                    target = folder.destination_at(address.resolve(uri, Path.cwd()), Path.cwd())
                    if target["uri"] != folder.destination()["uri"]:
                        folder.note(**target, delivered_record=None)
                # A group that was sent again may have a new ID, which its members must name.
                is_intact = folder.path in intact and report.sent.isdisjoint(folder.path.parents)
                if check and not is_intact and folder.notes().run_id:
                    request(folder, "check", uri, is_patient)
                is_behind = not folder.is_delivered()
                if is_behind:
                    request(folder, "finish", uri, is_patient)
            if check or is_behind:
                is_behind |= _send_evaluations(folder, folder.evaluations(), uri, is_patient)
            if is_behind:
                report.sent.add(folder.path)
            else:
                report.up_to_date.append(folder.path)
        except (UserError, RunError, OSError, EOFError, ValueError, TypeError) as error:
            report.errors[folder.path] = str(error) or type(error).__name__
    return report


def _find_intact(folders: list[TrackedFolder], given: str | None, long_timeout: bool) -> set[Path]:
    """Returns the folders that their stores still have whole, and asks about many at a time.

    It hides each error, since the check of a single folder then meets it again and reports it.
    """
    by_store: dict[str, list[Path]] = {}
    for folder in folders:
        with suppress(OSError, ValueError, TypeError):
            if folder.is_delivered() and folder.destination()["uri"] == folder.notes().uri:
                by_store.setdefault(folder.notes().uri, []).append(folder.path)
    intact: set[Path] = set()
    for paths in by_store.values():
        with suppress(RunError):
            store = _store_of(TrackedFolder(paths[0]), given)
            for start in range(0, len(paths), RUNS_PER_SEARCH):
                call = ("sender.find_intact", paths[start : start + RUNS_PER_SEARCH])
                intact.update(ask_store(store, *call, long_timeout=long_timeout))
    return intact


def request(
    folder: TrackedFolder, action: Action, given_uri: str | None = None, long_timeout: bool = False
) -> None:
    """Has the sender do one thing, and raises RunError if that fails."""
    if action == "finish" and folder.is_copy():
        folder.leave_original()
    destination = folder.destination()
    if destination["uri"] != folder.notes().uri:
        folder.note(**destination)
    with closing(SenderLink(folder.path, _store_of(folder, given_uri), long_timeout)) as link:
        error = link.ask(action)
    if error:
        raise RunError(error)


def _store_of(folder: TrackedFolder, given: str | None) -> str:
    """Returns the folder's store, with the credentials of the given URI or else of its config."""
    stored = folder.destination()["uri"]
    if not (given or address.sqlite_file(stored)):
        with suppress(UserError):  # The variable that the config names may not be set.
            given = _saved_options(folder).uri
    return address.with_credentials(stored, given)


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
