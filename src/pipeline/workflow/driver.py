"""Takes a workflow from its checks to its report, and starts each stage once it is ready."""

import contextlib
import shlex
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.core.config.choices import new_folder_name
from pipeline.core.console import format_value, say, show_table
from pipeline.core.credentials import hide_credentials
from pipeline.core.errors import PromotionRefused, RunError, UserError, suggest
from pipeline.core.files import copy_file
from pipeline.core.plugin.config import TrackingOptions
from pipeline.core.plugin.registry import project_on_path
from pipeline.core.processes import Signals
from pipeline.report.page import REPORT_FILE, write_page
from pipeline.report.workflow import branch_tables, workflow_page
from pipeline.store import tracking
from pipeline.store.folder import RunFolder
from pipeline.store.inventory import Inventory
from pipeline.store.locate import RUNS, find_latest
from pipeline.store.workflow import (
    SHARED,
    StageOutcome,
    StageRecord,
    StageResult,
    StageStatus,
    WorkflowRecord,
    attempts_in,
    best_of,
    read_stage,
    stored_workflows,
    write_workflow,
)
from pipeline.workflow.action import PENDING, Action, Request, action_for, naming
from pipeline.workflow.cache import find_result, why_not_reused
from pipeline.workflow.definition import read_definition
from pipeline.workflow.job import Ending, Job, clear_unfinished, locked
from pipeline.workflow.pool import Pool
from pipeline.workflow.stage import Stage
from pipeline.workflow.states import States, files_at

_TRAINING = ("train", "compare")


