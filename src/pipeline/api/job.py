"""Starts one run as a Hydra job, for the command and for Python alike."""

from contextlib import suppress
from pathlib import Path

from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from pipeline.compat.hydra import Callbacks, job_error
from pipeline.config.compose import Composer
from pipeline.config.resolve import resolve
from pipeline.errors import UserError
from pipeline.machine import import_modules, launched_ranks
from pipeline.plugin.config import Config
from pipeline.record.folder import RunFolder


def prepare(composer: Composer, composed: DictConfig) -> tuple[Config, Path]:
    """The last checks that need no heavy import, and a head start for MLflow."""
    config = resolve(composed)
    if composed.hydra.job.chdir:
        raise UserError("hydra.job.chdir: a run stays in the project folder, with its plugins.")
    from pipeline import tracking

    path = Path(composed.hydra.runtime.output_dir)
    if launched_ranks()[0] == 0:
        RunFolder(path).require_vacant()
        tracking.warm_up(config.tracking)
    OmegaConf.update(composed, "hydra.run.dir", str(path))
    return config, path


def run_composed(composer: Composer, composed: DictConfig) -> Path:
    config, path = prepare(composer, composed)
    import_modules(["pipeline.run"])
    from pipeline import run

    composed.hydra.mode = RunMode.RUN
    callbacks = Callbacks(composed)
    name = composed.hydra.job.config_name
    callbacks.on_run_start(config=composed, config_name=name)
    existed = path.exists()
    RunFolder(path).make()
    try:
        # Hydra writes its own log and .hydra/ there, if it is asked to.
        with RunFolder(path).inventory.recording():
            job = run_job(
                task_function=lambda _: run.train(config, path).objective,
                config=composed,
                job_dir_key="hydra.run.dir",
                job_subdir_key=None,
                hydra_context=HydraContext(composer.loader, callbacks),
            )
    finally:
        # Hydra needs the folder up front; it is still empty if the run was refused.
        if not existed:
            with suppress(OSError):
                path.rmdir()
    with RunFolder(path).inventory.recording():
        callbacks.on_run_end(config=composed, config_name=name, job_return=job)
    if error := job_error(job):
        raise error
    return path
