"""Shows a sweep as it runs: a live table where there is a screen, or a line for each trial."""

import time
from collections import Counter
from datetime import timedelta

from pipeline.core.console import format_value, say
from pipeline.store.journal import read_journal
from pipeline.store.sweep import TrialRecord
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.ranking import label
from pipeline.sweep.screen import Draw, LiveTable

BEST_ROWS = 5
REDRAW_SECONDS = 0.25
SECONDS_PER_TRIAL = 0.02
"""Each look reads the records of all trials under way, which takes a core from them."""


class Board:
    def __init__(
        self, folder: SweepFolder, varying: tuple[str, ...], count: int, draw: Draw | None
    ) -> None:
        self._folder, self._varying, self._count, self._draw = folder, varying, count, draw
        self._under_way: dict[str, TrialRecord] = {}
        self._journals: dict[str, tuple[int, int, float | None]] = {}
        self._ended: Counter[str] = Counter()
        self._began = self._drawn_at = time.monotonic()

    def started(self, trial: TrialRecord) -> None:
        self._under_way[trial.folder] = trial

    def ended(self, trial: TrialRecord) -> None:
        self._journals.pop(trial.folder, None)
        if self._under_way.pop(trial.folder, None) is None:
            return
        self._ended[trial.status] += 1
        if self._draw is None or trial.status == "failed":
            score = f"{trial.objective_name} {format_value(trial.objective)}"
            has_score = trial.status != "failed" and trial.objective is not None
            parts = [
                f"[{self._ended.total()}/{self._count}] trial {trial.folder} {trial.status}",
                label(trial.overrides, self._varying),
                score if has_score else (trial.error or "").partition("\n")[0],
            ]
            say("  ".join(filter(None, parts)))

    def tick(self) -> None:
        pause = max(REDRAW_SECONDS, min(2, SECONDS_PER_TRIAL * len(self._under_way)))
        if time.monotonic() - self._drawn_at < pause:
            return
        for trial in list(self._under_way.values()):
            self._folder.refresh(trial)
            if trial.has_ended:
                self.ended(trial)
        self.draw()

    def draw(self) -> None:
        if self._draw:
            self._draw(self._table())
        self._drawn_at = time.monotonic()

    def _table(self) -> LiveTable:
        running = [trial for trial in self._under_way.values() if trial.status == "running"]
        trials = self._folder.trials.values()
        scored = [t for t in trials if t.status == "finished" and t.objective is not None]
        scored.sort(key=lambda t: (t.objective or 0) * (1 if t.direction == "min" else -1))
        name = next((t.objective_name for t in [*scored, *running]), "") or "objective"

        def row(trial: TrialRecord, step: int, value: float | None) -> list[str]:
            settings = label(trial.overrides, self._varying)
            return list(map(format_value, [trial.folder, trial.status, step, value, settings]))

        return LiveTable(
            self._headline(len(running)),
            ["trial", "status", "step", name, "settings"],
            [row(trial, trial.steps, trial.objective) for trial in scored[:BEST_ROWS]],
            [row(trial, *self._latest(trial)) for trial in running],
        )

    def _headline(self, running: int) -> str:
        done, seconds = self._ended.total(), time.monotonic() - self._began
        parts = [f"{done} of {self._count} done", f"{running} running"]
        parts += [f"{self._ended[s]} {s}" for s in ("pruned", "failed") if self._ended[s]]
        parts.append(f"{timedelta(seconds=round(seconds))} so far")
        if 0 < done < self._count:
            parts.append(
                f"about {timedelta(seconds=round(seconds / done * (self._count - done)))} left"
            )
        return ", ".join(parts)

    def _latest(self, trial: TrialRecord) -> tuple[int, float | None]:
        offset, step, value = self._journals.get(trial.folder, (0, 0, None))
        try:
            for entry in read_journal(self._folder.run(trial).journal_file, offset):
                offset, step = entry.end, entry.step
                value = entry.metrics.get(trial.objective_name, value)
        except ValueError:  # A resume has cut the journal back.
            offset = 0
        self._journals[trial.folder] = offset, step, value
        return step, value
