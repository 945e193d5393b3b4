"""What a reader must know before trusting an experiment's verdicts."""

from collections.abc import Iterator

from pipeline.compare.plan import Workload
from pipeline.compare.record import Experiment, Standing
from pipeline.compare.verdict import NARROW_SDS, NO_DIFFERENCE, is_narrow
from pipeline.plugin.optimizer import log_interval


def caveats(workload: Workload, experiment: Experiment) -> list[str]:
    first, found = workload.entries[0].label, []
    base = experiment.optimizers[first]
    for entry in workload.entries:
        label, standing = entry.label, experiment.optimizers[entry.label]
        found += [*_of_tuning(label, standing), *_of_seeds(label, standing)]
        if groups := workload.differences(entry):
            found.append(f"{label} and {first} differ in the {' and the '.join(groups)} too.")
        if len(standing.trials) != len(base.trials):
            found.append(
                f"{label} had {len(standing.trials)} trial(s) and {first} had {len(base.trials)}, "
                "because a space has fewer points than --trials."
            )
        if standing.pace and base.pace and standing.pace.steps != base.pace.steps:
            found.append(
                f"{label} ran {standing.pace.steps:,} steps and {first} ran {base.pace.steps:,}: "
                "a monitor or a callback stopped one of them."
            )
        if standing is not base and standing.test:
            found += _of_gap(label, standing, first, base)
    return found


def _of_gap(label: str, standing: Standing, first: str, base: Standing) -> Iterator[str]:
    own, other = ([run.test for run in side.seeds] for side in (standing, base))
    judged = standing.against_first
    is_called = judged and judged.verdict != NO_DIFFERENCE
    if judged and judged.p_value and not judged.difference and None not in (*own, *other):
        yield f"One seed of {label} or {first} was far worse than the rest, so ranks decided."
    if own == other:
        yield f"{label} and {first} scored exactly the same on every seed."
    elif is_called and len(standing.trials) > 1 and is_narrow(own, other):
        yield (
            f"{label} and {first} are under {NARROW_SDS} standard deviations of the seeds apart, "
            "which luck in the tuning can cause. Repeat the comparison with another seed=N."
        )


def _of_tuning(label: str, standing: Standing) -> Iterator[str]:
    trials, winner = standing.trials, standing.winner
    if crashed := [run for run in trials if run.failure == "crashed"]:
        cause = _cause(crashed[0].error)
        yield f"{len(crashed)} of {label}'s {len(trials)} trials crashed: {cause}"
    if winner is None:
        yield f"{label} failed in every trial. If its rates were too high, search lower ones."
    elif len(trials) == 1:
        yield f"{label} had one trial, so it was not tuned."
    elif len({run.validation for run in trials}) == 1:
        yield f"Every trial of {label} scored the same: its space makes no difference."
    else:
        for key, value in winner.settings.items():
            tried = {run.settings[key] for run in trials if type(run.settings[key]) in (int, float)}
            is_range = "interval(" in standing.space[key] or len(tried) > 2
            # Nothing lies below a decay or a momentum of 0.
            if is_range and value and value in tried and value in (min(tried), max(tried)):
                yield _at_edge(label, key, value, "highest" if value == max(tried) else "lowest")


def _at_edge(label: str, key: str, value: float, end: str) -> str:
    own_key = f"{label}.{key.removeprefix('optimizer.')}"
    wider = (
        f": '{own_key}={log_interval(value).replace(' ', '')}'" if key == "optimizer.lr" else "."
    )
    return (
        f"{label}'s best {key.removeprefix('optimizer.')}, {value:g}, is the {end} one tried, at "
        f"the edge of its space. It may do better beyond. Move the space{wider}"
    )


def _of_seeds(label: str, standing: Standing) -> Iterator[str]:
    seeds = standing.seeds
    if failed := [run for run in seeds if run.failure]:
        crashes = [f" One crashed: {_cause(r.error)}" for r in failed if r.failure == "crashed"]
        yield (
            f"{label} failed on {len(failed)} of {len(seeds)} seeds. They rank last in its "
            f"verdict, and its mean leaves them out.{''.join(crashes[:1])}"
        )
    elif seeds and len({(run.validation, run.test) for run in seeds}) == 1:
        yield f"{label} scored the same on every seed, so its interval shows no more than rounding."


def _cause(error: str | None) -> str:
    return (error or "").partition("\n")[0]
