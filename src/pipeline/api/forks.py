"""Forks a run, for `pipeline fork`, for `pipeline rerun` of a fork, and for Python."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.api.commands import Overrides, as_overrides, prepare, run_prepared, sweep_with_winner
from pipeline.api.results import Run, Sweep
from pipeline.core.config.choices import preserve_hydra_state
from pipeline.core.config.compose import Composer
from pipeline.core.config.overrides import for_hydra, parse_override
from pipeline.core.console import say
from pipeline.core.errors import UserError
from pipeline.core.machine import import_modules, launched_ranks
from pipeline.core.plugin.config import Config, Fork
from pipeline.core.plugin.registry import project_on_path
from pipeline.store import code
from pipeline.store.folder import RunFolder
from pipeline.store.forks import fork_at, history, last_step
from pipeline.store.locate import find_run
from pipeline.store.trust import trusting


def fork(
    run: str | Path | Run | Sweep,
    at: int,
    overrides: Overrides = (),
    *,
    trust: bool = False,
    changed_code: bool = False,
    stored_code: bool = False,
) -> Run | Sweep:
    """Does what `pipeline fork RUN --at STEP OVERRIDES` does, and returns the finished run.

    If an override has several values, as a tuple or a range in a dict, it returns a sweep.
    """
    parent = find_run(run.path if isinstance(run, Run | Sweep) else run)
    texts = for_hydra(as_overrides(overrides, sweeps=True))
    is_sweep = any(parse_override(text).is_sweep_override() for text in texts)
    options = {"trust": trust, "changed_code": changed_code, "stored_code": stored_code}
    start = functools.partial(start_fork, parent, at, texts, is_sweep=is_sweep, **options)
    if is_sweep:
        from pipeline.sweep.detached import call_detached

        return sweep_with_winner(call_detached(start))
    with project_on_path(), preserve_hydra_state():
        return Run(start())


def start_fork(
    parent: RunFolder,
    step: int,
    overrides: Sequence[str],
    *,
    is_sweep: bool,
    trust: bool,
    changed_code: bool,
    stored_code: bool,
) -> Path:
    record = fork_at(parent, step)
    with (
        code.stored_code(parent) if stored_code else nullcontext(),
        trusting(parent.path if trust else None),
    ):
        return run_fork(parent, record, overrides, is_sweep, changed_code or stored_code)


def run_fork(
    parent: RunFolder, record: Fork, overrides: Sequence[str], is_sweep: bool, changed_code: bool
) -> Path:
    """Trains a run or a sweep from the parent's state at `record.step`, and returns its folder."""
    if launched_ranks()[1] > 1:
        raise UserError("A fork starts its own ranks. Start it as one process, on one machine.")
    composer = Composer(str(parent.path))
    if is_sweep:
        from pipeline.sweep.start import run_sweep

        return run_sweep(composer, overrides, changed_code=changed_code, fork=record)
    composed = composer.compose(overrides)
    config, path = prepare(composed)
    import_modules(["pipeline.run.fork"])
    from pipeline.run.fork import prepare_fork

    theirs = parent.read_result()
    if record.started_at == theirs.started_at:  # A rerun of a fork has another run's record.
        record = _after_last_change(parent, record, config)
    config = config.with_lineage(
        parent=theirs.parent,
        split_version=theirs.split_version,
        stored_in=parent.path if theirs.parent else None,
        fork=record,
    )
    with TemporaryDirectory() as name, code.pinned_code():
        scratch = Path(name)
        source = prepare_fork(parent, record.step, [config], scratch, changed_code)
        with trusting(scratch):
            config = config.with_lineage(fork_source=source.path)
            return run_prepared(composer, composed, config, path)


def _after_last_change(parent: RunFolder, record: Fork, config: Config) -> Fork:
    """Moves a fork that changes nothing to where the parent took on its present settings.

    From an earlier step, those settings would not lead to the parent's end.
    """
    from pipeline.run.branch import trains_alike

    stretches = history(parent, last_step(parent))
    differing = [step for step, stored in stretches if not trains_alike(stored, config)]
    step = max(differing, default=0)
    if step <= record.step or not trains_alike(parent.read_stored(), config):
        return record
    say(f"{parent} changed its settings at step {step:,}, so this fork follows it up to there.")
    return record.model_copy(update={"step": step})
