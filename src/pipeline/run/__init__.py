"""One run, from top to bottom: build, fit, evaluate, export."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from pipeline.core.machine import hide_gpus, is_command, launched_ranks
from pipeline.core.plugin.config import Config
from pipeline.core.processes import Signals
from pipeline.run.active import ActiveRun
from pipeline.run.job import RunJob as RunJob
from pipeline.run.job import open_any, open_new, open_stored
from pipeline.run.parts import RunParts, is_follower, threads
from pipeline.run.ranks import fit_on_ranks
from pipeline.run.together import train_together as train_together
from pipeline.store.code import pinned_code
from pipeline.store.folder import RunFolder
from pipeline.store.result import Result


def train(config: Config, path: Path) -> Result:
    _hide_unused_gpus(config)
    return execute(RunJob(config, path), open_new)


def resume(folder: RunFolder, overrides: Sequence[str] = ()) -> Result:
    job = RunJob(folder.read_config(overrides), folder.path, overrides=overrides)
    _hide_unused_gpus(job.config)
    return execute(job, open_stored)


def _hide_unused_gpus(config: Config) -> None:
    """Keeps a CPU run from starting CUDA. A program that calls us may want its GPUs afterwards."""
    if is_command() and config.trainer.rules_out_gpus():
        hide_gpus()


def execute(
    job: RunJob, open_job: Callable[[RunJob, ExitStack], RunParts | None] = open_any
) -> Result:
    """Starts the job, or resumes it if its folder holds a run."""
    folder = RunFolder(job.path)
    with pinned_code(), threads(job.config), Signals().handled() as signals, ExitStack() as stack:
        parts = open_job(job, stack)
        if parts is None:
            return folder.read_result()
        run = ActiveRun(folder, parts, signals, job.pruner)
        if is_follower(parts.config):  # Under torchrun or srun. The first rank keeps the records.
            if not parts.has_trained:
                run.fit()
            return Result(status="finished")
        with run.recorded():
            starts_ranks = parts.config.trainer.rank_count() > 1 and launched_ranks()[1] == 1
            if not parts.has_trained:
                if starts_ranks:
                    fit_on_ranks(run)
                else:
                    run.fit()
            run.release_model()
            run.score_and_export(job.export, plots=not job.is_trial)
    return folder.read_result()
