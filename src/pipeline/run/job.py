"""Takes a job to where it can train: a new folder, or an old one and its checkpoint."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pipeline import tracking
from pipeline.config.stored import changed_variables
from pipeline.console import say
from pipeline.data.input_files import changed_input, way_around
from pipeline.errors import UserError
from pipeline.evaluation.fingerprints import changed_eval_file
from pipeline.export.write import try_exports
from pipeline.models.data import load_data
from pipeline.models.warm_start import pin_source
from pipeline.plugin.config import Config
from pipeline.plugin.data import Data
from pipeline.plugin.monitor import MonitorSpec
from pipeline.record.checkpoints import add_best_weights, read_checkpoint, write_checkpoint
from pipeline.record.files import replacing
from pipeline.record.folder import RunFolder
from pipeline.record.journal import Journal
from pipeline.record.result import FORMAT
from pipeline.run.active import new_folder
from pipeline.run.changes import allowed_changes, applied_changes, goes_further
from pipeline.run.memory import explaining_lack_of_memory
from pipeline.run.parts import RunParts, build, is_follower
from pipeline.run.scoring import rescore_best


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
