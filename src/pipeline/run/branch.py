"""Starts a run's folder from a step of another run, so that a resume can train it.

The checkpoint is copied as it is, with a note of the config that trained it. It is adapted to the
new config each time that it is loaded.
"""

from pathlib import Path
from typing import Any

from pipeline.components.models.build import load_data
from pipeline.core.config.stored import Stored, differences
from pipeline.core.errors import UserError
from pipeline.core.files import copy_file, replacing
from pipeline.core.plugin.config import Config, is_within
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.trainer import LIMITS
from pipeline.run.active import PRUNER
from pipeline.store import code
from pipeline.store.checkpoints import (
    TRAINED_UNDER,
    Checkpoint,
    add_best_weights,
    read_checkpoint_at,
    write_checkpoint,
)
from pipeline.store.folder import RunFolder
from pipeline.store.forks import history, write_history
from pipeline.store.inputs import INPUTS_FILE, ROWS_FILE
from pipeline.store.result import Result

_DATA_FILES = ("sample.npy", "sample.parquet", ROWS_FILE, INPUTS_FILE)
_COPIED_FIELDS = {
    *("project", "direction", "data_fingerprint", "data_source", "eval_fingerprints", "parent"),
    *("split_version", "keeps_code", "code", "code_changes"),
}
_ENDING_FIELDS = ("best_step", "best_epoch", "objective", "stopped", "monitors", "optimizer_groups")
_TRAINING_KEYS = (
    *("optimizer", "scheduler", "modifier", "data.batch_size", *LIMITS),
    *("trainer.accumulate_grad_batches", "trainer.gradient_clip_val"),
    "trainer.gradient_clip_algorithm",
)


def branch(
    source: RunFolder,
    step: int,
    config: Config,
    path: Path,
    *,
    keep_ending: bool | None = None,
    **fields: Any,
) -> None:
    """Makes `path` an interrupted run that stands where `source` stood at `step`.

    The source must have a checkpoint there, unless the step is 0. If its training ended there,
    `keep_ending` says whether the new run's has ended too. By default it has, unless the config
    trains in another way. A kill leaves no run in the folder, and the call can be repeated.
    `fields` go into its result.json.
    """
    folder, theirs = RunFolder(path), source.read_result()
    if not config.picked("objective"):  # The data or the model may have decided it.
        config = config.model_copy(update={"objective": source.read_stored()["objective"]})
    checkpoint = starting_checkpoint(source, step)
    has_ended = False
    if checkpoint and has_ended_at(source, checkpoint):
        has_ended = ends_alike(source, config) if keep_ending is None else keep_ending
    result = _first_result(source, step, config).model_copy(update=fields)
    folder.require_vacant()
    folder.make()
    with folder.owned():
        folder.require_vacant()
        folder.remove_leftovers()
        folder.discard_checkpoints()
        folder.write_schema(source.read_schema())
        files = [source.path / name for name in _DATA_FILES]
        files += source.inventory.files(within=source.path / code.FOLDER)
        if has_ended:
            for spec in (None, *config.eval):
                files += [source.weights_file(spec), source.state_file(spec)]
            for field in _ENDING_FIELDS:
                setattr(result, field, getattr(theirs, field))
        for file in filter(Path.is_file, files):
            copy_file(file, folder.path / file.relative_to(source.path))
        if result.fork:
            write_history(folder, history(source, step))
        if checkpoint:
            if not has_ended:
                checkpoint.pop("closed_journal", None)
            _copy_journal(source, folder, checkpoint["closed_journal" if has_ended else "journal"])
            result.training_seconds = round(checkpoint["seconds"], 3)
            write_checkpoint(folder, checkpoint, keep=1)
        folder.begin(config, result)


def starting_checkpoint(source: RunFolder, step: int) -> Checkpoint | None:
    """Returns the source's checkpoint of this step, in a form that needs none of its files."""
    if step == 0:
        return None
    checkpoint = read_checkpoint_at(source, step)
    add_best_weights(source, checkpoint)
    checkpoint.setdefault(TRAINED_UNDER, history(source, step)[-1].config)
    checkpoint["monitors"].pop(PRUNER, None)  # It belongs to the source's sweep.
    _forget_saved_files(checkpoint["trainer"])
    return checkpoint


def has_ended_at(source: RunFolder, checkpoint: Checkpoint) -> bool:
    result = source.read_result()
    is_last = "closed_journal" in checkpoint and checkpoint["step"] == result.steps
    return is_last and result.stopped is not None


def ends_alike(source: RunFolder, config: Config) -> bool:
    """Returns whether a run with this config stops where the source's training has stopped."""
    stopper = f"monitor.{(source.read_result().stopped or {}).get('by')}"
    return trains_alike(source.read_stored(), config, stopper)


def trains_alike(stored: Stored, config: Config, *further_keys: str) -> bool:
    """Returns whether two configs of one model and its data make the same updates."""
    keys = [change["key"] for change in differences(stored, config)]
    return not any(
        is_within(key, group) for key in keys for group in (*_TRAINING_KEYS, *further_keys)
    )


def _first_result(source: RunFolder, step: int, config: Config) -> Result:
    theirs, stored = source.read_result(), source.read_stored()
    result = Result(status="interrupted", steps=step, **theirs.model_dump(include=_COPIED_FIELDS))
    result.unused_code = sorted(set(theirs.unused_code) - code.used_files(config.as_dict()))
    if config.lineage.fork:
        trained_under = history(source, step)[-1].config if step else stored
        # The run's name has no effect on training, and always differs from that of a trial.
        changes = [c for c in differences(trained_under, config) if c["key"] != "tracking.run_name"]
        result.fork = config.lineage.fork.model_copy(update={"changes": changes})
    if isinstance(config.data, Custom) and stored["data"]["batch_size"] != config.data.batch_size:
        # The fingerprint of a user's loader is that of its first batches.
        result.data_fingerprint = load_data(config, source.read_schema()).fingerprint
    return result


def _copy_journal(source: RunFolder, folder: RunFolder, size: int) -> None:
    with source.journal_file.open("rb") as journal:
        lines = journal.read(size)
    if len(lines) < size:
        raise UserError(f"{source} has lost a part of {source.journal_file.name}.")
    with replacing(folder.journal_file) as partial:
        partial.write_bytes(lines)


def _forget_saved_files(state: dict[str, Any]) -> None:
    """Keeps a Lightning ModelCheckpoint from deleting, or pointing to, the source's files."""
    if "callback_metrics" not in state:  # Only Lightning's state has this key.
        return
    callbacks = state["parts"] if "parts" in state else state["checkpoint"]["callbacks"]
    for saved in callbacks.values():
        if isinstance(saved, dict) and "best_k_models" in saved:
            saved.pop("dirpath", None)
            saved |= dict.fromkeys(
                ("best_model_path", "kth_best_model_path", "last_model_path"), ""
            )
            saved["best_k_models"] = {}
