"""Prints messages, warnings and tables to the terminal."""

import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def say(message: str) -> None:
    print(message, flush=True)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


warn_once = functools.cache(warn)


@functools.cache
def terminal() -> "Console":
    """Returns the rich console. Markup is off, so that users' names and labels stay text."""
    from rich.console import Console

    # A file or a pipe has no width to wrap at.
    width = None if sys.stdout.isatty() else 200
    return Console(markup=False, emoji=False, highlight=False, width=width, force_jupyter=False)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Column, Table

    columns = [Column(name, overflow="fold") for name in header]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(format_value, row))
    with terminal().capture() as captured:
        terminal().print(table)
    say("\n".join(line.rstrip() for line in captured.get().splitlines()))


def format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if 0.01 <= abs(value) < 1e6 else f"{value:.4g}"
    return "" if value is None else str(value)


def short_path(path: Path) -> str:
    """Returns the path as the user would type it from the current folder."""
    absolute = Path(os.path.normpath(path.absolute()))
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else path)


def show_metrics(metrics: Mapping[str, Mapping[str, float | None]]) -> None:
    """Prints a table with a row for each eval spec and a column for each metric."""
    names = list(dict.fromkeys(name for scores in metrics.values() for name in scores))
    if names:
        rows = [[spec, *map(scores.get, names)] for spec, scores in metrics.items()]
        show_table(["", *names], rows)
