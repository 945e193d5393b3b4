"""A live bar that gives way to all other output.

Rich's own live display repaints after each line and buffers prompts, which spoils a debugger.
This one is erased by the first write to stdout or stderr, and returns with the next step.
"""

import io
import logging
import shutil
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

BAR_COLUMNS = (8, 30)


class LiveBar:
    def __init__(self) -> None:
        self._stream = sys.stdout
        self._console = Console(file=io.StringIO(), force_terminal=True, force_jupyter=False)
        self._eraser = ""
        self.line_is_open = False
        """Other output has begun a line and not ended it."""
        self._redirects = ExitStack()
        for stream, redirect in [(sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)]:
            erasing = cast(TextIO, _Erasing(stream, self))
            self._redirects.enter_context(redirect(erasing))
            for handler in logging.root.handlers:
                if isinstance(handler, logging.StreamHandler) and handler.stream is stream:
                    self._redirects.callback(handler.setStream, handler.setStream(erasing))

    def draw(self, done: int, total: int | None, status: str, scores: str) -> None:
        # The last column stays free, or some terminals would wrap.
        width = shutil.get_terminal_size().columns - 1
        lines = [Text(f" {status}"), Text(f"  {scores}", style="cyan")]
        # A terminal too narrow for one line gets two.
        wraps = bool(scores) and sum(map(len, lines)) + BAR_COLUMNS[0] > width
        room = width - len(lines[0]) - (0 if wraps else len(lines[1]))
        # In steps, so that the bar does not jitter with the length of the figures.
        bar_width = min(max(room // 8 * 8, BAR_COLUMNS[0]), BAR_COLUMNS[1])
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


class _Erasing:
    """A stream that clears the bar away before it is written to."""

    def __init__(self, stream: TextIO, bar: LiveBar) -> None:
        self._stream = stream
        self._bar = bar

    def write(self, text: str) -> int:
        if text:
            self._bar.erase()
            self._bar.line_is_open = not text.endswith("\n")
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
