"""Starts or resumes a comparison, keeps its folder, and prints its plan and its outcome."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.compare import studies, tables
from pipeline.compare.caveats import caveats
from pipeline.compare.command_line import check_budget
from pipeline.compare.curves import may_decay
from pipeline.compare.experiment_results import judge_experiment
from pipeline.compare.plan import Workload, plan
from pipeline.compare.record import (
    ERROR_RATE,
    MIN_BUDGETS,
    Comparison,
    ComparisonRequest,
    overall,
    read_comparison,
    write_comparison,
)
from pipeline.compare.report import FIGURES, TABLES, write_report
from pipeline.compare.request import sort_arguments
from pipeline.compare.speedup import add_speedups
from pipeline.compare.stages import TuningRuns, check_code, label_code, run_stages, versions_used
from pipeline.compare.timing import time_optimizers
from pipeline.compare.tuning import RATE, SCAN_STEP, Budget, SingleTuning, Space, Tuning
from pipeline.core.config.choices import new_folder_name
from pipeline.core.config.compose import Composer
from pipeline.core.config.overrides import override_key
from pipeline.core.console import say, short_path, show_table, warn
from pipeline.core.credentials import has_hidden_credentials, hide_credentials, without_credentials
from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.config import Config, TrackingOptions
from pipeline.core.processes import Signals
from pipeline.report.page import REPORT_FILE, Table
from pipeline.store import tracking
from pipeline.store.code import pinned_code
from pipeline.store.folder import RunFolder
from pipeline.store.history.removal import delete_own_files
from pipeline.store.locate import COMPARISON_FILE, RUNS, run_folders
from pipeline.sweep.start import resumed_with

FEW_SEEDS = 4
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
    """Finishes a comparison, or extends it to a larger number of `seeds` or `trials`."""
    path = path.absolute()
    comparison = read_comparison(path)
    _apply_overrides(comparison.request, overrides)
    is_extended = _extend(comparison, trials, seeds)
    results = (folder.read_result() for folder in run_folders(path))
    has_crashes = any(result.failure_kind in ("error", "killed") for result in results)
    # A finished comparison of format 1 keeps its verdicts, even if runs crashed.
    if comparison.is_complete and not is_extended and (comparison.format == 1 or not has_crashes):
        tracking.send_if_behind(RunFolder(path), TrackingOptions())
        return _show_outcome(path, comparison)
    _require_credentials(comparison.request)
    typed = list(overrides)
    for flag, count in (("--seeds", seeds), ("--trials", trials)):
        if count is not None:
            typed += [flag, str(count)]
    # Recipes and plugins come from its project, unless it has been moved out of there.
    is_at_home = Path(comparison.project).is_dir() and path.is_relative_to(comparison.project)
    with contextlib.chdir(comparison.project if is_at_home else Path.cwd()):
        _compare(path, comparison, changed_code, typed)


def _apply_overrides(request: ComparisonRequest, overrides: Sequence[str]) -> None:
    """Applies a resume's overrides: the launcher, the tracking server, and retyped passwords."""
    restated = {hide_credentials(text): text for text in overrides}
    stored = [request.overrides, *request.workloads.values()]
    overrides = [t for t in overrides if not any(hide_credentials(t) in texts for texts in stored)]
    for texts in stored:
        texts[:] = [restated.get(text, text) for text in texts]
    changed = [override_key(text) for text in overrides]
    if refused := [key for key in changed if not key.startswith(CHANGEABLE)]:
        raise UserError(
            f"{refused[0]}: a resumed comparison keeps its settings, so that its runs stay "
            "comparable. You can change hydra/launcher, hydra.launcher.* and tracking.uri, and "
            "raise --seeds and --trials."
        )
    request.overrides = resumed_with(request.overrides, overrides)


def _require_credentials(request: ComparisonRequest) -> None:
    for texts in (request.overrides, *request.workloads.values()):
        for index, text in enumerate(texts):
            if override_key(text) == "tracking.uri":
                # MLflow can take them from the environment.
                texts[index] = without_credentials(text) if has_hidden_credentials(text) else text
            elif has_hidden_credentials(text):
                raise UserError(f"Credentials are not stored. Type this again, in full: {text}")


def _extend(comparison: Comparison, trials: int | None, seeds: int | None) -> bool:
    """Raises the budget if asked to, and returns whether it has changed."""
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


def _compare(
    path: Path, comparison: Comparison, changed_code: bool = False, typed: Sequence[str] = ()
) -> None:
    request, composer = comparison.request, Composer(comparison.request.config_dir)
    arguments = sort_arguments(composer, request.optimizers, request.overrides)
    workloads = plan(
        composer,
        arguments,
        request.workloads,
        stored_format=comparison.format,
        suite_sets_optimizers=request.suite_sets_optimizers,
    )
    budgets = [Budget(*b) for b in (*comparison.earlier_budgets, (request.trials, request.seeds))]
    protocol = SingleTuning if comparison.format == 1 else Tuning
    searches = [
        TuningRuns(entry, protocol(entry.space, entry.config.seed, budgets))
        for workload in workloads
        for entry in workload.entries
    ]
    _show_plan(path, comparison, workloads, searches)
    comparison.baseline, comparison.against = arguments.contenders[0].label, arguments.against()
    comparison.project = str(composer.registry.project)
    with pinned_code(), _recorded(path, comparison, workloads[0].config):
        check_code(path, comparison, searches, changed_code, typed)
        run_stages(composer, path, arguments.launcher, searches)
        label_code(path, comparison, searches)
        for workload in workloads:
            own = [search for search in searches if search.entry.workload == workload.name]
            tests = len(searches) - len(workloads)
            comparison.experiments.append(judge_experiment(path, comparison, workload, own, tests))
            comparison.experiments[-1].warnings = caveats(workload, comparison.experiments[-1])
        comparison.verdicts = {
            label: overall(experiment.verdicts[label] for experiment in comparison.experiments)
            for label in comparison.experiments[0].verdicts
        }
        _measure_speed(path, comparison, workloads)
        comparison.versions = versions_used(path, searches)
        comparison.end()
        write_comparison(path, comparison)
        comparison = read_comparison(path)  # The stored record has no credentials.
        write_report(path, comparison)
    _show_outcome(path, comparison)


