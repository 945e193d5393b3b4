"""Keeps a sweep's new trials comparable with those that its folder holds."""

from collections.abc import Iterator

from pipeline.config.stored import differences
from pipeline.console import warn
from pipeline.errors import UserError
from pipeline.plugin.config import DEFAULT_OBJECTIVE, TRAINING_LOSS, Config
from pipeline.record.folder import RunFolder
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.jobs import JobMaker
from pipeline.sweep.preload import DataCache, import_training
from pipeline.sweep.ranking import label
from pipeline.sweep.space import sample


def check_config(folder: SweepFolder, maker: JobMaker, is_resume: bool) -> None:
    """Finds an edit of a recipe or a preset that has changed what an old point means."""
    begun = [trial for trial in folder.trials.values() if trial.status != "pending"]
    for trial in (begun[index] for index in sample([trial.overrides for trial in begun])):
        try:
            config = maker.job(trial.overrides, trial.number, trial.folder).config
        except UserError:  # Its preset or its plugin is gone, so no new trial can share it.
            continue
        if key := next(_edited_keys(folder.run(trial), config), None):
            problem = f"the config of {folder} has been edited since it began"
            if is_resume:
                return warn(f"{problem} ({key}). Trials that have not begun will use the new one.")
            point = label(trial.overrides, maker.varying) or f"trial {trial.folder}"
            raise UserError(
                f"Old and new trials would not be comparable: {problem} ({key}, at {point}). "
                "Undo the edit, or choose another folder."
            )


def check_data(folder: SweepFolder, maker: JobMaker, cache: DataCache) -> None:
    """Loads each data set that old trials trained on, and refuses one that has changed."""
    begun = [trial for trial in folder.trials.values() if trial.status != "pending"]
    checked = {""}  # A trial that failed at its start has no fingerprint.
    for trial in begun:
        if (fingerprint := folder.run(trial).read_result().data_fingerprint) in checked:
            continue
        try:
            config = maker.job(trial.overrides, trial.number, trial.folder).config
        except UserError:
            continue
        checked.add(fingerprint)
        import_training(config)
        from pipeline.models.data import load_data

        # With the stored schema, new trials are preprocessed as the old ones were.
        schema = folder.run(trial).read_schema()
        data = cache.get(config, schema) or load_data(config, schema)  # Which raises the cause.
        if data.fingerprint != fingerprint:
            raise UserError(
                f"The data has changed since {folder} began ({config.hide(data.source)}), so old "
                "and new trials would not be comparable. Put it back, or start anew in another "
                "folder."
            )


def _edited_keys(run: RunFolder, config: Config) -> Iterator[str]:
    """Leaves out what the sweep, the run's start or a resume of that one trial has set."""
    decided = {"tracking.run_name", *(change["key"] for change in run.read_result().changes)}
    if config.trainer.threads is None:
        decided.add("trainer.threads")
    if (source := config.model.init_from) and not RunFolder(source).holds_run():
        decided.add("model.init_from")  # Such as a sweep, whose winner's folder is stored.
    decided |= {f"model.{k}" for k, v in config.model.pinned() if v != getattr(config.model, k)}
    for change in differences(run.read_stored(), config):
        lacks_validation = (change["old"], change["new"]) == (TRAINING_LOSS, DEFAULT_OBJECTIVE)
        if change["key"] not in decided and not lacks_validation:
            yield change["key"]
