"""Opens a run for training: in a new folder, or from a stored run's checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.components.data.input_files import changed_input, way_around
from pipeline.components.evaluation.specs import changed_eval_file
from pipeline.components.export.ahead import ExportsAhead
from pipeline.components.export.write import try_exports
from pipeline.components.models.build import load_data
from pipeline.components.models.warm_start import pin_source
from pipeline.core.config.stored import changed_variables, differences
from pipeline.core.console import say
from pipeline.core.errors import RunError, UserError
from pipeline.core.files import replacing
from pipeline.core.plugin.config import Config, is_within
from pipeline.core.plugin.data import Data
from pipeline.core.plugin.monitor import MonitorSpec
from pipeline.core.plugin.trainer import LIMITS
from pipeline.run.active import new_folder
from pipeline.run.branch import branch
from pipeline.run.parts import RunParts, build, explaining_lack_of_memory, is_follower
from pipeline.run.scoring import rescore_best
from pipeline.store import tracking
from pipeline.store.checkpoints import (
    Checkpoint,
    add_best_weights,
    read_checkpoint,
    write_checkpoint,
)
from pipeline.store.folder import RunFolder
from pipeline.store.forks import Change, applied_changes, last_step
from pipeline.store.journal import Journal
from pipeline.store.result import FORMAT, Result
from pipeline.store.trust import trusting

# A resume or a fork may change these keys and those below them. The data's path may change because
# its fingerprint is checked.
CHANGEABLE = (
    *LIMITS,
    *("trainer.threads", "trainer.accelerator", "trainer.compile", "data.path"),
    *("checkpoint", "monitor", "exporter", "export_name", "baseline", "tracking.tags"),
)


def file_keys(eval_specs: Iterable[str]) -> list[str]:
    """Returns the keys that may name a data file."""
    return ["data.path", "data.validation", "data.test", *(f"eval.{s}.path" for s in eval_specs)]


def describe_refused(changes: list[Change], keys: Sequence[str], files: Sequence[str]) -> str:
    """Lists the changes that neither lie within `keys` nor only move one of `files`."""

    def is_allowed(change: Change) -> bool:
        are_paths = isinstance(change["old"], str) and isinstance(change["new"], str)
        is_moved = are_paths and change["key"] in files
        return is_moved or any(is_within(change["key"], key) for key in keys)

    refused = [change for change in changes if not is_allowed(change)]
    # Another component differs in all its options too, so its name alone is listed.
    named = [change for change in refused if change["key"].endswith(".name")] or refused
    return ", ".join(f"{c['key']} (from {c['old']} to {c['new']})" for c in named)


def _allowed_changes(folder: RunFolder, config: Config, result: Result) -> list[Change]:
    """Returns how the config differs from the stored one. Refuses what a resume cannot change."""
    changes = differences(folder.read_stored(), config)
    same_direction = {"key": "direction", "old": None, "new": result.direction}
    checked = [change for change in changes if change != same_direction]
    refused = describe_refused(checked, CHANGEABLE, file_keys(result.eval_fingerprints))
    if refused:
        raise UserError(
            f"A resume cannot change {refused}. To train on with other settings, use `pipeline "
            f"fork`, or give `pipeline train` the override model.init_from={folder}."
        )
    return changes


def require_room_to_go_on(config: Config, checkpoint: Checkpoint | None) -> None:
    """Refuses a limit that the checkpoint has reached already."""
    step, epoch = (checkpoint["step"], checkpoint["epoch"]) if checkpoint else (0, 0)
    examples, trainer = checkpoint.get("examples") if checkpoint else 0, config.trainer
    if trainer.max_examples and examples is None:
        raise UserError(
            "trainer.max_examples cannot apply, because the release that began this run did not "
            "count its examples. Use trainer.max_steps."
        )
    limits = [trainer.max_steps, trainer.epoch_limit, trainer.max_examples]
    reached = [
        f"{key}={limit}"
        for key, limit, done in zip(LIMITS, limits, (step, epoch, examples or 0), strict=True)
        if limit and done >= limit
    ]
    if reached:
        raise UserError(f"{reached[0]} is reached already, at step {step:,}. Raise it to go on.")


def _trains_further(
    result: Result, config: Config, changes: list[Change], checkpoint: Checkpoint | None
) -> bool:
    """Returns whether the changes are to a limit, or to the monitor that stopped the run."""
    keys = [change["key"] for change in changes]
    stopper = f"monitor.{(result.stopped or {}).get('by')}."
    further = any(key in LIMITS or key.startswith(stopper) for key in keys)
    if further:
        require_room_to_go_on(config, checkpoint)
    if result.status in ("finished", "pruned") and keys and not further:
        raise UserError(
            f"{keys[0]} cannot change, because the run has ended. Raise "
            f"{', '.join(LIMITS[:-1])} or {LIMITS[-1]} to train on, or use `pipeline export` for "
            "further formats."
        )
    return further


@dataclass(frozen=True, eq=False)
class RunJob:
    config: Config
    path: Path
    data: Data | None = None
    pruner: MonitorSpec | None = None
    export: bool = True
    overrides: Sequence[str] = ()
    """A resume applies these to the stored config."""
    is_trial: bool = False
    """A trial draws no plots and does not try its exports first, which its sweep has done."""


def open_any(job: RunJob, stack: ExitStack) -> RunParts | None:
    return (open_stored if RunFolder(job.path).holds_run() else open_new)(job, stack)


def open_new(job: RunJob, stack: ExitStack) -> RunParts | None:
    """Builds the parts before it makes the folder, so that a mistake leaves no run behind."""
    fork, source = job.config.lineage.fork, job.config.lineage.fork_source
    if fork and source:  # `prepare_fork` has checked the config.
        branch(RunFolder(source), fork.step, job.config, job.path)
        if not job.is_trial:
            stack.enter_context(_removed_if_refused(RunFolder(job.path), fork.step))
            # This process has just written the checkpoint, from its own memory.
            stack.enter_context(trusting(job.path))
        return open_stored(replace(job, overrides=job.config.overrides_with_credentials()), stack)
    config = pin_source(job.config)
    exports_alone = job.export and not job.is_trial
    exports = stack.enter_context(closing(ExportsAhead())) if exports_alone else None
    parts = build(config, job.data or load_data(config), exports=exports)
    if exports:
        parts.exports = exports
        with explaining_lack_of_memory(parts.model):
            try_exports(parts.config, parts.data, parts.model)
    if not is_follower(config):
        stack.enter_context(new_folder(RunFolder(job.path), parts))
    return parts


@contextmanager
def _removed_if_refused(fork: RunFolder, step: int) -> Iterator[None]:
    """Removes a new fork that is refused before it has logged a step of its own.

    Some mistakes show only once the trainer has set up the user's module.
    """
    try:
        yield
    except UserError:
        from pipeline.store.history.removal import Removal

        with suppress(UserError, RunError):  # The fork stays, and the user sees the first error.
            if last_step(fork) == step:
                Removal(fork.path).carry_out()
        raise


def open_stored(job: RunJob, stack: ExitStack) -> RunParts | None:
    """Opens the run at its newest whole checkpoint. Returns None if nothing is left to do."""
    folder = RunFolder(job.path)
    config = folder.read_config(job.overrides)
    config = config.with_lineage(keeps_trunk=job.config.lineage.keeps_trunk)
    is_owner = not is_follower(config)
    if is_owner:
        stack.enter_context(folder.owned())
    before = folder.read_result()
    changes = _allowed_changes(folder, config, before)
    checkpoint = read_checkpoint(folder)
    step = checkpoint["step"] if checkpoint else 0
    earlier = applied_changes(folder, before)
    # An earlier resume may have stored its changes and been killed before it trained with them.
    untried = [change for change in earlier if change["step"] == step and not before.is_complete]
    further = _trains_further(before, config, [*untried, *changes], checkpoint)
    if before.is_complete and not further:
        if is_owner:  # It may have been killed while it was being uploaded.
            tracking.send_if_behind(folder, config.tracking, hide=config.hide)
        say(f"{folder} is {before.status}, after {before.steps:,} steps. Nothing is left to do.")
        return None
    if before.is_complete and checkpoint is None:
        raise UserError(f"{folder} has no checkpoint left to go on from.")
    if before.fork and step < before.fork.step:
        raise UserError(
            f"{folder} is a fork, and has no checkpoint left to go on from. "
            f"Train it again with `pipeline rerun {folder}`."
        )
    schema, data = folder.read_schema(), job.data
    # A later release may preprocess the same rows in another way.
    if data is None or data.schema.model_dump_json() != schema.model_dump_json():
        data = load_data(config, schema)
    require_same_data(folder, config, data, before)
    # A final checkpoint may be left from an earlier end, before a limit was raised.
    is_last = checkpoint and "closed_journal" in checkpoint and checkpoint["step"] == before.steps
    has_trained = bool(is_last and before.stopped and not further)
    if checkpoint and not has_trained and add_best_weights(folder, checkpoint) and is_owner:
        # Training will replace the file of the best weights, so the checkpoint must hold them.
        write_checkpoint(folder, checkpoint, config.checkpoint.keep, config.kept_steps)
    if checkpoint and has_trained and is_owner:  # This drops the final scores of an earlier try.
        Journal(folder.journal_file, checkpoint["closed_journal"]).close()
    parts = build(config, data, checkpoint)
    parts.has_trained = has_trained
    if not has_trained:
        rescore_best(folder, parts)
    if is_owner:
        parts.undo = _undo(folder) if before.is_complete else None
        variables = changed_variables(folder.read_stored(), config)
        # In this order, a kill never leaves a finished run with a config that it did not train by.
        with folder.editing() as result:
            result.start()
            result.objective_name, result.direction = parts.config.objective, parts.direction
            result.format = FORMAT
            result.changes = earlier + [change | {"step": step} for change in changes + variables]
        folder.write_config(parts.config)
        if further:
            folder.update(stopped=None)
    return parts


def require_same_data(folder: RunFolder, config: Config, data: Data, before: Result) -> None:
    def refusal(source: object, advice: str) -> UserError:
        return UserError(f"The data has changed since {folder} began ({source}). {advice}")

    anew = "or start anew with `pipeline train`."
    file = changed_input(folder, data.files_read)
    if file:
        raise refusal(file, f"Put it back, {anew}{way_around(file, data.files_read)}")
    if data.fingerprint != before.data_fingerprint:
        raise refusal(data.source, f"Put it back, name the original with data.path=FILE, {anew}")
    file = changed_eval_file(config, before)
    if file:
        raise refusal(file, f"Put it back, name the original with eval.NAME.path=FILE, {anew}")


def _undo(folder: RunFolder) -> Callable[[], bool]:
    """Returns a function that restores the run's records, unless the resume has saved since."""
    before = folder.read_result()
    files = {file: file.read_bytes() for file in (folder.config_file, folder.journal_file)}

    def saved() -> list[object]:
        written = sorted(folder.path.glob("model*.safetensors"))
        return [folder.read_result().steps, *(file.stat().st_mtime_ns for file in written)]

    saved_before = saved()

    def undo() -> bool:
        if saved() != saved_before:
            return False
        for file, content in files.items():
            with replacing(file) as partial:
                partial.write_bytes(content)
        folder.update(**before.model_dump(exclude={"run_id"}))
        return True

    return undo
