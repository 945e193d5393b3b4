"""Which settings may change when a run is resumed.

Takes a job to where it can train: a new folder, or an old one and its checkpoint.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.components.data.input_files import changed_input, way_around
from pipeline.components.evaluation.specs import changed_eval_file
from pipeline.components.export.write import try_exports
from pipeline.components.models.build import load_data
from pipeline.components.models.warm_start import pin_source
from pipeline.components.trainers.raised_limit import LIMITS
from pipeline.core.config.stored import changed_variables, differences
from pipeline.core.console import say
from pipeline.core.errors import UserError
from pipeline.core.files import replacing
from pipeline.core.plugin.config import Config, flatten, is_within
from pipeline.core.plugin.data import Data
from pipeline.core.plugin.monitor import MonitorSpec
from pipeline.run.active import new_folder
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
from pipeline.store.journal import Journal
from pipeline.store.result import FORMAT, Result

# Each stands for the keys below it too. A path may change only where a fingerprint guards it.
CHANGEABLE = (
    *LIMITS,
    *("trainer.threads", "trainer.accelerator", "trainer.compile", "data.path"),
    *("checkpoint", "monitor", "exporter", "export_name", "baseline", "tracking.tags"),
)
_PATHS = ("data.validation", "data.test")
Change = dict[str, Any]


def allowed_changes(folder: RunFolder, config: Config) -> list[Change]:
    """How the config differs from the stored one. Refuses what would make it another run."""
    changes = differences(folder.read_stored(), config)
    result = folder.read_result()
    paths = [*_PATHS, *(f"eval.{name}.path" for name in result.eval_fingerprints)]
    spelled_out = {"key": "direction", "old": None, "new": result.direction}
    if refused := [c for c in changes if not (_is_changeable(c, paths) or c == spelled_out)]:
        named = [change for change in refused if change["key"].endswith(".name")] or refused
        listed = ", ".join(f"{c['key']} (from {c['old']} to {c['new']})" for c in named)
        raise UserError(
            f"A resume cannot change {listed}. To train on from these weights with other "
            f"settings, give `pipeline train` the override model.init_from={folder}."
        )
    return changes


def applied_changes(folder: RunFolder, result: Result) -> list[Change]:
    """The recorded changes, without those of a resume that was killed before it stored them."""
    stored = flatten(folder.read_settings())
    latest = {change["key"]: change for change in result.changes}
    lost = [change for key, change in latest.items() if stored.get(key) == change["old"]]
    return [change for change in result.changes if change not in lost]


def _is_changeable(change: Change, paths: list[str]) -> bool:
    if change["key"] in paths:
        return isinstance(change["old"], str) and isinstance(change["new"], str)
    return any(is_within(change["key"], key) for key in CHANGEABLE)


def goes_further(
    result: Result, config: Config, changes: list[Change], checkpoint: Checkpoint | None
) -> bool:
    """Whether the changes lift what ended training. Refuses limits that leave nothing to do."""
    keys = [change["key"] for change in changes]
    step, epoch = (checkpoint["step"], checkpoint["epoch"]) if checkpoint else (0, 0)
    limits = [config.trainer.max_steps, config.trainer.epoch_limit]
    reached = [
        f"{key}={limit}"
        for key, limit, done in zip(LIMITS, limits, (step, epoch), strict=True)
        if limit and done >= limit
    ]
    stopper = f"monitor.{(result.stopped or {}).get('by')}."
    lifted = any(key in LIMITS or key.startswith(stopper) for key in keys)
    if lifted and reached:
        raise UserError(f"{reached[0]} is reached already, at step {step:,}. Raise it to go on.")
    if result.status in ("finished", "pruned") and keys and not lifted:
        raise UserError(
            f"{keys[0]} cannot change, because the run has ended. Raise {' or '.join(LIMITS)} "
            "to train on, or use `pipeline export` for further formats."
        )
    return lifted


@dataclass(frozen=True, eq=False)
class RunJob:
    config: Config
    path: Path
    data: Data | None = None
    pruner: MonitorSpec | None = None
    export: bool = True
    overrides: Sequence[str] = ()
    """For a resume, which goes by the stored config and these."""
    is_trial: bool = False
    """A sweep has tried the exports once for all its trials, and wants no plots of them."""


def open_any(job: RunJob, stack: ExitStack) -> RunParts | None:
    return (open_stored if RunFolder(job.path).holds_run() else open_new)(job, stack)


def open_new(job: RunJob, stack: ExitStack) -> RunParts:
    """Mistakes in the config or the data are found before the run exists."""
    config = pin_source(job.config)
    parts = build(config, job.data or load_data(config))
    if job.export and not job.is_trial:
        with explaining_lack_of_memory(parts.model):
            try_exports(parts.config, parts.data, parts.model)
    if not is_follower(config):
        stack.enter_context(new_folder(RunFolder(job.path), parts))
    return parts


def open_stored(job: RunJob, stack: ExitStack) -> RunParts | None:
    """At the newest whole checkpoint, or at the start. None if nothing is left to do."""
    folder = RunFolder(job.path)
    config = folder.read_config(job.overrides)
    if is_owner := not is_follower(config):
        stack.enter_context(folder.owned())
    before = folder.read_result()
    changes = allowed_changes(folder, config)
    checkpoint = read_checkpoint(folder)
    step, earlier = checkpoint["step"] if checkpoint else 0, applied_changes(folder, before)
    # Those of a resume that was killed before it trained.
    untried = [change for change in earlier if change["step"] == step and not before.is_complete]
    further = goes_further(before, config, [*untried, *changes], checkpoint)
    if before.is_complete and not further:
        if is_owner:  # It may have been killed while it was being uploaded.
            tracking.send_if_behind(folder, config.tracking, hide=config.hide)
        say(f"{folder} is {before.status}, after {before.steps:,} steps. Nothing is left to do.")
        return None
    if before.is_complete and checkpoint is None:
        raise UserError(f"{folder} has no checkpoint left to go on from.")
    schema, data = folder.read_schema(), job.data
    # A later release may preprocess the same rows in another way.
    if data is None or data.schema.model_dump_json() != schema.model_dump_json():
        data = load_data(config, schema)
    changed_file = changed_input(folder, data.files_read)
    if changed_file:
        raise UserError(
            f"The data has changed since {folder} began ({changed_file}). Put it back, or start "
            f"anew with `pipeline train`.{way_around(changed_file, data.files_read)}"
        )
    if data.fingerprint != before.data_fingerprint:
        raise UserError(
            f"The data has changed since {folder} began ({data.source}). Put it "
            "back, name the original with data.path=FILE, or start anew with `pipeline train`."
        )
    if changed := changed_eval_file(config, before):
        raise UserError(
            f"The data has changed since {folder} began ({changed}). Put it back, name the "
            "original with eval.NAME.path=FILE, or start anew with `pipeline train`."
        )
    # A checkpoint may also be that of an earlier end, before a limit was raised.
    is_last = checkpoint and "closed_journal" in checkpoint and checkpoint["step"] == before.steps
    has_trained = bool(is_last and before.stopped and not further)
    if checkpoint and not has_trained and add_best_weights(folder, checkpoint) and is_owner:
        write_checkpoint(folder, checkpoint, config.checkpoint.keep)  # Their file will be replaced.
    if checkpoint and has_trained and is_owner:  # Drops the scores of an earlier try.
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


def _undo(folder: RunFolder) -> Callable[[], bool]:
    """Puts a complete run back as it is now, unless a resume has since saved something."""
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
