"""What a comparison prints before it starts, and when it ends."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.compare import tables
from pipeline.compare.plan import Workload
from pipeline.compare.record import Comparison
from pipeline.console import say, short_path, show_table, warn
from pipeline.plugin.config import Config
from pipeline.record.folder import RunFolder
from pipeline.record.locate import COMPARISON_FILE
from pipeline.report.page import REPORT_FILE

FEW_SEEDS = 4


def show_plan(path: Path, workloads: Sequence[Workload], seeds: int) -> None:
    entries = [entry for workload in workloads for entry in workload.entries]
    trials, reruns = sum(len(entry.points) for entry in entries), len(entries) * seeds
    say(
        f"Comparison {RunFolder(path)}: {trials + reruns} runs. {trials} tune, and {reruns} train "
        f"the winners on {seeds} fresh seeds."
    )
    for workload in workloads:
        config = workload.config
        schedulers = " or ".join(dict.fromkeys(e.config.scheduler.name for e in workload.entries))
        say(
            f"\n{workload.name}: {_budget(config)} a run, scheduler {schedulers}, "
            f"tuned on {config.objective}, early stopping off"
        )
        rows = [[e.label, len(e.points), "  ".join(e.space) or "nothing"] for e in workload.entries]
        show_table(["optimizer", "trials", "searched"], rows)
        if keys := dict.fromkeys(key for entry in workload.entries for key in entry.set_aside):
            say(f"Each starts from its own defaults, not from the recipe's {', '.join(keys)}.")
    if seeds < FEW_SEEDS:
        warn(f"with {seeds} seeds, only a very large difference can be detected.")


def _budget(config: Config) -> str:
    limits = {"steps": config.trainer.max_steps, "epochs": config.trainer.epoch_limit}
    return " or ".join(f"{count:,} {unit}" for unit, count in limits.items() if count)


def show_outcome(path: Path, comparison: Comparison) -> None:
    for experiment in comparison.experiments:
        scores, pace = tables.score_table(experiment), tables.pace_table(experiment)
        say(f"\n{experiment.name}: {tables.about(experiment)}")
        show_table(scores.header, scores.rows)
        say(f"\n{tables.about_target(experiment)}")
        show_table(pace.header, pace.rows)
        for warning in experiment.warnings:
            warn(f"{experiment.name}: {warning}" if len(comparison.experiments) > 1 else warning)
    say(f"\n{tables.about_intervals(comparison)}\n{tables.COVERAGE}\n")
    for label in comparison.verdicts:
        say(tables.sentence(comparison, label))
    say(f"\nreport  {short_path(path / REPORT_FILE)}\nrecord  {short_path(path / COMPARISON_FILE)}")