def _measure_speed(path: Path, comparison: Comparison, workloads: Sequence[Workload]) -> None:
    say("")
    by_name = {workload.name: workload for workload in workloads}
    for study in dict.fromkeys(workload.study for workload in workloads):
        experiments = [e for e in comparison.experiments if e.study == study]
        longest = max(experiments, key=lambda experiment: experiment.steps)
        time_optimizers(path, by_name[longest.name], experiments)
    add_speedups(comparison)


@contextlib.contextmanager
def _recorded(path: Path, comparison: Comparison, config: Config) -> Iterator[None]:
    """Keeps comparison.json and MLflow's parent run in step with how the block ends."""
    folder = RunFolder(path)
    with _owning(folder), Signals().handled():
        before = read_comparison(path) if folder.record_file else None
        comparison.start()
        comparison.clear_results()
        write_comparison(path, comparison)
        with tracking.mirror_group(path, config.tracking, hide=config.hide) as mirror:
            try:
                yield
            except BaseException as error:  # However it ends, the record must say so.
                comparison.fail(error, hide=config.hide)
                comparison.clear_results()
                if isinstance(error, UserError) and before and before.is_complete:
                    comparison = before  # A refused extension leaves the verdicts as they were.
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
    """Locks the folder. A comparison that is refused before any run leaves nothing behind."""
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


def _show_plan(
    path: Path,
    comparison: Comparison,
    workloads: Sequence[Workload],
    searches: Sequence[TuningRuns],
) -> None:
    trials, seeds = comparison.request.trials, comparison.request.seeds
    tunings = [search.tuning for search in searches]
    if comparison.format == 1:
        say(f"Comparison {RunFolder(path)} goes on as it began: one tuning, then {seeds} seeds.")
        return
    runs = seeds * sum(len(tuning.space.points(0, trials, trials, 0)) for tuning in tunings)
    scanned = (2 * SCAN_STEP + 1) * sum(tuning.moves_range for tuning in tunings)
    more = f", and {scanned} or more to find the rates' ranges" * bool(scanned)
    say(f"Comparison {RunFolder(path)}: {runs} runs on {seeds} fresh seeds{more}.")
    for name in dict.fromkeys(workload.study for workload in workloads):
        study = [workload for workload in workloads if workload.study == name]
        workload, config = study[0], study[0].config
        schedulers = " or ".join(
            dict.fromkeys(
                entry.space.sweeps.get("scheduler", entry.config.scheduler.name)
                for entry in workload.entries
            )
        )
        say(
            f"\n{name}: {', '.join(each.budget for each in study)} a run, trainer "
            f"{config.trainer.name}, scheduler {schedulers}, tuned on {config.objective}, early "
            "stopping off"
        )
        rows = [[entry.label, _searched(entry.space, trials)] for entry in workload.entries]
        show_table(["optimizer", "searched"], rows)
        keys = dict.fromkeys(key for entry in workload.entries for key in entry.dropped)
        if keys:
            say(f"Each starts from its own defaults, not from the recipe's {', '.join(keys)}.")
        if workload.scores_last_weights:
            say("For the speed-up, each run is scored on its last weights, and not on its best.")
        elif len(study) >= MIN_BUDGETS and not all(may_decay(e.config) for e in workload.entries):
            warn(f"{name}: a speed-up needs a rate that decays fully, as with scheduler=wsd.")
    if seeds < FEW_SEEDS:
        warn(f"with {seeds} seeds, only a very large difference can be detected.")


def _searched(space: Space, trials: int) -> str:
    parts = {key: f"{key}={sweep}" for key, sweep in space.sweeps.items()}
    if space.rate and trials > 1:
        parts[RATE] = f"{RATE}, starting from {space.middle:g}"
    return "  ".join(parts.values()) or "nothing"


def _show_outcome(path: Path, comparison: Comparison) -> None:
    for experiment in comparison.experiments:
        say(f"\n{experiment.name}: {tables.about(experiment)}")
        _show(tables.score_table(experiment))
        say("")
        _show(tables.tuning_table(experiment))
        for warning in experiment.warnings:
            warn(f"{experiment.name}: {warning}" if len(comparison.experiments) > 1 else warning)
    say(f"\n{tables.about_intervals(comparison)}\n{tables.coverage(comparison)}\n")
    for name, table in studies.named_tables(comparison).items():
        say(f"{name.capitalize()}:")
        _show(table)
        say("")
    for warning in tables.warnings(comparison):
        warn(warning)
    for label in comparison.verdicts:
        say(tables.sentence(comparison, label))
    for sentence in studies.sentences(comparison):
        say(sentence)
    say("")
    files = {"report": REPORT_FILE, "record": COMPARISON_FILE, "tables": TABLES, "charts": FIGURES}
    for name, file in files.items():
        if (path / file).exists():
            say(f"{name}  {short_path(path / file)}")


def _show(table: Table) -> None:
    show_table(list(map(str, table.header)), table.rows)
