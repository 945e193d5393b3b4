"""Checks that a fork can be made, and finds or replays its parent's state at the fork's step.

The nearest checkpoint is first copied to a scratch folder. If that is of an earlier step, a replay
trains on from it under the settings that the parent had, and must log what the parent logged.
"""

import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp

from pipeline.components.models.build import load_data
from pipeline.components.monitors.specs import TimeLimit
from pipeline.components.optim.scheduler_specs import WarmupStableDecay
from pipeline.core.compat.mlflow import active_run
from pipeline.core.config.overrides import override_key, quote
from pipeline.core.config.stored import Stored, differences, from_stored
from pipeline.core.console import say, warn
from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.config import TRAINING_LOSS, Config, Fork, flatten
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.imports import read_source
from pipeline.core.plugin.monitor import Monitor, MonitorContext, MonitorSpec, StepReport
from pipeline.core.processes import Signals
from pipeline.run.active import ActiveRun
from pipeline.run.branch import branch, ends_alike, has_ended_at, starting_checkpoint
from pipeline.run.job import (
    CHANGEABLE,
    RunJob,
    describe_refused,
    file_keys,
    open_stored,
    require_room_to_go_on,
    require_same_data,
)
from pipeline.run.parts import build, threads
from pipeline.run.ranks import fit_on_ranks
from pipeline.store.checkpoints import checkpoint_steps, nearest_checkpoint, needs_trust
from pipeline.store.code import changed_files
from pipeline.store.folder import RunFolder
from pipeline.store.forks import history
from pipeline.store.journal import read_journal
from pipeline.store.lineage import require_same_parent
from pipeline.store.tensors import write_sample
from pipeline.store.tracking.tracked import TrackedFolder
from pipeline.store.trust import trusting

Logged = dict[tuple[int, str], float]
"""A journal's values, by step and metric."""


def prepare_fork(
    parent: RunFolder, step: int, configs: Sequence[Config], scratch: Path, changed_code: bool
) -> RunFolder:
    """Returns a run in `scratch` that has the parent's checkpoint of this step.

    Raises UserError if a fork with any of these configs cannot start from there.
    """
    for config in configs:
        require_changeable(parent, config)
    changed = [] if changed_code else changed_files(parent, parent.read_result().used_code)
    if changed:
        raise UserError(
            f"{', '.join(changed)} changed since {parent} was trained. Add --stored-code to fork "
            "with the run's own copy, or --changed-code to go on with the new code."
        )
    current = _earlier_config(parent.read_stored(), configs[0], parent, parent.path)
    data = load_data(current, parent.read_schema())
    require_same_data(parent, current, data, parent.read_result())
    if TrackedFolder(parent.path).fetched_version():  # A registered version has no sample rows.
        with parent.inventory.recording():
            write_sample(parent, data.sample)
    source = _copy_nearest(parent, step, current, scratch)
    first = source.read_result().steps
    if first == 0:
        require_same_parent(parent)
    if first < step:
        with trusting(scratch):
            source = _replay(parent, source, step, configs[0])
    for config in configs:
        with trusting(scratch):
            checkpoint = starting_checkpoint(source, step)
        if checkpoint and not (has_ended_at(source, checkpoint) and ends_alike(source, config)):
            require_room_to_go_on(config, checkpoint)
        # A user's loaders are made with the batch size.
        is_shared = not isinstance(config.data, Custom)
        build(config, data if is_shared else load_data(config, parent.read_schema()), checkpoint)
    if step:
        _warn_of_decay_under_way(parent, step, configs)
    return source


def needed_flags(parent: RunFolder, step: int) -> list[str]:
    """Returns the flags with which `pipeline fork` repeats a fork that this process has made."""
    flags = ["--trust"] if needs_trust(parent, step) else []
    used = parent.read_result().used_code if parent.holds_run() else {}
    if changed_files(parent, used):
        return [*flags, "--changed-code"]
    # This process runs the parent's code, which the project's files may no longer hold.
    for file in (Path.cwd() / name for name in used):
        if read_source(file) != (file.read_bytes() if file.is_file() else None):
            return [*flags, "--stored-code"]
    return flags


