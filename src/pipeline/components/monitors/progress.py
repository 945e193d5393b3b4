"""Shows how training is going: a live bar, plain lines, or the mean loss of each phase."""

from __future__ import annotations

import io
import logging
import math
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass
from datetime import timedelta
from html import escape
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

from pipeline.core.console import format_value, say
from pipeline.core.plugin.monitor import EvalReport, Monitor, MonitorContext, StepReport

MIN_BAR_WIDTH = 8
MAX_BAR_WIDTH = 30
BAR_SECONDS = 0.15
NOTEBOOK_SECONDS = 0.5
RECENT_STEPS = 20
SPEED_SECONDS = 5


class ProgressMonitor(Monitor):
    def __init__(self, context: MonitorContext, line_seconds: float) -> None:
        self._total = context.total_steps
        self._objective = context.config.objective
        self._interval = line_seconds
        self._bar: TerminalBar | NotebookBar | None = None
        self._recent: deque[StepReport] = deque(maxlen=RECENT_STEPS)
        self._evaluation: EvalReport | None = None
        self._marks: deque[tuple[float, int]] = deque()
        """The times and numbers of the steps last shown, from which the speed is computed."""
        self._due = 0.0

    def on_start(self, step: int) -> None:
        self._marks.append((time.monotonic(), step))
        self._in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        if self._in_notebook:
            self._bar, self._interval = NotebookBar(), NOTEBOOK_SECONDS
        elif sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            self._bar, self._interval = TerminalBar(), BAR_SECONDS
        self._due = time.monotonic() + min(self._interval, 1.0)

    def on_step(self, report: StepReport) -> None:
        self._recent.append(report)
        if time.monotonic() >= self._due:
            self._show(self._bar)

    def on_evaluation(self, report: EvalReport) -> None:
        watched = self._objective.partition("/")[0]
        has_watched = self._evaluation is not None and self._evaluation.spec == watched
        if report.spec != "train" and (report.spec == watched or not has_watched):
            self._evaluation = report

    def on_end(self) -> None:
        if not self._in_notebook:  # A terminal keeps a plain line.
            self.close()
        if self._recent:
            self._show(self._bar, ended=True)

    def close(self) -> None:
        if self._bar:
            self._bar.close()
            self._bar = None

    def _show(self, bar: TerminalBar | NotebookBar | None, ended: bool = False) -> None:
        now, last = time.monotonic(), self._recent[-1]
        while len(self._marks) > 1 and now - self._marks[1][0] > SPEED_SECONDS:
            self._marks.popleft()
        since, first_step = self._marks[0]
        speed = (last.step - first_step) / max(now - since, 1e-9)
        self._marks.append((now, last.step))
        self._due = now + self._interval
        # The mean covers one epoch at most, which matters where a step is a whole pass.
        recent = (
            r for r in self._recent if (r.epoch + 1, r.position) > (last.epoch, last.position)
        )
        parts = [
            f"epoch {last.epoch + 1}",
            f"step {last.step}" + (f"/{self._total}" if self._total else ""),
            f"loss {format_value(Totals().add(recent).loss)}",
            f"{speed:.{0 if speed >= 10 else 2}f} steps/s",
        ]
        if self._total and speed and not ended:
            parts.append(f"{timedelta(seconds=round((self._total - last.step) / speed))} left")
        scores = self._scores()
        if bar:
            bar.draw(last.step, last.step if ended else self._total, "  ".join(parts), scores)
        else:
            say("  ".join([*parts, scores]).rstrip())

    def _scores(self) -> str:
        """Formats up to three metrics of the latest evaluation, with the objective's first."""
        if self._evaluation is None:
            return ""
        metrics, watched = self._evaluation.metrics, self._objective.partition("/")[2]
        names = sorted((name for name in metrics if name != "rows"), key=lambda n: n != watched)
        figures = (f"{name} {format_value(metrics[name])}" for name in names[:3])
        return f"{self._evaluation.spec}: {'  '.join(figures)}"


class PhaseMonitor(Monitor):
    def __init__(self, context: MonitorContext, length: int) -> None:
        self._log = context.log
        self._length = length
        self._unread: list[StepReport] = []
        self._phase = Totals()
        self._run = Totals()
        self._finished_phases = 0

    def on_step(self, report: StepReport) -> None:
        self._unread.append(report)
        if self._phase.steps + len(self._unread) >= self._length:
            self._read()
            self._report_phase()
            self._phase = Totals()
            self._finished_phases += 1

    def on_end(self) -> dict[str, Any]:
        # The unfinished phase stays open, for a resume with a higher limit to complete.
        self._read()
        if self._phase.steps:
            self._report_phase(" (unfinished)")
        say(f"total: {_describe(self._run)}")
        phases = self._finished_phases + bool(self._phase.steps)
        return {"phases": phases, "loss": self._run.loss, "examples": self._run.rows}

    def _read(self) -> None:
        self._phase.add(self._unread)
        self._run.add(self._unread)
        self._unread.clear()

    def _report_phase(self, remark: str = "") -> None:
        self._log({"phase/loss": self._phase.loss, "phase/examples": self._phase.rows})
        say(f"phase {self._finished_phases + 1}{remark}: {_describe(self._phase)}")

    def state_dict(self) -> dict[str, Any]:
        self._read()
        totals = {"phase": asdict(self._phase), "run": asdict(self._run)}
        return totals | {"finished_phases": self._finished_phases}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._phase, self._run = Totals(**state["phase"]), Totals(**state["run"])
        self._finished_phases = state["finished_phases"]


