"""The end of a sweep: the winner's export, the ranking, the failures and what to type next."""

import shlex
import statistics
from collections.abc import Sequence

from pipeline import tracking
from pipeline.console import say, short_path, warn
from pipeline.errors import RunError, UserError
from pipeline.plugin.config import TrackingOptions
from pipeline.record.folder import LOG_FILE, RunFolder
from pipeline.record.status import describe
from pipeline.record.sweep import TrialRecord, as_stored, baseline_scores
from pipeline.report.page import REPORT_FILE
from pipeline.report.sweep import write_sweep_report
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.preload import one_thread
from pipeline.sweep.ranking import format_score, key_of, label, show_ranking, varying_keys
from pipeline.sweep.task import uri_override


def export_winner(sweep: SweepFolder, options: TrackingOptions, export: str) -> bool:
    """Returns False if an export failed."""
    summary = sweep.summary
    summary.reproduce = None
    if summary.winner is None:
        return True
    winner = sweep.trials[summary.winner]
    summary.reproduce = reproduce_command(sweep, winner)
    finished = [trial for trial in summary.trials if trial.status == "finished"]
    chosen = {"winner": [winner], "all": finished, "none": []}[export]
    outcomes = [export_trial(sweep.run(trial), options) for trial in chosen]
    return all(outcomes)


def reproduce_command(sweep: SweepFolder, trial: TrialRecord) -> str:
    summary = sweep.summary
    words = ["pipeline", "train"]
    words += ["--config-dir", summary.config_dir] if summary.config_dir else []
    words += ["--config-name", summary.config_name] if summary.config_name else []
    words += map(as_stored, trial.overrides)
    # The order of a sum, and so the last digits, depends on the threads.
    threads = sweep.run(trial).read_settings()["trainer"].get("threads")
    if threads and "trainer.threads" not in map(key_of, trial.overrides):
        words.append(f"trainer.threads={threads}")
    return shlex.join(words)


def export_trial(folder: RunFolder, options: TrackingOptions) -> bool:
    if folder.read_result().exports or not folder.read_settings().get("exporter"):
        return True
    from pipeline.saved.export import export_run

    try:
        with one_thread():
            export_run(folder, uri_override(options))
    except (UserError, RunError) as error:
        warn(f"{folder} was not exported in full: {error}")
        return False
    return True


def write_report(sweep: SweepFolder) -> None:
    try:
        write_sweep_report(sweep.path)
    except Exception as error:  # A plot never fails a sweep.
        warn(f"the report of {sweep} was not written: {describe(error)}")


def _show_baselines(sweep: SweepFolder) -> None:
    summary, texts = sweep.summary, []
    sign = 1 if summary.direction == "min" else -1
    for name, scores in baseline_scores(sweep.path, summary).items():
        mean = statistics.fmean(scores)
        spread = statistics.stdev(scores) if len(set(scores)) > 1 else None
        texts.append(f"{name} {format_score(mean, spread)}")
        if sign * summary.ranking[0].mean >= sign * mean:
            warn(f"the winner does not beat the {name} baseline on {summary.objective_name}.")
    if texts:
        say(f"baseline   {', '.join(texts)}")


def show_outcome(
    sweep: SweepFolder, trials: Sequence[TrialRecord], options: TrackingOptions
) -> None:
    summary = sweep.summary
    if summary.ranking:
        show_ranking(summary)
    if pruned := sum(trial.status == "pruned" for trial in trials):
        say(f"{pruned} of {len(trials)} trials were pruned.")
    if failed := [trial for trial in trials if trial.status == "failed"]:
        varying = varying_keys(trial.overrides for trial in sweep.trials.values())
        say(f"\n{len(failed)} of {len(trials)} trials failed:")
        for trial in failed:
            log = sweep.run(trial).path / LOG_FILE
            place = short_path(log if log.exists() else log.parent)
            say(f"  {place}  {label(trial.overrides, varying)}".rstrip())
            say("\n".join(f"    {line}" for line in (trial.error or "").splitlines()))
    say("")
    _show_baselines(sweep)
    if summary.winner:
        winner = RunFolder(sweep.path / summary.winner)
        exports = winner.read_result().exports
        exported = f", exported to {short_path(winner.exports)}" if exports else ""
        say(f"winner     {winner}{exported}")
        say(f"reproduce  {summary.reproduce}")
        say(f"report     {short_path(sweep.path / REPORT_FILE)}")
    say(f"mlflow     {tracking.where(RunFolder(sweep.path), options)}")