def _copy_nearest(parent: RunFolder, step: int, config: Config, scratch: Path) -> RunFolder:
    """Copies the parent's last saved state up to this step, which its training may delete."""
    while True:
        stopped, first = parent.read_result().stopped, nearest_checkpoint(parent, step)
        copy = RunFolder(mkdtemp(dir=scratch))
        config = config.with_lineage(fork=Fork(path=str(parent.path), step=first))
        try:
            branch(parent, first, config, copy.path, keep_ending=True)
        except (UserError, FileNotFoundError):
            if first == 0 or first in checkpoint_steps(parent):
                raise
        else:
            # A resume that began meanwhile may have replaced the best weights that were copied.
            if parent.read_result().stopped == stopped:
                return copy


def _warn_of_decay_under_way(parent: RunFolder, step: int, configs: Sequence[Config]) -> None:
    """Warns if `wsd` decays before the step, in the parent or in a fork, but not alike in both."""

    def plan(config: Config) -> tuple[int, int] | None:
        scheduler, total = config.scheduler, config.trainer.max_steps
        is_wsd = isinstance(scheduler, WarmupStableDecay)
        return (scheduler.shared_steps(total), total) if is_wsd and total else None

    plans = sorted(set(filter(None, map(plan, configs))))
    if not plans:
        return
    stored = history(parent, step)[-1].config
    theirs = plan(_earlier_config(stored, configs[0], parent, parent.path))
    for start, total in (each for each in plans if each != theirs):
        if start < min(step, theirs[0] if theirs else step):
            warn(
                f"with trainer.max_steps={total} the decay begins after step {start:,}, so this "
                f"fork enters it midway. For a whole decay, fork at step {start:,} or change "
                "scheduler.decay_fraction."
            )
        elif theirs and theirs[0] < step:
            warn(
                f"{parent} began its decay after step {theirs[0]:,}, so with trainer.max_steps="
                f"{total} the rate jumps at step {step:,}. To avoid that, fork at step "
                f"{theirs[0]:,}."
            )


def require_changeable(parent: RunFolder, config: Config) -> None:
    stored = parent.read_stored()
    intervals = [f"eval.{name}.every_n_steps" for name in config.eval]
    keys = [*CHANGEABLE, "tracking", *config.trainer.fork_keys, *intervals]
    refused = describe_refused(differences(stored, config), keys, file_keys(config.eval))
    if refused:
        raise UserError(
            f"A fork cannot change {refused}. To start from the weights alone, give "
            f"`pipeline train` the override model.init_from={parent}."
        )
    typed = list(map(override_key, config.overrides))
    settings = [key for key in typed if key.startswith("optimizer.")]
    if stored["optimizer"]["name"] == "from_model" and settings and "optimizer" not in typed:
        raise UserError(
            f"A fork cannot change {settings[0]}, because the module of {parent} builds its own "
            "optimizer. To replace that with a fresh one, add optimizer=NAME."
        )


def _earlier_config(stored: Stored, fork: Config, parent: RunFolder, path: Path) -> Config:
    """Returns a config of the parent, with the fork's paths for data files that have moved."""
    old, new = flatten(stored), flatten(fork.as_dict())
    files = [key for key in file_keys(fork.eval) if isinstance(new.get(key), str)]
    paths = {key: fork.origin.references.get(key, new[key]) for key in files}
    moved = [f"{key}={quote(text)}" for key, text in paths.items() if text != old.get(key)]
    overrides = [*moved, *fork.overrides_with_credentials()]
    return from_stored(stored, path, parent.read_result(), overrides)


