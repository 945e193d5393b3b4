"""The commands, from Python. Each leaves its caller's process as it found it."""

from __future__ import annotations

import functools
import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.api.arguments import Overrides, as_overrides
from pipeline.api.job import run_composed
from pipeline.api.run import Run
from pipeline.api.sweep import Sweep
from pipeline.config.compose import Composer
from pipeline.config.overrides import quote_plain_text
from pipeline.config.store import callers_hydra_kept
from pipeline.errors import RunError
from pipeline.plugin.registry import project_on_path
from pipeline.record.folder import COMPARISON_FILE, SWEEP_FILE, RunFolder
from pipeline.record.locate import find_folder
from pipeline.record.sweep import read_summary
from pipeline.record.trust import trusting

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.compare.results import ComparisonResults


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


def resume(
    folder: str | Path | Run | Sweep,
    overrides: Overrides = (),
    *,
    trust: bool = False,
    changed_code: bool = False,
) -> Run | Sweep | ComparisonResults:
    """Does what `pipeline resume DIR OVERRIDES` does, for a run, a sweep or a comparison.

    With `trust`, it loads checkpoints that hold objects, which runs their code. With
    `changed_code`, it extends a sweep or a comparison although the code of its trials has changed.
    """
    path = find_folder(folder.path if isinstance(folder, Run | Sweep) else folder).absolute()
    is_sweep = (path / SWEEP_FILE).is_file()
    texts = [quote_plain_text(text) for text in as_overrides(overrides, None, sweeps=is_sweep)]
    with trusting(path if trust else None):
        if is_sweep or (path / COMPARISON_FILE).is_file():
            return _resume_group(path, texts, changed_code)
        from pipeline import run

        with project_on_path():
            run.resume(RunFolder(path), texts)
    return Run(path)


def _resume_group(
    path: Path, overrides: list[str], changed_code: bool
) -> Sweep | ComparisonResults:
    from pipeline.compare.results import ComparisonResults
    from pipeline.compare.start import resume_comparison
    from pipeline.sweep.detached import call_detached
    from pipeline.sweep.start import resume_sweep

    if (path / COMPARISON_FILE).is_file():
        call_detached(
            functools.partial(resume_comparison, changed_code=changed_code), path, overrides
        )
        return ComparisonResults(path)
    call_detached(functools.partial(resume_sweep, changed_code=changed_code), path, overrides)
    if not read_summary(path).winner:
        raise RunError(f"No trial finished. Their logs are in {shlex.quote(str(path))}.")
    return Sweep(path)


def list_runs(
    where: str | Sequence[str] = (), *, sort: str | None = None, trials: bool = False
) -> pd.DataFrame:
    """Does what `pipeline runs` does. `where` holds its filters, such as "test/accuracy>0.9"."""
    import pandas as pd

    from pipeline.history import rows, table

    filters = [where] if isinstance(where, str) else list(where)
    found = table.list_runs(where=filters, sort=sort, trials=trials)
    return pd.DataFrame(found, columns=None if found else list(rows.FACTS))
