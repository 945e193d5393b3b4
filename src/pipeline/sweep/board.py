"""Shows a sweep as it runs: a live table on a terminal, and a line for each trial elsewhere."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from pipeline.console import format_value, say, terminal
from pipeline.record.journal import read_journal
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.ranking import label
from pipeline.sweep.summary import Trial

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

BEST_ROWS = 5
REDRAW_SECONDS = 0.25


class Board:
    def __init__(self, folder: SweepFolder, varying: tuple[str, ...], count: int) -> None:
        self._folder, self._varying, self._count = folder, varying, count
        self._under_way: dict[str, Trial] = {}
        self._journals: dict[str, tuple[int, int, float | None]] = {}
        self._ended: Counter[str] = Counter()
        self._live: Live | None = None
        self._began = self._drawn_at = time.monotonic()

    @contextmanager
    def shown(self, live: bool) -> Iterator[None]:
        if not (live and terminal().is_terminal):
            yield
            return
        from rich.live import Live

        # No thread of its own: one could hold a lock at the moment of a fork.
        with Live(console=terminal(), auto_refresh=False, transient=True) as self._live:
            yield

    def started(self, trial: Trial) -> None:
        self._under_way[trial.folder] = trial

    def ended(self, trial: Trial) -> None:
        self._journals.pop(trial.folder, None)
        if self._under_way.pop(trial.folder, None) is None:
            return
        self._ended[trial.status] += 1
        if self._live is None or trial.status == "failed":
            score = f"{trial.objective_name} {format_value(trial.objective)}"
            has_score = trial.status != "failed" and trial.objective is not None
            parts = [
                f"[{self._ended.total()}/{self._count}] trial {trial.folder} {trial.status}",
                label(trial.overrides, self._varying),
                score if has_score else (trial.error or "").partition("\n")[0],
            ]
            say("  ".join(filter(None, parts)))

    def tick(self) -> None:
        if time.monotonic() - self._drawn_at < REDRAW_SECONDS:
            return
        for trial in list(self._under_way.values()):
            self._folder.refresh(trial)
            if trial.has_ended:
                self.ended(trial)
        if self._live:
            self._live.update(self._render(), refresh=True)
        self._drawn_at = time.monotonic()

    def _render(self) -> RenderableType:
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        running = [trial for trial in self._under_way.values() if trial.status == "running"]
        trials = self._folder.trials.values()
        scored = [t for t in trials if t.status == "finished" and t.objective is not None]
        scored.sort(key=lambda t: (t.objective or 0) * (1 if t.direction == "min" else -1))
        name = next((t.objective_name for t in [*scored, *running]), "") or "objective"
        table = Table(box=None, pad_edge=False)
        for title in ("trial", "status", "step", name):
            table.add_column(title, no_wrap=True)
        # The one column that gives way, on one line: wrapped rows would push others off the screen.
        table.add_column("settings")
        rows = [(t, t.steps, t.objective) for t in scored[:BEST_ROWS]]
        rows += [(trial, *self._latest(trial)) for trial in running]
        for trial, step, value in rows[: max(1, terminal().height - 4)]:
            cells = map(format_value, [trial.folder, trial.status, step, value])
            settings = Text(
                label(trial.overrides, self._varying), no_wrap=True, overflow="ellipsis"
            )
            table.add_row(*cells, settings, style=None if trial.has_ended else "cyan")
        return Group(self._headline(len(running)), table)

    def _headline(self, running: int) -> str:
        done, seconds = self._ended.total(), time.monotonic() - self._began
        parts = [f"{done} of {self._count} done", f"{running} running"]
        parts += [f"{self._ended[s]} {s}" for s in ("pruned", "failed") if self._ended[s]]
        parts.append(f"{timedelta(seconds=round(seconds))} so far")
        if done:
            parts.append(
                f"about {timedelta(seconds=round(seconds / done * (self._count - done)))} left"
            )
        return ", ".join(parts)

    def _latest(self, trial: Trial) -> tuple[int, float | None]:
        offset, step, value = self._journals.get(trial.folder, (0, 0, None))
        try:
            for entry in read_journal(self._folder.run(trial).journal_file, offset):
                offset, step = entry.end, entry.step
                value = entry.metrics.get(trial.objective_name, value)
        except ValueError:  # A resume has cut the journal back.
            offset = 0
        self._journals[trial.folder] = offset, step, value
        return step, value