@dataclass
class Totals:
    """Sums of the loss and the rows over several updates."""

    weighted_loss: float = 0.0
    weight: float = 0.0
    rows: int = 0
    steps: int = 0

    @property
    def loss(self) -> float:
        return self.weighted_loss / self.weight if self.weight else math.nan

    def add(self, reports: Iterable[StepReport]) -> Totals:
        """Adds the reports one by one, so that a checkpoint between them changes no rounding."""
        for report in reports:
            weight = report.weight or 1.0
            self.weighted_loss += report.loss * weight
            self.weight += weight
            self.rows += report.rows
            self.steps += 1
        return self


def _describe(totals: Totals) -> str:
    return f"mean loss {format_value(totals.loss)} over {totals.rows:,} examples"


class TerminalBar:
    """A terminal's progress bar, which any other output erases until the next step.

    Rich's own live display repaints after each line and buffers prompts, which spoils a debugger.
    """

    def __init__(self) -> None:
        self._stream = sys.stdout
        self._console = Console(file=io.StringIO(), force_terminal=True, force_jupyter=False)
        self._eraser = ""
        self.line_is_open = False
        """Whether other output has begun a line and not ended it."""
        self._redirects = ExitStack()
        for stream, redirect in [(sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)]:
            erasing = cast(TextIO, _ErasingStream(stream, self))
            self._redirects.enter_context(redirect(erasing))
            for handler in logging.root.handlers:
                if isinstance(handler, logging.StreamHandler) and handler.stream is stream:
                    self._redirects.callback(handler.setStream, handler.setStream(erasing))

    def draw(self, done: int, total: int | None, status: str, scores: str) -> None:
        # The last column stays free, or some terminals would wrap.
        width = shutil.get_terminal_size().columns - 1
        lines = [Text(f" {status}"), Text(f"  {scores}", style="cyan")]
        # A terminal too narrow for one line gets two.
        wraps = bool(scores) and sum(map(len, lines)) + MIN_BAR_WIDTH > width
        room = width - len(lines[0]) - (0 if wraps else len(lines[1]))
        # The width changes in steps of 8, so that the bar does not jitter as the figures change.
        bar_width = min(max(room // 8 * 8, MIN_BAR_WIDTH), MAX_BAR_WIDTH)
        segments = self._console.render(ProgressBar(total, done, bar_width))
        bar = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        bar.truncate(bar_width, pad=True)
        if wraps:
            lines = [bar + lines[0], Text(" " * (bar_width - 1)) + lines[1]]
        else:
            lines = [bar + lines[0] + lines[1]]
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        with self._console.capture() as captured:
            self._console.print(Text("\n").join(lines), end="", soft_wrap=True)
        # The cursor rests at the bar's start, so erasing never takes what a C library printed.
        back = "\r" + "\x1b[A" * wraps
        self._stream.write(self._eraser + "\n" * self.line_is_open + captured.get() + back)
        self._stream.flush()
        self.line_is_open = False
        self._eraser = "\r\x1b[J"

    def erase(self) -> None:
        if self._eraser:
            self._stream.write(self._eraser)
            self._stream.flush()
            self._eraser = ""

    def close(self) -> None:
        self._redirects.close()
        self.erase()


class _ErasingStream:
    """A stream that clears the bar away before it is written to."""

    def __init__(self, stream: TextIO, bar: TerminalBar) -> None:
        self._stream = stream
        self._bar = bar

    def write(self, text: str) -> int:
        if text:
            self._bar.erase()
            self._bar.line_is_open = not text.endswith("\n")
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class NotebookBar:
    """A progress bar for Jupyter: one output that is updated in place."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()  # type: ignore[no-untyped-call]
        self._is_shown = False

    def draw(self, done: int, total: int | None, status: str, scores: str) -> None:
        # With no value, a browser shows a bar of unknown length.
        bar = f'<progress value="{done}" max="{total}">' if total else "<progress>"
        text = f"{status}\n{scores}".rstrip()
        style = "display: inline-block; vertical-align: top; margin: 0 1em; background: none"
        html = f'{bar}</progress><pre style="{style}">{escape(text)}</pre>'
        show = self._handle.update if self._is_shown else self._handle.display
        show({"text/html": html, "text/plain": text}, raw=True)  # type: ignore[no-untyped-call]
        self._is_shown = True

    def close(self) -> None:
        """What it last showed stays in the notebook."""
