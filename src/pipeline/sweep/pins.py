"""Finds the split version and the parents that a sweep's folder has begun with."""

from contextlib import suppress
from pathlib import Path

from pipeline.errors import UserError
from pipeline.record.folder import COMPARISON_FILE, SWEEP_FILE, RunFolder
from pipeline.record.lineage import Pins, find_parent
from pipeline.record.sweep import Summary, read_summary
from pipeline.sweep.ranking import varied_settings


def pins_of(path: Path, summary: Summary) -> Pins:
    """The stages of a comparison are sweeps side by side, and they share their pins."""
    sweeps = {path: summary}
    if (path.parent / COMPARISON_FILE).is_file():
        stages = [file.parent for file in sorted(path.parent.glob(f"*/{SWEEP_FILE}"))]
        sweeps = {stage: read_summary(stage) for stage in stages} | sweeps
    pins = Pins()
    for place, sweep in sweeps.items():
        earlier = sweep.pins or _worked_out(place, sweep)
        pins.split_version = min(pins.split_version, earlier.split_version)
        pins.parents = earlier.parents | pins.parents
    return pins


def _worked_out(path: Path, summary: Summary) -> Pins:
    """A sweep from before sweep.json had pins goes on as its trials began."""
    if not summary.trials:
        return Pins()
    pins = Pins(split_version=1)
    for trial in summary.trials:
        run = RunFolder(path / trial.folder)
        given = varied_settings(trial.overrides, ["model.init_from"]).get("model.init_from")
        if given and str(given) not in pins.parents and run.holds_run():
            with suppress(UserError):
                pins.parents[str(given)] = find_parent(run.read_settings()["model"]["init_from"])
    return pins
