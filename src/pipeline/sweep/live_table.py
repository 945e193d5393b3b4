"""Shows a sweep as it runs: a live table in a terminal or Jupyter, or a line for each trial."""

import html
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple

from pipeline.core.console import format_value, say, terminal
from pipeline.store.journal import read_journal
from pipeline.store.sweep import TrialRecord
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.ranking import label

BEST_ROWS = 5
REDRAW_SECONDS = 0.25
SECONDS_PER_TRIAL = 0.02
LONGEST_PAUSE = 2
"""A redraw reads the records of all running trials, so with many it comes less often."""


class LiveTable(NamedTuple):
    headline: str
    header: list[str]
    ended: list[list[str]]
    running: list[list[str]]


Draw = Callable[[LiveTable], None]
REDIRECTED: ContextVar[Draw | None] = ContextVar("redirected", default=None)
"""Sends the table to the parent, in a process whose parent has the screen."""


class Board:
    """Follows the trials, and draws the live table or prints a line as each one ends."""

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
        pause = max(REDRAW_SECONDS, min(LONGEST_PAUSE, SECONDS_PER_TRIAL * len(self._under_way)))
        if time.monotonic() - self._drawn_at < (pause if self._draw else LONGEST_PAUSE):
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
        """Returns a running trial's last step and objective, reading only the new lines."""
        offset, step, value = self._journals.get(trial.folder, (0, 0, None))
        try:
            for entry in read_journal(self._folder.run(trial).journal_file, offset):
                offset, step = entry.end, entry.step
                value = entry.metrics.get(trial.objective_name, value)
        except ValueError:  # A resume has cut the journal back.
            offset = 0
        self._journals[trial.folder] = offset, step, value
        return step, value


def open_screen() -> AbstractContextManager[Draw | None]:
    """Returns a context that gives a function to draw with, or None if there is no screen."""
    draw = REDIRECTED.get()
    if draw:
        return nullcontext(draw)
    if type(sys.stdout).__module__.startswith("ipykernel"):
        return nullcontext(_Display().draw)
    return _in_terminal() if terminal().is_terminal else nullcontext()


@contextmanager
def _in_terminal() -> Iterator[Draw]:
    import rich.table
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    def draw(table: LiveTable) -> None:
        drawn = rich.table.Table(box=None, pad_edge=False)
        # The last column is cut short, since wrapped rows would push others off the screen.
        for title in table.header:
            drawn.add_column(title, no_wrap=title != table.header[-1])
        for row in [*table.ended, *table.running][: max(1, terminal().height - 4)]:
            settings = Text(row[-1], no_wrap=True, overflow="ellipsis")
            drawn.add_row(*row[:-1], settings, style="cyan" if row in table.running else None)
        live.update(Group(table.headline, drawn), refresh=True)

    # Rich's refresh thread stays off, since it could hold a lock at the moment of a fork.
    with Live(console=terminal(), auto_refresh=False, transient=True) as live:
        yield draw


class _Display:
    """Shows the table in a Jupyter cell, as one output that is replaced in place."""

    ROWS = 16

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle: Any = DisplayHandle()  # type: ignore[no-untyped-call]
        self._is_shown = False

    def draw(self, table: LiveTable) -> None:
        def row(cells: list[str], tag: str = "td") -> str:
            texts = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(texts)}</tr>"

        rows = "".join(map(row, [*table.ended, *table.running][: self.ROWS]))
        page = f"<p>{table.headline}</p><table>{row(table.header, 'th')}{rows}</table>"
        show = self._handle.update if self._is_shown else self._handle.display
        show({"text/html": page, "text/plain": table.headline}, raw=True)
        self._is_shown = True
