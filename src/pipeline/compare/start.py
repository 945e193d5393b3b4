"""Starts or resumes a comparison, and owns its folder."""

import contextlib
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline import tracking
from pipeline.compare.page import comparison_page
from pipeline.compare.plan import plan
from pipeline.compare.record import Comparison, Request, read_comparison, write_comparison
from pipeline.compare.request import sort_arguments
from pipeline.compare.stages import Stages
from pipeline.compare.terminal import show_outcome, show_plan
from pipeline.compare.verdict import overall
from pipeline.config.compose import Composer
from pipeline.config.overrides import parse_override
from pipeline.config.store import new_folder_name
from pipeline.console import say
from pipeline.errors import RunError, UserError
from pipeline.plugin.config import TrackingOptions
from pipeline.record.folder import RunFolder
from pipeline.record.locate import COMPARISON_FILE, RUNS, run_folders
from pipeline.report.page import REPORT_FILE, write_page
from pipeline.training.signals import Signals

CHANGEABLE = ("hydra.launcher.", "hydra/launcher", "tracking.uri")


def start_comparison(request: Request, path: Path | None = None) -> None:
    path = (path or RUNS / new_folder_name()).expanduser().absolute()
    # Runs are known by their config, so those of an optimizer since edited would pass for new.
    if (path / COMPARISON_FILE).is_file():
        raise UserError(
            f"{RunFolder(path)} holds a comparison already. Continue it with "
            f"`pipeline resume {RunFolder(path)}`, or choose another folder with -o."
        )
    if path.is_file() or any(path.glob("[!.]*")):
        raise UserError(f"-o: {RunFolder(path)} is not an empty folder. Choose another.")
    _compare(path, Comparison(baseline="", request=request, started_at=time.time()))


def resume_comparison(path: Path, overrides: Sequence[str] = ()) -> None:
    path = path.absolute()
    comparison = read_comparison(path)
    request, changed = comparison.request, [parse_override(t).key_or_group for t in overrides]
    if refused := [key for key in changed if not key.startswith(CHANGEABLE)]:
        raise UserError(
            f"{refused[0]}: a resumed comparison keeps its settings, so that its runs stay "
            "comparable. You can change hydra/launcher, hydra.launcher.* and tracking.uri."
        )
    if comparison.status == "finished" and not _crashed(path):
        tracking.send_if_behind(RunFolder(path), TrackingOptions())
        return show_outcome(path, comparison)
    if "hydra/launcher" in changed:  # The old launcher's options mean nothing to the new one.
        request.overrides = [text for text in request.overrides if "hydra.launcher." not in text]
    kept = [text for text in request.overrides if parse_override(text).key_or_group not in changed]
    request.overrides = [*kept, *overrides]
    # Its recipes and plugins are its project's, unless the folder has been moved out of it.
    is_at_home = Path(comparison.project).is_dir() and path.is_relative_to(comparison.project)
    with contextlib.chdir(comparison.project if is_at_home else Path.cwd()):
        _compare(path, comparison)


def _compare(path: Path, comparison: Comparison) -> None:
    request, composer = comparison.request, Composer(comparison.request.config_dir)
    arguments = sort_arguments(composer, request.optimizers, request.overrides)
    workloads = plan(composer, arguments, request.trials)
    show_plan(path, workloads, request.seeds)
    comparison.baseline = arguments.contenders[0].label
    comparison.project = str(composer.registry.project)
    with _recorded(path, comparison, workloads[0].config.tracking):
        for folder in _crashed(path):  # The cause may have been mended since.
            with folder.editing() as result:
                result.end("interrupted")
        experiments = Stages(composer, path, arguments.launcher).run(workloads, request.seeds)
        comparison.experiments = experiments
        comparison.end()
        comparison.verdicts = {
            label: overall(experiment.verdicts[label] for experiment in experiments)
            for label in experiments[0].verdicts
        }
        write_page(comparison_page(path, comparison), path / REPORT_FILE)
    show_outcome(path, comparison)


def _crashed(path: Path) -> list[RunFolder]:
    return [folder for folder in run_folders(path) if folder.read_result().failure_kind == "error"]


@contextlib.contextmanager
def _recorded(path: Path, comparison: Comparison, options: TrackingOptions) -> Iterator[None]:
    """Keeps comparison.json and MLflow's parent run in step with how the block ends."""
    folder = RunFolder(path)
    with _owning(folder), Signals().handled():
        comparison.start()
        comparison.verdicts, comparison.experiments = {}, []
        write_comparison(path, comparison)
        with tracking.mirror_group(path, options) as mirror:
            try:
                yield
            except BaseException as error:
                comparison.fail(error)
                if isinstance(error, KeyboardInterrupt):
                    say(f"The comparison is unfinished. Go on with: pipeline resume {folder}")
                if isinstance(error, RunError):
                    advice = f"Finished runs are kept. To go on: pipeline resume {folder}"
                    raise RunError(f"{error}\n{advice}") from error
                raise
            finally:
                comparison.run_id = mirror.run_id or comparison.run_id
                write_comparison(path, comparison)


@contextlib.contextmanager
def _owning(folder: RunFolder) -> Iterator[None]:
    """Keeps other processes out. A comparison that is refused before any run leaves nothing."""
    path = folder.path
    before = set(path.iterdir()) if path.exists() else None
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"-o: cannot create {folder}: {error.strerror}.") from error
    with folder.owned():
        try:
            yield
        except UserError:
            if not any(run_folders(path)):
                for entry in {path} if before is None else set(path.iterdir()) - before:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            raise
