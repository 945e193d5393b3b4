"""Decides when a comparison's runs are scored, and whether a run has decayed fully.

A curve needs scores along the way. A speed-up needs the score at the end of the decay, so there
the objective is scored only once, and another eval spec draws the curve.
"""

import math
from collections.abc import Sequence

from pipeline.compare.record import MIN_BUDGETS
from pipeline.components.optim.scheduler_specs import Curve
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Plan
from pipeline.core.plugin.optimizer import DECAYED, SchedulerSpec
from pipeline.store.folder import RunFolder
from pipeline.store.journal import read_history
from pipeline.store.result import Result
from pipeline.store.sweep import stopped_early
from pipeline.sweep.preload import DataCache

NEVER = 10**9
"""With this many steps between evaluations, only the last weights are scored."""
CURVE_POINTS, MAX_CURVE_POINTS = 5, 32
"""The usual and the most scores that are added along the longest run."""


def curve_spec(config: Config) -> str:
    """Returns the objective's eval spec, or one that scores the same rows more often."""
    specs, own = config.eval, config.objective.partition("/")[0]
    rows = {name: (spec.split, spec.path, spec.sample_1_of_n) for name, spec in specs.items()}
    # One that is scored in each epoch ranks behind any that has a step, but before NEVER.
    steps = {n: s.every_n_steps or NEVER - 1 for n, s in specs.items() if rows[n] == rows[own]}
    return min(steps, key=lambda name: (steps[name], name != own))


def _planned_steps(config: Config) -> int | None:
    """Returns the most steps that a run can take, or None if only the data can tell."""
    trainer = config.trainer
    by_examples = trainer.max_examples and math.ceil(trainer.max_examples / config.data.batch_size)
    return min(filter(None, [trainer.max_steps, by_examples]), default=None)


def may_decay(config: Config) -> bool:
    """Returns whether the schedule is of a kind that can end with a full decay."""
    steps = _planned_steps(config)
    return config.scheduler.ends_decayed(steps or NEVER) is not False


def may_give_speedup(budgets: Sequence[Sequence[Config]]) -> bool:
    """`budgets` has each optimizer's config at each budget."""
    schedulers = (config.scheduler for configs in budgets for config in configs)
    if not all(s.spans_run() or isinstance(s, Curve) for s in schedulers):
        return False  # Such a schedule may need the scores along the way, as `plateau` does.
    return sum(sum(map(may_decay, configs)) > 1 for configs in budgets) >= MIN_BUDGETS


def evaluation_overrides(budgets: Sequence[Config], last_only: bool) -> list[list[str]]:
    """Returns each budget's overrides.

    Runs can share a trunk only if they log alike. So all budgets get the same steps between two
    scores, except those that are too short for that beside the longest.
    """
    lengths = _lengths(budgets)
    longest = max(filter(None, lengths), default=0)
    alike = [steps for steps in lengths if steps and steps * MAX_CURVE_POINTS >= 2 * longest]
    overrides = []
    for config, steps in zip(budgets, lengths, strict=True):
        shortest = min(steps, *alike) if steps else NEVER
        every = max(1, min(shortest // 2, longest // CURVE_POINTS)) if steps else None
        overrides.append(_overrides(config, last_only, every, shortest))
    return overrides


def _lengths(budgets: Sequence[Config]) -> list[int | None]:
    """Returns each run's steps, or None for a number of epochs whose scores make a curve."""

    def needs_data(config: Config) -> bool:
        counts_steps = config.eval[curve_spec(config)].every_n_steps
        return config.trainer.epoch_limit == 1 or bool(counts_steps and not _planned_steps(config))

    if not any(map(needs_data, budgets)):
        return list(map(_planned_steps, budgets))
    data = DataCache().get(budgets[0])
    batches = data and data.splits["train"].batch_count(Plan(budgets[0].data.batch_size))
    limits = [(_planned_steps(c), (batches or 0) * (c.trainer.epoch_limit or 0)) for c in budgets]
    return [min(filter(None, pair), default=None) for pair in limits]


def _overrides(config: Config, last_only: bool, every: int | None, shortest: int) -> list[str]:
    own, curve = config.objective.partition("/")[0], curve_spec(config)
    texts = []
    if every and config.tracking.log_every_n_steps >= shortest:
        texts.append(f"tracking.log_every_n_steps={every}")
    if last_only:
        texts.append(f"++eval.{own}.every_n_steps={NEVER}")
    given = config.eval[curve].every_n_steps
    has_curve = given < shortest if given else every is None
    if has_curve and (curve != own or not last_only):
        return texts
    if curve == own:
        curve = "objective_curve" if "curve" in config.eval else "curve"
        spec = config.eval[own]
        texts.append(f"++eval.{curve}.split={spec.split or 'null'}")
        # The rest are references, so that a path's credentials stay in one place.
        keys = spec.model_dump(exclude_defaults=True, exclude={"split", "every_n_steps", "export"})
        keys.pop("name", None)
        texts += [f"++eval.{curve}.{key}=${{eval.{own}.{key}}}" for key in keys]
        if spec.name not in ("", "validation"):  # A plugin's eval spec may have its own metrics.
            texts.append(f"++eval.{curve}.name={spec.name}")
    return [*texts, f"++eval.{curve}.every_n_steps={(given if has_curve else every) or 'null'}"]


def why_not_decayed(scheduler: SchedulerSpec, run: RunFolder, result: Result) -> str | None:
    """Returns why a finished run's score is not that of a full decay, or None if it is."""
    stopper = stopped_early(result.status, result.stopped)
    if stopper:
        return f"was stopped by {stopper} before its budget was spent"
    is_decayed = scheduler.ends_decayed(result.steps)
    if is_decayed is None:  # The schedule does not say, so the rates that were logged decide.
        rates = [rate for _, rate in read_history(run.journal_file).get("train/lr", [])]
        first = [group["settings"].get("lr") or 0.0 for group in result.optimizer_groups[:1]]
        is_decayed = bool(rates) and rates[-1] <= DECAYED * max(*first, *rates, 0.0)
    if not is_decayed:
        return (
            f"had scheduler={scheduler.name}, which did not decay to {DECAYED:g} of its rate over "
            "the run's own length, as scheduler=wsd does"
        )
    if result.best_step != result.steps:
        return (
            "kept weights from before the end of the decay, which "
            f"eval.{result.objective_name.partition('/')[0]}.every_n_steps={NEVER} prevents"
        )
    return None
