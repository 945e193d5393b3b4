"""The commands as Python functions. Each leaves its caller's process as it found it."""

from __future__ import annotations

import functools
import inspect
import os
import shlex
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf

from pipeline.api.results import Run, Sweep
from pipeline.core.compat.hydra import Callbacks, as_current, job_error, needs_run_job
from pipeline.core.config.choices import preserve_hydra_state
from pipeline.core.config.compose import Composer, resolve
from pipeline.core.config.overrides import HYDRA_FUNCTION, override_key, quote, quote_plain_text
from pipeline.core.errors import RunError, UserError
from pipeline.core.machine import import_modules, launched_ranks
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.registry import project_on_path
from pipeline.store.folder import COMPARISON_FILE, SWEEP_FILE, RunFolder
from pipeline.store.frames import FRAMES, store_frame
from pipeline.store.locate import find_resumable
from pipeline.store.sweep import read_summary
from pipeline.store.trust import trusting

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.compare.results import ComparisonResults


Overrides = Iterable[str] | Mapping[str, Any]


def as_overrides(overrides: Overrides, *, sweeps: bool = False) -> list[str]:
    """Returns command-line overrides. With `sweeps`, a tuple or a range in a mapping is swept."""
    if isinstance(overrides, str):
        raise UserError('Give the overrides as a list: ["optimizer=sgd", "seed=1"], or as a dict.')
    if isinstance(overrides, Mapping):
        return [_override(key, value, sweeps) for key, value in overrides.items()]
    return list(overrides)


@contextmanager
def _with_frame(overrides: list[str], frame: pd.DataFrame | None) -> Iterator[list[str]]:
    """Yields overrides that name a stored copy of the frame. A refused call deletes a new copy."""
    if frame is None:
        yield overrides
        return
    if "data.path" in map(override_key, overrides):
        raise UserError("Give either the DataFrame or data.path, not both.")
    earlier = set(FRAMES.glob("*.parquet"))
    file = _store_frame(frame)
    try:
        yield ["data=table", f"data.path={quote(file.as_posix())}", *overrides]
    except UserError:
        from pipeline.store.history.removal import delete_if_unused

        if file not in earlier:
            delete_if_unused(file)
        raise


def _override(key: str, value: Any, sweeps: bool) -> str:
    if key.startswith("~") and value is None:
        return key
    if sweeps and isinstance(value, tuple | range):
        if not value:
            raise UserError(f"{key}: there is no value to sweep over.")
        return f"{key}={','.join(_typed(key, item) for item in value)}"
    if sweeps and isinstance(value, str) and HYDRA_FUNCTION.match(value):
        return f"{key}={value}"
    return f"{key}={_typed(key, value)}"


def _typed(key: str, value: Any) -> str:
    """Returns the value as Hydra's override grammar spells it."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return quote(f"{value.__module__}.{value.__qualname__}")
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        value = value.tolist()
    match value:
        case None:
            return "null"
        case bool() | int() | float():
            return str(value).lower()
        case str() | os.PathLike():
            return quote(str(os.fspath(value)))
        case Mapping():
            return f"{{{','.join(f'{name}:{_typed(key, item)}' for name, item in value.items())}}}"
        case list() | tuple() | range():
            return f"[{','.join(_typed(key, item) for item in value)}]"
    raise UserError(
        f"{key}: a config cannot hold a {type(value).__name__}. Give numbers, text, lists and "
        "dicts, or a class as a _target_. A DataFrame goes in the keyword `data`."
    )


def _store_frame(frame: pd.DataFrame) -> Path:
    import pandas as pd

    from pipeline.components.data.table.frames import storable

    if not isinstance(frame, pd.DataFrame):
        raise UserError(f"data: give a pandas DataFrame, not a {type(frame).__name__}.")
    frame = frame.rename(columns=str)
    if frame.columns.nlevels > 1 or frame.columns.has_duplicates:
        raise UserError("data: give each column of the DataFrame one name of its own.")
    return store_frame(storable(frame).to_parquet(index=False))


def prepare(composed: DictConfig) -> tuple[Config, Path]:
    """Returns the checked config and the run's folder, and has MLflow start in the background."""
    config = resolve(composed)
    if composed.hydra.job.chdir:
        raise UserError("hydra.job.chdir: a run stays in the project folder, with its plugins.")
    from pipeline.store import tracking

    path = Path(composed.hydra.runtime.output_dir)
    if launched_ranks()[0] == 0:
        RunFolder(path).require_vacant()
        tracking.warm_up(config.tracking)
    OmegaConf.update(composed, "hydra.run.dir", str(path))
    return config, path


