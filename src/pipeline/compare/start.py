"""Starts or resumes a comparison, and owns its folder."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline import tracking
from pipeline.compare.caveats import caveats
from pipeline.compare.command_line import check_budget
from pipeline.compare.format_1 import SingleTuning
from pipeline.compare.paper import write_report
from pipeline.compare.plan import plan
from pipeline.compare.record import Comparison, ComparisonRequest, read_comparison, write_comparison
from pipeline.compare.request import sort_arguments
from pipeline.compare.stages import Contest, Stages
from pipeline.compare.standings import judge_experiment
from pipeline.compare.terminal import show_outcome, show_plan
from pipeline.compare.tuning import Budget, Tuning
from pipeline.compare.verdict import ERROR_RATE, overall
from pipeline.compare.versions import check_code, label_code, versions_used
from pipeline.config.compose import Composer
from pipeline.config.overrides import parse_override
from pipeline.config.store import new_folder_name
from pipeline.console import say
from pipeline.credentials import has_hidden_credentials, hide_credentials, without_credentials
from pipeline.errors import RunError, UserError
from pipeline.history.removal import delete_own_files
from pipeline.plugin.config import Config, TrackingOptions
from pipeline.record.code import pinned_code
from pipeline.record.folder import RunFolder
from pipeline.record.locate import COMPARISON_FILE, RUNS, run_folders
from pipeline.training.signals import Signals

CHANGEABLE = ("hydra.launcher.", "hydra/launcher", "tracking.uri")


def start_comparison(request: ComparisonRequest, path: Path | None = None) -> Path:
    path = (path or RUNS / new_folder_name()).expanduser().absolute()
    # Runs are known by their config, so those of an optimizer since edited would pass for new.
    if (path / COMPARISON_FILE).is_file():
        raise UserError(
            f"{RunFolder(path)} holds a comparison already. Continue it with "
            f"`pipeline resume {RunFolder(path)}`, or choose another folder with -o."
        )
    if path.is_file() or any(path.glob("[!.]*")):
        raise UserError(f"-o: {RunFolder(path)} is not an empty folder. Choose another.")
    started = Comparison(
        baseline="", request=request, error_rate=ERROR_RATE, started_at=time.time()
    )
    _compare(path, started)
    return path


def resume_comparison(
    path: Path,
    overrides: Sequence[str] = (),
    *,
    seeds: int | None = None,
    trials: int | None = None,
    changed_code: bool = False,
) -> None:
    """More `seeds` or `trials` extend it."""
    path = path.absolute()
    comparison = read_comparison(path)
    _change(comparison.request, overrides)
    is_extended = _extend(comparison, trials, seeds)
    results = (folder.read_result() for folder in run_folders(path))
    has_crashes = any(result.failure_kind in ("error", "killed") for result in results)
    # What format 1 concluded stands.
    if comparison.is_complete and not is_extended and (comparison.format == 1 or not has_crashes):
        tracking.send_if_behind(RunFolder(path), TrackingOptions())
        return show_outcome(path, comparison)
    _require_credentials(comparison.request)
    # Its recipes and plugins are its project's, unless the folder has been moved out of it.
    is_at_home = Path(comparison.project).is_dir() and path.is_relative_to(comparison.project)
    with contextlib.chdir(comparison.project if is_at_home else Path.cwd()):
        _compare(path, comparison, changed_code)


def _change(request: ComparisonRequest, overrides: Sequence[str]) -> None:
    """Takes changes of where runs go, and the passwords that the record leaves out."""
    restated = {hide_credentials(text): text for text in overrides}
    stored = [request.overrides, *request.workloads.values()]
    overrides = [t for t in overrides if not any(hide_credentials(t) in texts for texts in stored)]
    for texts in stored:
        texts[:] = [restated.get(text, text) for text in texts]
    changed = [parse_override(text).key_or_group for text in overrides]
    if refused := [key for key in changed if not key.startswith(CHANGEABLE)]:
        raise UserError(
            f"{refused[0]}: a resumed comparison keeps its settings, so that its runs stay "
            "comparable. You can change hydra/launcher, hydra.launcher.* and tracking.uri, and "
            "raise --seeds and --trials."
        )
    if "hydra/launcher" in changed:  # The old launcher's options mean nothing to the new one.
        request.overrides = [text for text in request.overrides if "hydra.launcher." not in text]
    kept = [text for text in request.overrides if parse_override(text).key_or_group not in changed]
    request.overrides = [*kept, *overrides]


def _require_credentials(request: ComparisonRequest) -> None:
    for texts in (request.overrides, *request.workloads.values()):
        for index, text in enumerate(texts):
            if parse_override(text).key_or_group == "tracking.uri":
                # MLflow can take them from the environment.
                texts[index] = without_credentials(text) if has_hidden_credentials(text) else text
            elif has_hidden_credentials(text):
                raise UserError(f"Credentials are not stored. Type this again, in full: {text}")


def _extend(comparison: Comparison, trials: int | None, seeds: int | None) -> bool:
    request = comparison.request
    before = (request.trials, request.seeds)
    after = (before[0] if trials is None else trials, before[1] if seeds is None else seeds)
    if after == before:
        return False
    check_budget(*after)
    if after[0] < before[0] or after[1] < before[1]:
        raise UserError(
            f"This comparison has --trials {before[0]} and --seeds {before[1]}. Give the new "
            "totals, which cannot be lower."
        )
    if comparison.format == 1:
        raise UserError(
            "This comparison was tuned only once, so more seeds would only make its luck look "
            "certain. It keeps its verdicts. Start a new one with `pipeline compare`."
        )
    comparison.earlier_budgets.append(before)
    request.trials, request.seeds = after
    return True


def _compare(path: Path, comparison: Comparison, changed_code: bool = False) -> None:
    request, composer = comparison.request, Composer(comparison.request.config_dir)
    arguments, is_old = (
        sort_arguments(composer, request.optimizers, request.overrides),
        comparison.format == 1,
    )
    workloads = plan(
        composer,
        arguments,
        request.workloads,
        may_change_trainer=not is_old,
        suite_sets_optimizers=request.suite_sets_optimizers,
    )
    budgets = [Budget(*b) for b in (*comparison.earlier_budgets, (request.trials, request.seeds))]
    protocol = SingleTuning if is_old else Tuning
    contests = [
        Contest(entry, protocol(entry.space, entry.config.seed, budgets))
        for workload in workloads
        for entry in workload.entries
    ]
    show_plan(path, comparison, workloads, contests)
    comparison.baseline = arguments.contenders[0].label
    comparison.project = str(composer.registry.project)
    with pinned_code(), _recorded(path, comparison, workloads[0].config):
        check_code(path, comparison, contests, changed_code)
        Stages(composer, path, arguments.launcher).run(contests)
        label_code(path, comparison, contests)
        for workload in workloads:
            own = [contest for contest in contests if contest.entry.workload == workload.name]
            tests = len(contests) - len(workloads)
            comparison.experiments.append(judge_experiment(path, comparison, workload, own, tests))
            comparison.experiments[-1].warnings = caveats(workload, comparison.experiments[-1])
        comparison.verdicts = {
            label: overall(experiment.verdicts[label] for experiment in comparison.experiments)
            for label in comparison.experiments[0].verdicts
        }
        comparison.versions = versions_used(path, contests)
        comparison.end()
        write_comparison(path, comparison)
        # From the record, which has no credentials.
        write_report(path, comparison := read_comparison(path))
    show_outcome(path, comparison)


@contextlib.contextmanager
def _recorded(path: Path, comparison: Comparison, config: Config) -> Iterator[None]:
    """Keeps comparison.json and MLflow's parent run in step with how the block ends."""
    folder = RunFolder(path)
    with _owning(folder), Signals().handled():
        before = read_comparison(path) if folder.record_file else None
        comparison.start()
        comparison.verdicts, comparison.experiments = {}, []
        write_comparison(path, comparison)
        with tracking.mirror_group(path, config.tracking, hide=config.hide) as mirror:
            try:
                yield
            except BaseException as error:
                comparison.fail(error, hide=config.hide)
                comparison.verdicts, comparison.experiments = {}, []
                if isinstance(error, UserError) and before and before.is_complete:
                    comparison = before  # A refused extension costs it nothing.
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
    existed, is_new = path.exists(), folder.record_file is None
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"-o: cannot create {folder}: {error.strerror}.") from error
    with folder.owned():
        try:
            yield
        except UserError:
            if is_new and not any(run_folders(path)):
                delete_own_files(Path(os.path.normpath(path)), keep_folder=existed)
            raise
