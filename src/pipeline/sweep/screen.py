"""Draws a sweep's live table: in a terminal, or as one display in Jupyter."""

import html
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from pipeline.core.console import terminal


class LiveTable(NamedTuple):
    headline: str
    header: list[str]
    ended: list[list[str]]
    running: list[list[str]]


Draw = Callable[[LiveTable], None]
REDIRECTED: ContextVar[Draw | None] = ContextVar("redirected", default=None)
"""Set in a process whose parent has the screen."""


def open_screen() -> AbstractContextManager[Draw | None]:
    """None where the output is a file or a pipe."""
    if draw := REDIRECTED.get():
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
        # The last column gives way, on one line: wrapped rows would push others off the screen.
        for title in table.header:
            drawn.add_column(title, no_wrap=title != table.header[-1])
        for row in [*table.ended, *table.running][: max(1, terminal().height - 4)]:
            settings = Text(row[-1], no_wrap=True, overflow="ellipsis")
            drawn.add_row(*row[:-1], settings, style="cyan" if row in table.running else None)
        live.update(Group(table.headline, drawn), refresh=True)

    # No thread of its own: one could hold a lock at the moment of a fork.
    with Live(console=terminal(), auto_refresh=False, transient=True) as live:
        yield draw


class _Display:
    """An output of the cell that is replaced in place, and stays at the end."""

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
