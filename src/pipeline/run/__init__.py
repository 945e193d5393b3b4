"""One run, from top to bottom: build, fit, evaluate, export."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from pipeline.components.models.build import data_key as data_key
from pipeline.components.models.build import load_data as load_data
from pipeline.core.machine import launched_ranks
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Data
from pipeline.core.plugin.monitor import MonitorSpec
from pipeline.core.signals import Signals
from pipeline.run.active import ActiveRun
from pipeline.run.job import RunJob as RunJob
from pipeline.run.job import open_any, open_new, open_stored
from pipeline.run.parts import RunParts, is_follower, threads
from pipeline.run.ranks import fit_on_ranks
from pipeline.run.together import train_together as train_together
from pipeline.store.code import pinned_code
from pipeline.store.folder import RunFolder
from pipeline.store.result import Result


def train(
    config: Config,
    path: Path,
    *,
    data: Data | None = None,
    pruner: MonitorSpec | None = None,
    export: bool = True,
) -> Result:
    return execute(RunJob(config, path, data, pruner, export), open_new)


def resume(
    folder: RunFolder,
    overrides: Sequence[str] = (),
    *,
    data: Data | None = None,
    pruner: MonitorSpec | None = None,
    export: bool = True,
) -> Result:
    job = RunJob(folder.read_config(overrides), folder.path, data, pruner, export, overrides)
    return execute(job, open_stored)


def execute(
    job: RunJob, open_job: Callable[[RunJob, ExitStack], RunParts | None] = open_any
) -> Result:
    """Starts the job, or resumes it if its folder holds a run."""
    folder = RunFolder(job.path)
    with pinned_code(), threads(job.config), Signals().handled() as signals, ExitStack() as stack:
        if (parts := open_job(job, stack)) is None:
            return folder.read_result()
        run = ActiveRun(folder, parts, signals, job.pruner)
        if is_follower(parts.config):  # Under torchrun or srun. The first rank keeps the records.
            if not parts.has_trained:
                run.fit()
            return Result(status="finished")
        with run.recorded():
            if not parts.has_trained:
                has_own_ranks = parts.config.trainer.rank_count() > launched_ranks()[1] == 1
                fit_on_ranks(run) if has_own_ranks else run.fit()
            run.release_model()
            run.score_and_export(job.export, plots=not job.is_trial)
    return folder.read_result()
