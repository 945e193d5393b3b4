"""Runs a comparison from Python, and reads a finished one."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from pipeline.compare.command_line import parse_arguments
from pipeline.compare.record import ComparisonRequest, read_comparison
from pipeline.compare.report import comparison_page, run_rows, score_rows
from pipeline.core.errors import UserError
from pipeline.report.page import as_fragment

if TYPE_CHECKING:
    import pandas as pd


class ComparisonResults:
    """A finished comparison's folder. In Jupyter it shows as its tables and curves."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()

    @property
    def verdicts(self) -> dict[str, str]:
        """Each other optimizer against its base or else the first, over all experiments."""
        return dict(read_comparison(self.path).verdicts)

    @property
    def speedups(self) -> dict[str, dict[str, Any]]:
        """Each optimizer's `ratio`, `low` and `high`, with `time` and `budgets`, if it has them."""
        found = read_comparison(self.path).speedups
        return {label: speedup.model_dump() for label, speedup in found.items()}

    @property
    def table(self) -> pd.DataFrame:
        """A row for each optimizer on each experiment."""
        import pandas as pd

        return pd.DataFrame(score_rows(read_comparison(self.path)))

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each run."""
        import pandas as pd

        return pd.DataFrame(run_rows(read_comparison(self.path)))

    def __repr__(self) -> str:
        return f"ComparisonResults({str(self.path)!r}, verdicts={self.verdicts})"

    def _repr_html_(self) -> str:
        return as_fragment(comparison_page(self.path, read_comparison(self.path)))


def compare_optimizers(arguments: Sequence[str] | str) -> ComparisonResults:
    """Does what `pipeline compare` does with these arguments, flags included."""
    from pipeline.sweep.detached import call_detached

    words = shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments))
    request, path = parse_arguments(_Parser(add_help=False), words)
    return ComparisonResults(call_detached(_start, request, path, words))


def _start(request: ComparisonRequest, path: Path | None, words: list[str]) -> Path:
    """Starts the comparison. `words` only tells `call_detached` which notebook classes to send."""
    from pipeline.compare.start import start_comparison

    return start_comparison(request, path)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)
