"""Notices that a run's data is divided anew, so that its model has seen the held-out rows."""

from pipeline.data.partition import HELD_BACK
from pipeline.plugin.config import Config
from pipeline.record.folder import RunFolder

_DIVIDING_KEYS = ("split_seed", "validation", "test", "folds", "fold", "group", "time")


def seen_rows(run: RunFolder, config: Config) -> str | None:
    """A warning, for a config that reads the same data as the run did."""
    theirs, ours = run.read_settings().get("data", {}), config.data.model_dump(mode="json")
    if not ours.get("folds") and all(isinstance(ours[k], str) or not ours[k] for k in HELD_BACK):
        return None
    for key in _DIVIDING_KEYS:
        # A file of held-out rows takes none from training, wherever it lies.
        is_file = key in HELD_BACK and isinstance(ours[key], str)
        if key in theirs and key in ours and theirs[key] != ours[key] and not is_file:
            had = "null" if theirs[key] is None else theirs[key]
            return (
                f"possible leak: {run} had data.{key}={had}, so it may have trained on rows that "
                "are now held out."
            )
    return None