class Driver:
    def __init__(
        self, name: str, overrides: Sequence[str], forced: Sequence[str] | bool, is_dry: bool
    ) -> None:
        """`forced` has the names of the stages that run in any case, or is True for all."""
        self.states, self.is_dry = States(may_write=not is_dry), is_dry
        self.definition = definition = read_definition(name, overrides)
        names = list(dict.fromkeys(stage.name for stage in definition.stages))
        self.forced = (names if forced else []) if isinstance(forced, bool) else forced
        for unknown in set(self.forced) - set(names):
            raise UserError(f"--force: there is no stage '{unknown}'. {suggest(unknown, names)}")
        self.record = WorkflowRecord(
            name=definition.name,
            overrides=list(map(hide_credentials, overrides)),
            project=str(Path.cwd()),
            stages=list(map(_new_outcome, definition.stages)),
        )
        self.outcomes = {outcome.label: outcome for outcome in self.record.stages}
        self.earlier = [item for item in stored_workflows() if item[1].name == definition.name]
        self.actions: dict[str, Action] = {}
        self.results: dict[str, StageRecord] = {}
        self.errors: list[BaseException] = []

    def run(self) -> Path | None:
        """Returns the workflow's folder, or None for a dry run. A failed stage is in `errors`."""
        with project_on_path():
            self._survey()
            pool = Pool(self.definition.launcher, list(self.actions.values()))
            for outcome in self.record.stages:
                if self.is_dry or outcome.status == "reused":
                    say(_line(outcome))
            if self.is_dry:
                return None
            for label, record in self.results.items():
                self._deliver(label, record)
            folder = self._unchanged_folder() or self._execute(pool)
        self._show_outcome(folder)
        return folder

    def _survey(self) -> None:
        """Finds what can be reused, and raises for a mistake in any stage. It writes no result."""
        for stage in self.definition.stages:
            with naming(stage):
                self._decide(stage)
        for stage in self.definition.stages:
            if stage.label not in self.results:
                earlier = {name: self.actions[labels[0]] for name, labels in stage.after.items()}
                with naming(stage):
                    self.actions[stage.label].check(earlier)

    def _decide(self, stage: Stage) -> None:
        """Takes the stage's earlier result, or notes why it runs."""
        upstream = {name: self._result_of(name, labels) for name, labels in stage.after.items()}
        request = Request(stage, upstream, self.definition.launcher, self.definition.tracking)
        action = self.actions[stage.label] = action_for(request, self.states)
        key, settings, _ = action.identify()
        outcome = self.outcomes[stage.label]
        if stage.name in self.forced:
            outcome.reason = "it is forced"
            return
        found = None if request.pending else find_result(key, self.states)
        if found:
            self._take(outcome, found, "reused")
        else:
            outcome.reason = why_not_reused(request, key, settings, self._last(stage), self.states)

    def _result_of(self, name: str, labels: list[str]) -> StageResult:
        """Returns an upstream stage's result. Where branches join, that is the best one's."""
        results = [result for label in labels if (result := self.outcomes[label].result)]
        if len(results) < len(labels):
            return StageResult(path=f"{PENDING}/{name}", digest="")
        best = best_of(results)
        if best is None:
            raise UserError(
                f"The branches of {name} differ in their data or their objective, so none is the "
                "best. Choose one, and run the workflow with its values alone."
            )
        return best

    def _last(self, stage: Stage) -> StageRecord | None:
        for _, workflow in self.earlier:
            named = [each for each in workflow.stages if each.name == stage.name and each.record]
            for outcome in sorted(named, key=lambda each: each.label != stage.label):
                with contextlib.suppress(UserError):
                    return read_stage(Path(str(outcome.record)))
        return None

    def _take(self, outcome: StageOutcome, record: StageRecord, status: StageStatus) -> None:
        self.results[outcome.label] = record
        outcome.status = status
        outcome.reason = "" if status == "reused" else outcome.reason
        outcome.folder, outcome.record = record.folder, record.file.as_posix()
        outcome.result, outcome.seconds = record.result, record.seconds
        outcome.made_from = [result.path for result in record.upstream.values()]
        outcome.data = {result.path: result.digest for result in record.upstream.values()}
        outcome.data |= {path: record.inputs[f"path {path}"] for path in record.named}

    def _deliver(self, label: str, record: StageRecord) -> None:
        action = self.actions[label]
        with naming(action.stage):
            action.deliver(record)
        # A run's config names the upstream folder that it read, and `eval` and `promote` load that.
        for name, then in record.upstream.items() if record.kind == "train" else ():
            now = action.request.upstream.get(name, then)
            is_moved = (
                now.path != then.path and now.digest == then.digest and not now.objective_name
            )
            if is_moved and RunFolder(Path(then.path).parent).record_file:
                for file in files_at(now.path):
                    lost = Path(then.path + file.removeprefix(now.path))
                    if not lost.exists():
                        copy_file(Path(file), Inventory(Path(then.path).parent).add(lost))

    def _unchanged_folder(self) -> Path | None:
        """Returns the last workflow's folder, if it has these results and nothing came since."""
        for folder, last in self.earlier[:1]:
            is_same = [(s.label, s.record) for s in last.stages] == [
                (s.label, s.record) for s in self.record.stages
            ]
            if is_same and last.is_complete and find_latest() == folder:
                if not RunFolder(folder).is_live():
                    tracking.send_if_behind(RunFolder(folder), self._tracking())
                self.record.end()
                return folder
        return None

    def _tracking(self) -> TrackingOptions:
        """The workflow goes to the store and the experiment of its first stage that trains."""
        trainings = [each for each in self.actions.values() if each.stage.kind in _TRAINING]
        if trainings:
            options = trainings[0].configs[0].tracking
        elif self.definition.tracking or Path("conf").is_dir():
            from pipeline.workflow.training import project_tracking

            options = project_tracking(self.definition.tracking)
        else:
            options = TrackingOptions()
        update = {"run_name": self.record.name, "system_metrics": False}
        return options.model_copy(update=update)

    def _execute(self, pool: Pool) -> Path:
        record, options = self.record, self._tracking()
        with self._own_folder() as folder, Signals().handled() as signals:
            record.started_at = time.time()
            write_workflow(folder, record)
            with tracking.mirror_group(folder, options) as mirror:
                try:
                    with pool.opened(folder, signals):
                        self._run_stages(folder, pool)
                    self._conclude()
                except BaseException as error:  # The record must say how it ended.
                    record.fail(error)
                    for outcome in record.stages:
                        if outcome.status == "running":
                            outcome.status = "interrupted"
                    say("The workflow is unfinished. The same command goes on with it.")
                    raise
                finally:
                    record.run_id = mirror.run_id
                    # The report comes first, so that a finished workflow always has one.
                    write_page(workflow_page(folder, record), folder / REPORT_FILE)
                    write_workflow(folder, record)
        return folder

    @contextlib.contextmanager
    def _own_folder(self) -> Iterator[Path]:
        """Locks the folder that the same command left unfinished, or else a new one."""
        RunFolder(SHARED).make()
        with contextlib.ExitStack() as stack:
            with locked("folders"):
                same = (item for item in stored_workflows() if item[1].name == self.record.name)
                last = next((i for i in same if i[1].overrides == self.record.overrides), None)
                goes_on = last and not last[1].is_complete and not RunFolder(last[0]).is_live()
                folder = last[0] if last and goes_on else RUNS / new_folder_name()
                RunFolder(folder).make()
                stack.enter_context(RunFolder(folder).owned())
            for attempt in attempts_in(folder):
                if attempt.status != "finished" and attempt.kind not in _TRAINING:
                    clear_unfinished(attempt)
            yield folder

    def _run_stages(self, folder: Path, pool: Pool) -> None:
        waiting = [stage for stage in self.definition.stages if stage.label not in self.results]
        ready: deque[Stage] = deque()
        while waiting or ready or pool.is_busy():
            for stage in list(waiting):
                statuses = {self.outcomes[label].status for label in _upstream_labels(stage)}
                if not statuses & {"pending", "running"}:
                    waiting.remove(stage)
                    if self._must_run(stage, statuses):
                        ready.append(stage)
            while ready and pool.has_room():
                self._start(ready.popleft(), folder, pool)
                write_workflow(folder, self.record)
            for label, ending in pool.poll():
                self._end(self.outcomes[label], ending)
                write_workflow(folder, self.record)

    def _must_run(self, stage: Stage, upstream_statuses: set[StageStatus]) -> bool:
        outcome = self.outcomes[stage.label]
        try:
            if not upstream_statuses <= {"reused", "finished"}:
                outcome.status = "skipped"
            elif self.actions[stage.label].request.pending:
                self._decide(stage)
                if outcome.status == "reused":
                    self._deliver(stage.label, self.results[stage.label])
        except UserError as error:
            self._fail(outcome, error)
            return False
        if outcome.status != "pending":
            say(_line(outcome))
        return outcome.status == "pending"

    def _start(self, stage: Stage, folder: Path, pool: Pool) -> None:
        action, outcome = self.actions[stage.label], self.outcomes[stage.label]
        say(_line(outcome))
        outcome.status = "running"
        outputs: dict[str, str] = {}
        for label in _upstream_labels(stage):
            outputs |= {n: s for n, s in self.results[label].outputs.items() if "alias " not in n}
        is_forced, environment = stage.name in self.forced, self.states.environment
        pool.start(action, Job(action.request, Path.cwd(), folder, is_forced, outputs, environment))

    def _end(self, outcome: StageOutcome, ending: Ending) -> None:
        if ending.record is None:
            return self._fail(outcome, ending.error or RunError("It ended without a result."))
        record = read_stage(Path(ending.record))
        self._take(outcome, record, "reused" if ending.was_reused else "finished")
        try:
            self._deliver(outcome.label, record)
        except UserError as error:
            return self._fail(outcome, error)
        say(_line(outcome))

    def _fail(self, outcome: StageOutcome, error: BaseException) -> None:
        outcome.status = "refused" if isinstance(error, PromotionRefused) else "failed"
        outcome.error = (
            str(error) if isinstance(error, Exception) else "It was stopped from outside."
        )
        self.errors.append(error)
        say(_line(outcome))

    def _conclude(self) -> None:
        """Sets the workflow's status, and the run that it stands for."""
        record = self.record
        trained = [stage for stage in record.stages if stage.kind == "train"]
        superseded: set[str] = set()
        for stage in reversed(record.stages):
            if stage.kind == "train" or stage.label in superseded:
                superseded.update(stage.after)
        last = [stage for stage in trained if stage.label not in superseded]
        results = [stage.result for stage in last if stage.result]
        is_one_stage = len({stage.name for stage in last}) == 1 and len(results) == len(last)
        best = best_of(results) if is_one_stage else None
        if best:
            record.model, record.objective = best.path, best.objective
            record.objective_name, record.direction = best.objective_name, best.direction
        failures = [f"{stage.label}: {stage.error}" for stage in record.stages if stage.error]
        if failures:
            record.fail(RunError("\n".join(failures)))
        else:
            record.end()

    def _show_outcome(self, folder: Path) -> None:
        for title, table, caption in branch_tables(self.record):
            say(f"\n{title}")
            show_table(list(map(str, table.header)), table.rows)
            if caption:
                say(caption)
        say(f"\nworkflow  {shlex.quote(str(folder))}\nreport    {folder / REPORT_FILE}")

    def raise_failure(self) -> None:
        if self.errors:
            for kind in (UserError, PromotionRefused):
                if all(isinstance(error, kind) for error in self.errors):
                    raise kind(self.record.error)
            raise RunError(self.record.error)


def _new_outcome(stage: Stage) -> StageOutcome:
    after = list(_upstream_labels(stage))
    return StageOutcome(name=stage.name, kind=stage.kind, branch=stage.branch, after=after)


def _upstream_labels(stage: Stage) -> Iterator[str]:
    return (label for labels in stage.after.values() for label in labels)


def _line(outcome: StageOutcome) -> str:
    """Returns the line that says what has become of a stage."""
    result, text = outcome.result, str(outcome.status)
    if outcome.status == "pending":
        waits = f"may run, if the result of {' or '.join(outcome.after[:3])} changes"
        text = f"runs, because {outcome.reason}" if outcome.reason else waits
    elif outcome.status == "skipped":
        text = "skipped, because a stage before it has no result"
    elif result and not outcome.error:
        text += f" in {outcome.seconds:.1f} s" if outcome.status == "finished" else ""
        text += f", {result.path}"
        if result.objective is not None:
            text += f", {result.objective_name} {format_value(result.objective)}"
    return f"{outcome.label}: {text}"
