"""One run, from top to bottom: build, fit, evaluate, export."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from pipeline import tracking
from pipeline.config.settings import Config
from pipeline.console import say
from pipeline.errors import UserError
from pipeline.machine import launched_ranks
from pipeline.models.warm_start import pin_source
from pipeline.plugin.data import Data, DataContext
from pipeline.plugin.monitor import MonitorSpec
from pipeline.record.checkpoints import read_checkpoint
from pipeline.record.folder import RunFolder
from pipeline.record.journal import Journal
from pipeline.record.result import Result
from pipeline.run.changes import allowed_changes, goes_further
from pipeline.run.conclude import conclude
from pipeline.run.lifecycle import create, owning
from pipeline.run.parts import Parts, build, is_follower, threads
from pipeline.run.parts import data_key as data_key
from pipeline.run.parts import load_data as load_data
from pipeline.run.ranks import fit_on_ranks
from pipeline.run.summary import show_start
from pipeline.training.signals import Signals


def train(
    config: Config,
    path: Path,
    *,
    data: Data | None = None,
    pruner: MonitorSpec | None = None,
    export: bool = True,
) -> Result:
    """Starts a new run. Mistakes in the config or the data are found before the run exists."""
    folder, config = RunFolder(path), pin_source(config)
    with threads(config):
        parts = build(config, data or load_data(config))
        if is_follower(config):
            return _follow(folder, parts, pruner)
        with create(folder, parts):
            return _execute(folder, parts, pruner, export)


def resume(
    folder: RunFolder,
    overrides: Sequence[str] = (),
    *,
    data: Data | None = None,
    pruner: MonitorSpec | None = None,
    export: bool = True,
) -> Result:
    """Continues from the newest whole checkpoint, or from the start when there is none."""
    config = folder.read_config(overrides)
    with threads(config), nullcontext() if is_follower(config) else folder.owned():
        before = folder.read_result()
        changes = allowed_changes(folder, config)
        checkpoint = read_checkpoint(folder)
        further = goes_further(before, config, changes, checkpoint)
        if before.status in ("finished", "pruned") and not further:
            if not is_follower(config):  # It may have been killed while it was being delivered.
                tracking.settle(folder, config.tracking)
            say(
                f"{folder} is {before.status}, after {before.steps:,} steps. Nothing is left to do."
            )
            return before
        if checkpoint is None and before.status in ("finished", "pruned"):
            raise UserError(f"{folder} has no checkpoint left to go on from.")
        data = data or load_data(config, DataContext(folder.read_schema()))
        if data.fingerprint != before.data_fingerprint:
            raise UserError(
                f"The data has changed since {folder} began ({data.source}). Put it back, name "
                "the original with data.path=FILE, or start anew with `pipeline train`."
            )
        parts = build(config, data, checkpoint)
        if is_follower(config):
            return _follow(folder, parts, pruner)
        step = checkpoint["step"] if checkpoint else 0
        folder.write_config(config)
        folder.update(
            status="running",
            error=None,
            failure_kind=None,
            ended_at=None,
            stopped=None if further else before.stopped,
            changes=[*before.changes, *(change | {"step": step} for change in changes)],
        )
        return _execute(folder, parts, pruner, export)


def _execute(folder: RunFolder, parts: Parts, pruner: MonitorSpec | None, export: bool) -> Result:
    with owning(folder, parts.config) as signals:
        show_start(folder, parts)
        checkpoint = parts.checkpoint or {}
        if "closed_journal" in checkpoint and folder.read_result().stopped:
            Journal(folder.journal_file, checkpoint["closed_journal"]).close()
        elif parts.config.trainer.rank_count() > 1 and launched_ranks()[1] == 1:
            fit_on_ranks(folder, parts, pruner, signals)
        else:
            parts.fit(folder, pruner, signals)
        conclude(folder, parts, export)
    return folder.read_result()


def _follow(folder: RunFolder, parts: Parts, pruner: MonitorSpec | None) -> Result:
    """A later rank under torchrun or srun trains, and leaves all records to the first."""
    with Signals().handled() as signals:
        parts.fit(folder, pruner, signals)
    return Result(status="finished", ended_at=time.time())