def run_composed(composer: Composer, composed: DictConfig) -> Path:
    """Trains one run as a Hydra job, for the command and for Python, and returns its folder."""
    return run_prepared(composer, composed, *prepare(composed))


def run_prepared(composer: Composer, composed: DictConfig, config: Config, path: Path) -> Path:
    import_modules(["pipeline.run"])
    from pipeline import run

    composed.hydra.mode = RunMode.RUN
    existed = path.exists()
    try:
        if needs_run_job(composed):
            _run_as_job(composer, composed, path, lambda _: run.train(config, path).objective)
        else:
            RunFolder(path).make()
            with RunFolder(path).inventory.recording(), as_current(composed):
                run.train(config, path)
    finally:
        # The folder is made up front, as Hydra makes it. It is still empty if the run was refused.
        if not existed:
            with suppress(OSError):
                path.rmdir()
    return path


def _run_as_job(composer: Composer, composed: DictConfig, path: Path, task: TaskFunction) -> None:
    """Runs the task with Hydra's callbacks, logging and output files."""
    with project_on_path(), as_current(composed):
        callbacks = Callbacks(composed)
    name = composed.hydra.job.config_name
    callbacks.on_run_start(config=composed, config_name=name)
    RunFolder(path).make()
    with RunFolder(path).inventory.recording():
        context = HydraContext(composer.loader, callbacks)
        job = run_job(task, composed, "hydra.run.dir", None, context)
        callbacks.on_run_end(config=composed, config_name=name, job_return=job)
    error = job_error(job)
    if error:
        raise error


def train(overrides: Overrides = (), *, data: pd.DataFrame | None = None) -> Run:
    """Does what `pipeline train OVERRIDES` does, and returns the finished run.

    The overrides are a list of texts, or a dict. A DataFrame as `data` implies `data=table`.
    """
    with project_on_path(), preserve_hydra_state(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # From tqdm, which we never show.
        composer = Composer()
        with _with_frame(as_overrides(overrides), data) as texts:
            return Run(run_composed(composer, composer.compose(texts)))


def multirun(overrides: Overrides = (), *, data: pd.DataFrame | None = None) -> Sweep:
    """Does what `pipeline train -m OVERRIDES` does. In a dict, a tuple or a range is swept.

    Trials that fail are rows of the sweep's table. It raises if none has finished.
    """
    from pipeline.sweep import detached

    with _with_frame(as_overrides(overrides, sweeps=True), data) as texts:
        path = Path(detached.multirun(texts))
    return sweep_with_winner(path)


def sweep_with_winner(path: Path) -> Sweep:
    sweep = Sweep(path)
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
    path = find_resumable(folder.path if isinstance(folder, Run | Sweep) else folder).absolute()
    is_sweep = (path / SWEEP_FILE).is_file()
    texts = [quote_plain_text(text) for text in as_overrides(overrides, sweeps=is_sweep)]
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

    is_comparison = (path / COMPARISON_FILE).is_file()
    resume_group = resume_comparison if is_comparison else resume_sweep
    call_detached(functools.partial(resume_group, changed_code=changed_code), path, overrides)
    return ComparisonResults(path) if is_comparison else sweep_with_winner(path)


def list_runs(
    where: str | Sequence[str] = (), *, sort: str | None = None, trials: bool = False
) -> pd.DataFrame:
    """Does what `pipeline runs` does. `where` holds its filters, such as "test/accuracy>0.9"."""
    import pandas as pd

    from pipeline.store.history import listing

    filters = [where] if isinstance(where, str) else list(where)
    found = listing.list_runs(where=filters, sort=sort, trials=trials)
    return pd.DataFrame(found, columns=None if found else list(listing.FACTS))
