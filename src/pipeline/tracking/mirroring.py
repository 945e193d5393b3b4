"""Mirrors a folder while its owner works. Whatever goes wrong here is one warning."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from pipeline.config.settings import TrackingOptions
from pipeline.console import warn
from pipeline.record.files import without_credentials
from pipeline.record.folder import RunFolder
from pipeline.tracking import address, provenance
from pipeline.tracking.catch_up import deliver, failure, sync
from pipeline.tracking.fluent import lend_run
from pipeline.tracking.link import SHARED, Link, service, shared
from pipeline.tracking.subject import Subject

BEGIN_SECONDS = 60


def warm_up(options: TrackingOptions) -> None:
    """Has MLflow imported and the store made ready on another core. Writes nothing."""
    if _needs_own_sender(options):
        with suppress(OSError):
            service().tell(address.resolve(options.uri, Path.cwd()))


def preload(options: TrackingOptions) -> None:
    """Call before forking: the forks then share one sender and one capture of provenance."""
    with suppress(OSError):
        provenance.capture_for_forks(Path.cwd(), options.git_diff)
        if _needs_own_sender(options):
            _ = service().endpoint


def _needs_own_sender(options: TrackingOptions) -> bool:
    uri = address.resolve(options.uri, Path.cwd())
    return SHARED not in os.environ and not address.is_out_of_reach(uri)


class Mirror:
    def __init__(self, path: Path, options: TrackingOptions) -> None:
        self._subject = Subject(path)
        self._options = options
        self._link: Link | None = None
        self._warned = False

    @property
    def run_id(self) -> str | None:
        """None until MLflow has been reached."""
        return self._subject.notes().run_id if self._subject.is_noted() else None

    def begin(self, stack: ExitStack) -> None:
        subject = self._subject
        with self._warning():
            if subject.is_group:
                stack.enter_context(subject.group_lock())
            project = Path(subject.record().get("project") or Path.cwd())
            if not subject.in_live_group() and (edited := provenance.edited_plugins(subject.path)):
                warn(
                    f"{', '.join(edited)} changed since {subject.folder} began. If it is in use "
                    "here, the results will mix the old code with the new."
                )
            provenance.write(subject.path, project, self._options.git_diff)
            uri = address.with_credentials(subject.enrol(self._options).uri, self._options.uri)
            if subject.must_wait_for_sync():
                return
            self._link = stack.enter_context(closing(Link(subject.path, uri)))
            # A user's first direct call needs the run to exist.
            self._warn(failure(uri, self._link.ask("begin", BEGIN_SECONDS)))
            stack.enter_context(shared() if subject.is_group else lend_run(uri, self.run_id))

    def finish(self) -> None:
        subject = self._subject
        with self._warning():
            if subject.must_wait_for_sync():
                return
            if subject.is_group:
                self._warn(next(iter(sync(subject.path, self._options).errors.values()), None))
            if self._link:
                with suppress(OSError, EOFError):  # If the sender was killed, another takes over.
                    if self._link.is_shared and not subject.is_group and subject.in_live_group():
                        # The next trial need not wait: the group checks every delivery at its end.
                        return self._link.tell("finish")
                    return self._warn(failure(subject.notes().uri, self._link.ask("finish")))
            self._warn(deliver(subject, self._options.uri))

    def update(self, register_as: Mapping[str, str]) -> None:
        with self._warning():
            notes = self._subject.enrol(self._options)
            if register_as:
                self._subject.note(register_as=notes.register_as | dict(register_as))
        self.finish()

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
            if self._subject.in_live_group():
                return  # The group warns once for all its members.
        warn(
            f"tracking is behind ({without_credentials(error)}). The folder keeps everything; "
            f"send it later with `pipeline sync {self._subject.folder}`."
        )


@contextmanager
def mirror_group(path: Path, options: TrackingOptions) -> Iterator[Mirror]:
    """One parent run for the runs and groups inside `path`; leaving delivers them all.

    Write sweep.json or comparison.json before entering, and its last status before leaving.
    """
    mirrored = Mirror(path, options)
    with ExitStack() as stack:
        mirrored.begin(stack)
        stack.callback(mirrored.finish)
        yield mirrored


@contextmanager
def mirror(folder: RunFolder, options: TrackingOptions) -> Iterator[Mirror]:
    """Follows the journal; leaving sends the rest, and the status that result.json has then."""
    with mirror_group(folder.path, options) as mirrored:
        yield mirrored


def update(
    folder: RunFolder, options: TrackingOptions, register_as: Mapping[str, str] | None = None
) -> None:
    """Sends what was added to a run that has ended.

    `register_as` has registry names, by exporter, that config.yaml does not.
    """
    Mirror(folder.path, options).update(register_as or {})


def settle(folder: RunFolder, options: TrackingOptions) -> None:
    """Sends a run or a group that has ended, unless MLflow has all of it."""
    if not Subject(folder.path).is_settled():
        update(folder, options)


def where(folder: RunFolder, options: TrackingOptions) -> str:
    """A link or a command that opens the run, or the group, in MLflow."""
    subject = Subject(folder.path)
    if not subject.is_settled():
        if subject.in_live_group():
            return f"pipeline ui {folder}"
        return f"not all there yet; run `pipeline sync {folder}`"
    notes = subject.notes()
    return notes.page(notes.uri) if address.is_http(notes.uri) else f"pipeline ui {folder}"