def _replay(parent: RunFolder, source: RunFolder, step: int, fork: Config) -> RunFolder:
    """Trains on from the copy `source`, and returns the run beside it that has saved `step`."""
    first = source.read_result().steps
    logged = _read_logged(parent, first)
    # The replay goes on to the next logged loss, which checks the steps before it.
    losses = [at for at, name in logged if name == TRAINING_LOSS]
    last = min((at for at in losses if at >= step), default=step)
    check = f" The loss that it logged at step {last:,} checks the replay." if last > step else ""
    say(f"Replaying steps {first + 1:,} to {last:,} of {parent}, for step {step:,}.{check}")
    found = source
    for stretch in history(parent, last):
        if stretch.last_step <= first:
            continue
        folder = RunFolder(source.path.with_name(f"from-step-{first}"))
        config = _earlier_config(stretch.config, fork, parent, folder.path)
        config = config.with_lineage(fork=Fork(path=str(parent.path), step=first))
        saved = [at for at in (step, stretch.last_step) if first < at <= stretch.last_step]
        branch(source, first, _for_replay(config, saved), folder.path, keep_ending=False)
        _train_until(folder, stretch.last_step, fork.overrides_with_credentials())
        _require_same_journal(parent, logged, folder)
        if not set(saved) <= set(checkpoint_steps(folder)):
            stopped = folder.read_result().stopped or {"reason": "it saved no checkpoint there"}
            raise UserError(
                f"The replay of {parent} did not reach step {max(saved):,}: {stopped['reason']}."
            )
        folder.write_config(config)
        found = folder if step in saved else found
        source, first = folder, stretch.last_step
    if last not in losses:
        warn(f"{parent} logged no loss from step {step:,} on, so the last steps are unchecked.")
    return found


def _for_replay(config: Config, saved: list[int]) -> Config:
    """Returns a config that saves only at these steps, and that has no limit on time."""
    options = {"keep_steps": saved, "every_n_steps": None, "every_seconds": None}
    monitors = {
        name: spec.model_copy(update={"seconds": sys.float_info.max})
        for name, spec in config.monitor.items()
        if isinstance(spec, TimeLimit)
    }
    checkpoint = config.checkpoint.model_copy(update=options)
    return config.model_copy(
        update={"checkpoint": checkpoint, "monitor": config.monitor | monitors}
    )


class _Until(MonitorSpec, Monitor):
    """Ends training after a step by raising, since a stop would run the hooks that end a run."""

    step: int

    def build(self, context: MonitorContext) -> Monitor:
        return self

    def on_step(self, report: StepReport) -> None:
        if report.step > self.step:
            raise RunError("The replay has reached its last step.")


def _train_until(folder: RunFolder, step: int, overrides: list[str]) -> None:
    config = folder.read_config(overrides)
    # What the user's code logs to MLflow must not start a run in their store.
    discarded = active_run(f"sqlite:///{folder.path.parent / 'mlflow.db'}", None)
    with threads(config), Signals().handled() as signals, ExitStack() as stack, discarded:
        parts = open_stored(RunJob(config, folder.path, overrides=overrides), stack)
        assert parts
        run = ActiveRun(folder, parts, signals, _Until(step=step))
        try:
            fit_on_ranks(run) if config.trainer.rank_count() > 1 else run.fit()
        except Exception:  # The user's code may fail after the step, as it did in the parent.
            if step not in checkpoint_steps(folder):
                raise


def _read_logged(run: RunFolder, after: int) -> Logged:
    logged: Logged = {}
    for entry in read_journal(run.journal_file):
        for name, value in entry.metrics.items() if entry.step > after else ():
            logged.setdefault((entry.step, name), value)
    return logged


def _require_same_journal(parent: RunFolder, logged: Logged, replay: RunFolder) -> None:
    """Compares the losses, the rate and the objective. Other metrics may measure time."""
    result = parent.read_result()
    checked = (TRAINING_LOSS, "train/lr", "validation/loss", result.objective_name)
    for (step, name), value in _read_logged(replay, 0).items():
        theirs = logged.get((step, name), value)
        if name in checked and value != theirs and not (math.isnan(value) and math.isnan(theirs)):
            saved = ", ".join(map(str, [0, *checkpoint_steps(parent)]))
            raise UserError(
                f"The replay differs from {parent}: at step {step:,} its {name} is {value!r}, and "
                f"the run logged {theirs!r}. The code, a library, the device or the number of "
                "threads may have changed, or training may not be deterministic. Fork at a step "
                f"that needs no replay ({saved}), or keep steps with checkpoint.keep_steps."
            )
