"""Which settings may change when a run is resumed."""

from typing import Any

from pipeline.config.stored import differences
from pipeline.errors import UserError
from pipeline.plugin.config import Config, flatten, is_within
from pipeline.record.checkpoints import Checkpoint
from pipeline.record.folder import RunFolder
from pipeline.record.result import Result
from pipeline.training.raised_limit import LIMITS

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
