"""The commands, from Python. Each leaves its caller's process as it found it."""

from __future__ import annotations

import shlex
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline.api.arguments import Overrides, as_overrides
from pipeline.api.job import run_composed
from pipeline.api.run import Run
from pipeline.api.sweep import Sweep
from pipeline.config.compose import Composer
from pipeline.config.store import callers_hydra_kept
from pipeline.errors import RunError
from pipeline.plugin.registry import project_on_path
from pipeline.record.sweep import read_summary

if TYPE_CHECKING:
    import pandas as pd


def train(overrides: Overrides = (), *, data: pd.DataFrame | None = None) -> Run:
    """Does what `pipeline train OVERRIDES` does, and returns the finished run.

    The overrides are a list of texts, or a dict. A DataFrame as `data` implies `data=table`.
    """
    with project_on_path(), callers_hydra_kept(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # From tqdm, which we never show.
        composer = Composer()
        return Run(run_composed(composer, composer.compose(as_overrides(overrides, data))))


def multirun(overrides: Overrides = (), *, data: pd.DataFrame | None = None) -> Sweep:
    """Does what `pipeline train -m OVERRIDES` does. In a dict, a tuple or a range is swept.

    Trials that fail are rows of the sweep's table. It raises if none has finished.
    """
    from pipeline.sweep import detached

    sweep = Sweep(detached.multirun(as_overrides(overrides, data, sweeps=True)))
    if not read_summary(sweep.path).winner:
        raise RunError(f"No trial finished. Their logs are in {shlex.quote(str(sweep.path))}.")
    return sweep


def list_runs(
    where: str | Sequence[str] = (), *, sort: str | None = None, trials: bool = False
) -> pd.DataFrame:
    """Does what `pipeline runs` does. `where` holds its filters, such as "test/accuracy>0.9"."""
    import pandas as pd

    from pipeline.history import rows, table

    filters = [where] if isinstance(where, str) else list(where)
    found = table.list_runs(where=filters, sort=sort, trials=trials)
    return pd.DataFrame(found, columns=None if found else list(rows.FACTS))
