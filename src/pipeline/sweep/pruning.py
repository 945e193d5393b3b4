"""Stops trials that lag behind. Trials share their scores in files, so it works across hosts."""

import json
import math
import statistics
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from pipeline.core.console import format_value
from pipeline.core.plugin.monitor import EvalReport, Monitor, MonitorContext, MonitorSpec

FOLDER = ".pruning"
MEDIAN_NEEDS = 3


class PrunerSpec(MonitorSpec):
    """Compares the best objective so far with that of other points after as many evaluations."""

    name: str = "pruner"
    rule: Literal["halving", "median"]
    prune_after: int
    reduction_factor: int
    folder: Path
    judged_seed: int | None = None
    judged_fold: int | None = None
    """Where a point is repeated, this repeat is judged and the others share its fate."""
    point: str = ""

    def build(self, context: MonitorContext) -> Monitor:
        return Pruner(self, context)

    def judges_at(self, evaluations: int) -> bool:
        rung = self.prune_after
        while self.rule == "halving" and rung < evaluations:
            rung *= self.reduction_factor
        return evaluations == rung if self.rule == "halving" else evaluations >= rung

    def lags(self, value: float, others: list[float]) -> bool:
        """Whether the value is too high. Halving is asynchronous, as in Li et al. (2020)."""
        if self.rule == "median":
            return len(others) >= MEDIAN_NEEDS and value > statistics.median(others)
        kept = max(1, (len(others) + 1) // self.reduction_factor)
        return sum(other < value for other in others) >= kept


class Pruner(Monitor):
    def __init__(self, spec: PrunerSpec, context: MonitorContext) -> None:
        self.spec, self.context = spec, context
        self.watched, _, self.metric = context.config.objective.partition("/")
        self.sign = 1 if context.direction(context.config.objective) == "min" else -1
        self.verdict_file = spec.folder / f"pruned-{spec.point}"
        self.evaluations, self.best = 0, math.inf

    def on_evaluation(self, report: EvalReport) -> None:
        if report.spec != self.watched:
            return
        self.evaluations += 1
        self.best = min(self.best, self.sign * float(report.metrics[self.metric]))
        if report.step == self.context.total_steps:
            return
        if not self._is_judged():
            if self.verdict_file.exists():
                self.context.stop("the first repeat of this point was pruned")
        elif self.spec.judges_at(self.evaluations) and self.spec.lags(self.best, self._exchange()):
            self.verdict_file.touch()
            self.context.stop(
                f"{self.context.config.objective} {format_value(self.sign * self.best)} lags "
                f"behind other trials after {self.evaluations} evaluations ({self.spec.rule})"
            )

    def _is_judged(self) -> bool:
        seed, fold, config = self.spec.judged_seed, self.spec.judged_fold, self.context.config
        if fold is not None and fold != getattr(config.data, "fold", None):
            return False
        return seed in (None, config.seed)

    def _exchange(self) -> list[float]:
        """Records this point's value, and returns those of the points that got here earlier."""
        self.spec.folder.mkdir(exist_ok=True)
        file = self.spec.folder / f"{self.evaluations}.jsonl"
        with FileLock(self.spec.folder / "lock"), file.open("a+", encoding="utf-8") as lines:
            lines.seek(0)
            values = dict(map(json.loads, lines))
            values_before = list(values.values())
            if self.spec.point in values:  # A resume gets the verdict that it got before.
                return values_before[: list(values).index(self.spec.point)]
            lines.write(json.dumps([self.spec.point, self.best]) + "\n")
        return values_before

    def state_dict(self) -> dict[str, Any]:
        return {"evaluations": self.evaluations, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluations, self.best = state["evaluations"], state["best"]
