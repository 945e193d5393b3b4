"""What a comparison prints before it starts, and when it ends."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.compare import protocol, tables
from pipeline.compare.paper import FIGURES, TABLES
from pipeline.compare.plan import Workload
from pipeline.compare.points import RATE, Space
from pipeline.compare.record import Comparison
from pipeline.compare.stages import Contest
from pipeline.compare.tuning import SCAN_STEP
from pipeline.console import say, short_path, show_table, warn
from pipeline.record.folder import RunFolder
from pipeline.record.locate import COMPARISON_FILE
from pipeline.report.page import REPORT_FILE, Table

FEW_SEEDS = 4


def show_plan(
    path: Path, comparison: Comparison, workloads: Sequence[Workload], contests: Sequence[Contest]
) -> None:
    trials, seeds = comparison.request.trials, comparison.request.seeds
    tunings = [contest.tuning for contest in contests]
    if comparison.format == 1:
        say(f"Comparison {RunFolder(path)} goes on as it began: one tuning, then {seeds} seeds.")
        return
    runs = seeds * sum(len(tuning.space.points(0, trials, trials, 0)) for tuning in tunings)
    scanned = (2 * SCAN_STEP + 1) * sum(tuning.moves_range for tuning in tunings)
    more = f", and {scanned} or more to find the rates' ranges" * bool(scanned)
    say(f"Comparison {RunFolder(path)}: {runs} runs on {seeds} fresh seeds{more}.")
    for workload in workloads:
        config = workload.config
        schedulers = " or ".join(
            dict.fromkeys(
                entry.space.sweeps.get("scheduler", entry.config.scheduler.name)
                for entry in workload.entries
            )
        )
        say(
            f"\n{workload.name}: {workload.budget} a run, trainer {config.trainer.name}, scheduler "
            f"{schedulers}, tuned on {config.objective}, early stopping off"
        )
        rows = [[entry.label, _searched(entry.space, trials)] for entry in workload.entries]
        show_table(["optimizer", "searched"], rows)
        if keys := dict.fromkeys(key for entry in workload.entries for key in entry.set_aside):
            say(f"Each starts from its own defaults, not from the recipe's {', '.join(keys)}.")
    if seeds < FEW_SEEDS:
        warn(f"with {seeds} seeds, only a very large difference can be detected.")


def _searched(space: Space, trials: int) -> str:
    parts = {key: f"{key}={sweep}" for key, sweep in space.sweeps.items()}
    if space.rate and trials > 1:
        parts[RATE] = f"{RATE}, starting from {space.middle:g}"
    return "  ".join(parts.values()) or "nothing"


def show_outcome(path: Path, comparison: Comparison) -> None:
    for experiment in comparison.experiments:
        say(f"\n{experiment.name}: {tables.about(experiment)}")
        _show(tables.score_table(experiment))
        say("")
        _show(tables.tuning_table(experiment))
        say(f"\n{tables.about_target(experiment)}")
        _show(tables.pace_table(experiment))
        for warning in experiment.warnings:
            warn(f"{experiment.name}: {warning}" if len(comparison.experiments) > 1 else warning)
    say(f"\n{protocol.about_intervals(comparison)}\n{protocol.coverage(comparison)}\n")
    for warning in protocol.warnings(comparison):
        warn(warning)
    for label in comparison.verdicts:
        say(tables.sentence(comparison, label))
    say("")
    files = {"report": REPORT_FILE, "record": COMPARISON_FILE, "tables": TABLES, "charts": FIGURES}
    for name, file in files.items():
        if (path / file).exists():
            say(f"{name}  {short_path(path / file)}")


def _show(table: Table) -> None:
    show_table(list(map(str, table.header)), table.rows)
