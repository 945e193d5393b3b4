"""Mirrors a folder while its owner works. Whatever goes wrong here is one warning."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from pathlib import Path

from pipeline.compat.mlflow import active_run
from pipeline.console import warn
from pipeline.credentials import hide_credentials, without_credentials
from pipeline.plugin.config import TrackingOptions
from pipeline.record.folder import RunFolder
from pipeline.record.locate import run_folders
from pipeline.tracking import address, provenance
from pipeline.tracking.link import SHARED, Link, sender_process, shared_sender
from pipeline.tracking.sync import request, sync
from pipeline.tracking.tracked import TrackedFolder

BEGIN_SECONDS = 60
Hide = Callable[[str], str]
"""`Config.hide`, which keeps secrets out of the tags, the run's name and the git diff."""


def warm_up(options: TrackingOptions) -> None:
    """Has MLflow imported and the store opened on another core. Writes nothing."""
    if _needs_own_sender(options):
        with suppress(OSError):
            sender_process().warm_up(address.resolve(options.uri, Path.cwd()))


def preload(options: TrackingOptions) -> None:
    """Call before forking: the forks then share one sender and one capture of provenance."""
    with suppress(OSError):
        provenance.capture_for_trials(Path.cwd(), options.git_diff)
        if _needs_own_sender(options):
            _ = sender_process().endpoint


def _needs_own_sender(options: TrackingOptions) -> bool:
    uri = address.resolve(options.uri, Path.cwd())
    return SHARED not in os.environ and not address.is_on_another_host(uri)


class Mirror:
    def __init__(self, path: Path, options: TrackingOptions, hide: Hide) -> None:
        self._folder = TrackedFolder(path)
        tags = {key: hide(str(value)) for key, value in options.tags.items()}
        name = options.run_name and hide(options.run_name)
        self._options = options.model_copy(update={"tags": tags, "run_name": name})
        self._hide = hide
        self._link: Link | None = None
        self._active: tuple[str, str | None] | None = None
        self._warned = False
        self._earlier_run_id = self.run_id

    @property
    def run_id(self) -> str | None:
        """None until MLflow has been reached."""
        return self._folder.notes().run_id if self._folder.has_notes() else None

    def active(self) -> AbstractContextManager[None]:
        """A block in which the user's `mlflow.log_*` calls reach this run."""
        self._create_run()
        return active_run(*self._active) if self._active else nullcontext()

    def _create_run(self) -> None:
        if self._link and not self._active:
            with self._warning():
                self._warn(self._link.ask("begin", BEGIN_SECONDS))
            self._active = (self._link.uri, self.run_id)

    @contextmanager
    def following(self, active: bool) -> Iterator[None]:
        folder = self._folder
        with ExitStack() as stack:
            with self._warning():
                project = Path(folder.record().get("project") or Path.cwd())
                is_trial = folder.in_live_group()
                edited = [] if is_trial else provenance.edited_plugins(folder.path)
                # Only the runs of an earlier release lack the record that would tell for sure.
                runs = (run.read_result() for run in run_folders(folder.path))
                if edited and not all(result.keeps_code for result in runs):
                    warn(
                        f"{', '.join(edited)} changed since {folder} began. If it is in use "
                        "here, the results will mix the old code with the new."
                    )
                provenance.write(folder.path, project, self._options.git_diff, is_trial, self._hide)
                stored = folder.note_destination(self._options).uri
                if not folder.must_wait_for_sync():
                    uri = address.with_credentials(stored, self._options.uri)
                    self._link = stack.enter_context(closing(Link(folder.path, uri)))
                    self._link.tell("follow")
                    if folder.is_group:
                        self._create_run()
                        stack.enter_context(shared_sender())
            if active:
                stack.enter_context(self.active())
            stack.callback(self._finish)
            yield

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
            self._warn(request(folder, self._options.uri, False, "finish"))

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
        except Exception as error:
            self._warn(f"{type(error).__name__}: {error}")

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


@contextmanager
def mirror(
    folder: RunFolder, options: TrackingOptions, active: bool = True, hide: Hide = hide_credentials
) -> Iterator[Mirror]:
    """Follows the journal; leaving sends the rest, and the status that result.json has then.

    Without `active` it leaves the process alone and does not wait, so many can be open at once.
    """
    mirrored = Mirror(folder.path, options, hide)
    with mirrored.following(active):
        yield mirrored


def mirror_group(
    path: Path, options: TrackingOptions, hide: Hide = hide_credentials
) -> AbstractContextManager[Mirror]:
    """One parent run for the runs and groups inside `path`; leaving delivers them all.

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
    Mirror(folder.path, options, hide).update(register_as or {})


def send_if_behind(
    folder: RunFolder, options: TrackingOptions, hide: Hide = hide_credentials
) -> None:
    """Sends a run or a group that has ended, unless MLflow has all of it."""
    if not TrackedFolder(folder.path).is_delivered():
        update(folder, options, hide=hide)


def where(run: RunFolder, options: TrackingOptions) -> str:
    """A link or a command that opens the run, or the group, in MLflow."""
    folder = TrackedFolder(run.path)
    if not folder.is_delivered():
        if folder.in_live_group():
            return f"pipeline ui {run}"
        return f"not all there yet; run `pipeline sync {run}`"
    notes = folder.notes()
    return notes.page(notes.uri) if address.is_http(notes.uri) else f"pipeline ui {run}"
