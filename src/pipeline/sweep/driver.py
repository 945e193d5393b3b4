"""Runs a sweep: checks it, has an executor train the sweeper's jobs, and shows the outcome."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from pipeline.core.config.overrides import parse_override
from pipeline.core.console import say, short_path, warn
from pipeline.core.credentials import hide_credentials
from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.config import TrackingOptions, is_within
from pipeline.core.processes import Signals
from pipeline.report.page import REPORT_FILE, as_command, write_page
from pipeline.report.sweep import format_score, sweep_page
from pipeline.store import code, tracking
from pipeline.store.folder import LOG_FILE, RunFolder
from pipeline.store.result import describe
from pipeline.store.sweep import TrialRecord, as_stored, baseline_scores
from pipeline.sweep.comparability import (
    check_code,
    check_config,
    check_data,
    check_losses,
    check_splits,
    label_code,
    mixed_data,
    mixed_splits,
)
from pipeline.sweep.dry_run import find_mistake
from pipeline.sweep.folder import JobMaker, SweepFolder, TrialJob, read_options
from pipeline.sweep.grid import Sweeper
from pipeline.sweep.launchers.executor import Executor
from pipeline.sweep.launchers.hydra import recall_jobs
from pipeline.sweep.live_table import Board, open_screen
from pipeline.sweep.preload import DataCache, one_thread
from pipeline.sweep.ranking import key_of, label, show_ranking, varying_keys
from pipeline.sweep.schedule import create_executor, execute
from pipeline.sweep.task import TrialTask, uri_override
from pipeline.sweep.trunks import Trunks


@dataclasses.dataclass
class Driver:
    """Takes one sweep from its checks to its ranking, and keeps sweep.json up to date."""

    folder: SweepFolder
    maker: JobMaker
    task: TrialTask
    is_resume: bool
    changed_code_hint: str
    """What the user should type to go on although the code has changed."""
    signals: Signals = dataclasses.field(default_factory=Signals)

    def __post_init__(self) -> None:
        """Has MLflow imported on another core while the trials are composed. They wait for it."""
        master, overrides = self.maker.master, self.folder.summary.overrides
        if any(parse_override(t).is_sweep_override() for t in overrides if "tracking.uri" in t):
            return
        # The check of the trials reports a mistake, and names the point.
        with contextlib.suppress(UserError), self.maker.composer.explained([]):
            tracking.warm_up(read_options(TrackingOptions, master, "tracking"))

    def run(self, sweeper: Sweeper, changed_code: bool = False) -> None:
        folder, config = self.folder, sweeper.examples[0].config
        # The user may edit the project from now on, and every trial still gets today's code.
        code.pin_code_of(job.config for job in sweeper.examples)
        data, trunks = DataCache(), Trunks(folder, self.maker, sweeper)
        task = dataclasses.replace(
            self.task,
            varying=self.maker.varying,
            export=sweeper.export == "all",
            pruner=sweeper.pruner,
            trunks=trunks.sources,
        )
        executor = create_executor(task, self.maker, sweeper.total, sweeper.batch_size, data)
        if self.maker.pins.trainer and not executor.stacks_unasked:
            task = dataclasses.replace(task, may_stack=False)
        if sweeper.remaining or changed_code:
            check_code(folder, changed_code, self.changed_code_hint)
        self._check(sweeper, executor, data)
        code.snapshot()  # Otherwise each forked trial would scan all the imported modules.
        with self.recorded(config.tracking, config.hide):
            of_total = f" of {sweeper.total:,}" if sweeper.total > sweeper.remaining else ""
            say(f"Sweep {folder}: {sweeper.remaining:,}{of_total} trial(s) to run.")
            if sweeper.remaining:
                with contextlib.nullcontext() if executor.uses_terminal else open_screen() as draw:
                    board = Board(folder, task.varying, sweeper.remaining, draw)
                    self._train(sweeper, executor, task, board, trunks)
            folder.rank()
            is_exported = export_winner(folder, config.tracking, sweeper.export)
            if all(trial.has_ended for trial in sweeper.trials):
                trunks.remove_checkpoints()
                folder.summary.close(is_exported and sweeper.has_succeeded())
                folder.fail_if(mixed_data(folder, self.maker) or mixed_splits(folder))

    def _check(self, sweeper: Sweeper, executor: Executor, data: DataCache) -> None:
        """Raises UserError for anything that would spoil the sweep, before it is recorded."""
        if sweeper.remaining or not self.is_resume:
            check_config(self.folder, self.maker, self.is_resume)
        check_losses(self.folder, [job.config for job in sweeper.examples])
        # A list may be one stage of a comparison, whose next stage trains on the same data.
        if sweeper.remaining or self.folder.summary.kind == "list":
            check_data(self.folder, self.maker, data)
        if not sweeper.remaining:
            return
        self._require_resumable()
        exports = sweeper.export != "none"
        mistake = None if executor.is_remote else find_mistake(sweeper.examples, data, exports)
        if mistake:
            with self.maker.naming_point(mistake[0].overrides):
                raise UserError(mistake[1])
        check_splits(self.folder, self.maker, sweeper.examples, data)
        executor.prepare([job.config for job in sweeper.examples])

    def _require_resumable(self) -> None:
        """Asks for --trust now, since a trial that found out by itself would count as failed."""
        for trial in self.folder.trials.values():
            run = self.folder.run(trial)
            is_open = not trial.is_done or (self.is_resume and trial.failure_kind == "error")
            if is_open and run.checkpoints.is_dir():
                from pipeline.store.checkpoints import require_resumable

                require_resumable(run)

    def _train(
        self, sweeper: Sweeper, executor: Executor, task: TrialTask, board: Board, trunks: Trunks
    ) -> None:
        folder = self.folder

        def ask(count: int) -> list[TrialJob]:
            jobs = sweeper.ask(count)
            for trial in (folder.trials[job.folder] for job in jobs):
                if trial.status == "failed":
                    folder.reopen(trial)
            folder.save()  # A resume must know of every trial that may have a folder.
            return trunks.ready(jobs)

        def start(job: TrialJob) -> None:
            board.started(folder.trials[job.folder])

        like = sweeper.examples[0].config
        ending = execute(executor, task, ask, like, self.signals, start, board.tick, trunks.after)
        with contextlib.closing(ending):
            for job in ending:
                trial = folder.trials[job.folder]
                folder.refresh(trial)
                sweeper.tell(trial)
                board.ended(trial)
                folder.save_if_due()
        board.draw()

    @contextlib.contextmanager
    def recorded(
        self, options: TrackingOptions, hide: Callable[[str], str] = hide_credentials
    ) -> Iterator[None]:
        """Keeps sweep.json and MLflow's parent run up to date while the block runs.

        The block sets the final status. If it does not get that far, the sweep was interrupted.
        """
        folder, summary = self.folder, self.folder.summary
        summary.start()
        summary.started_at = summary.started_at or time.time()
        folder.rank()
        recall_jobs(folder.path)
        options = options.model_copy(update={"run_name": self.task.sweep_name})
        with (
            self.signals.handled(),
            tracking.mirror_group(folder.path, options, hide=hide) as mirror,
        ):
            try:
                summary.run_id = mirror.run_id or summary.run_id
                yield
            finally:
                if summary.status == "running":
                    summary.end("interrupted")
                summary.run_id = mirror.run_id or summary.run_id
                problem = label_code(folder)
                if summary.status != "interrupted":
                    folder.fail_if(problem)
                folder.rank()
                if summary.status == "interrupted" and summary.kind in ("grid", "search"):
                    say(f"The sweep is unfinished. Go on with: pipeline resume {folder}")
            # Writing the report here sends it to MLflow too. A comparison writes its own.
            if summary.status != "interrupted" and summary.kind != "list":
                write_report(folder)


def export_winner(sweep: SweepFolder, options: TrackingOptions, export: str) -> bool:
    """Exports the trials that `export` names, and returns False if an export failed."""
    summary = sweep.summary
    summary.reproduce = None
    if summary.winner is None:
        return True
    winner = sweep.trials[summary.winner]
    summary.reproduce = _reproduce_command(sweep, winner)
    finished = [trial for trial in summary.trials if trial.status == "finished"]
    chosen = {"winner": [winner], "all": finished, "none": []}[export]
    outcomes = [_export_trial(sweep.run(trial), options) for trial in chosen]
    return all(outcomes)


def _reproduce_command(sweep: SweepFolder, trial: TrialRecord) -> str:
    summary = sweep.summary
    words = ["pipeline", "train"]
    words += ["--config-dir", summary.config_dir] if summary.config_dir else []
    if summary.pins and summary.pins.fork:
        from pipeline.run.fork import needed_flags

        parent, step = str(summary.config_dir), summary.pins.fork.step
        words = ["pipeline", "fork", parent, "--at", str(step)]
        words += needed_flags(RunFolder(parent), step)
    words += ["--config-name", summary.config_name] if summary.config_name else []
    words += map(as_stored, trial.overrides)
    # The run also lists the overrides by which the sweep chose its trainer.
    keys, own = set(map(key_of, trial.overrides)), sweep.run(trial).read_result().overrides
    words += [
        text for text in own if is_within(key_of(text), "trainer") and key_of(text) not in keys
    ]
    # The number of threads decides the order of a sum, and so a result's last digits.
    threads = sweep.run(trial).read_settings()["trainer"].get("threads")
    if threads and "trainer.threads" not in keys:
        words.append(f"trainer.threads={threads}")
    return as_command(words)


def _export_trial(folder: RunFolder, options: TrackingOptions) -> bool:
    if folder.read_result().exports or not folder.read_settings().get("exporter"):
        return True
    from pipeline.run.saved.export import export_run

    try:
        with one_thread():
            export_run(folder, uri_override(options))
    except (UserError, RunError) as error:
        warn(f"{folder} was not exported in full: {error}")
        return False
    return True


def write_report(sweep: SweepFolder) -> None:
    try:
        write_page(sweep_page(sweep.path), sweep.path / REPORT_FILE)
    except Exception as error:  # A fault in a plot must not fail a sweep that has trained.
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
    if summary.pins and summary.pins.fork:
        finished = (trial for trial in trials if trial.status == "finished")
        unchanged = [t.folder for t in finished if sweep.run(t).read_result().keeps_parents_weights]
        if unchanged:
            warn(
                "these trials found no better weights than the parent had, so their scores are "
                f"the parent's: {', '.join(unchanged)}."
            )
    if summary.winner:
        winner = RunFolder(sweep.path / summary.winner)
        exports = winner.read_result().exports
        exported = f", exported to {short_path(winner.exports)}" if exports else ""
        say(f"winner     {winner}{exported}")
        say(f"reproduce  {summary.reproduce}")
        say(f"report     {short_path(sweep.path / REPORT_FILE)}")
    say(f"mlflow     {tracking.where(RunFolder(sweep.path), options)}")
