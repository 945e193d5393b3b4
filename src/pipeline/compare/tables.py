"""The tables and sentences of a comparison, which the terminal and the page share."""

import math
import re
import statistics
from collections.abc import Mapping
from typing import Any

from pipeline.compare.record import (
    NO_DIFFERENCE,
    NO_VERDICT,
    ComparedRun,
    Comparison,
    Experiment,
    Interval,
    OptimizerResult,
    Verdict,
)
from pipeline.compare.tuning import MAX_MOVES, RANGE_DECADES, SCAN_LIMIT, SCAN_MARGIN, SCAN_STEP
from pipeline.core.console import format_value
from pipeline.report.page import Cell, Table, Tone
from pipeline.store.sweep import name_trials

TONES: dict[Verdict, Tone] = {
    "better": "good",
    "worse": "bad",
    "mixed": "warning",
    NO_VERDICT: "warning",
}


def _verdict_cell(verdict: Verdict) -> Cell:
    return Cell(verdict, TONES.get(verdict, "plain"))


def score_table(experiment: Experiment, with_other_metrics: bool = False) -> Table:
    optimizers = experiment.optimizers
    first = next(iter(optimizers))
    names_bases = any(experiment.against(label) != first for label in optimizers)
    others = dict.fromkeys(name for o in optimizers.values() for name in o.other_metrics)
    names = list(others) if with_other_metrics else []
    judgements = [optimizer.against_first for optimizer in optimizers.values()]
    gaps = [judged.difference for judged in judgements if judged and judged.difference]
    reach = max((max(-gap.low, gap.high) for gap in gaps), default=1.0)
    rows: list[list[object]] = []
    for colour, (label, optimizer) in enumerate(optimizers.items()):
        row = [Cell(label, colour=colour), tuned(optimizer.winner), _score(optimizer)]
        against: list[object] = ["", "", ""]
        if judged := optimizer.against_first:
            wins = f"{judged.wins} of {len(optimizer.seeds)}" if optimizer.seeds else ""
            against = [_difference(judged.difference, reach), wins, _verdict_cell(judged.verdict)]
            if judged.verdict == NO_VERDICT or judged.reason:
                against[:2] = ["", ""]
        if names_bases:
            against.insert(0, optimizer.against or "")
        rows.append([*row, *map(optimizer.other_metrics.get, names), *against])
    gap = ["against", "difference"] if names_bases else [f"minus {first}"]
    header = ["optimizer", "tuned", experiment.metric, *names, *gap, "seeds won", "verdict"]
    return Table(header, rows)


def tuning_table(experiment: Experiment) -> Table:
    rows = []
    for colour, (label, optimizer) in enumerate(experiment.optimizers.items()):
        space = "  ".join(f"{_short(key)}={_range(text)}" for key, text in optimizer.space.items())
        trials, runs = optimizer.trials, [*optimizer.trials, *optimizer.extra_trials]
        rows.append(
            [
                Cell(label, colour=colour),
                space or "nothing",
                f"{optimizer.trials_per_seed} x {optimizer.tunings}" if trials else "",
                len(optimizer.extra_trials),
                _median_trial(experiment, optimizer) if trials else "",
                f"{sum(run.failure == 'diverged' for run in runs)} of {len(runs)}",
            ]
        )
    header = ["searched", "trials x tunings", "extra trials", "median trial", "diverged"]
    return Table(["optimizer", *header], rows)


def settings_table(experiment: Experiment) -> Table:
    """Returns what each optimizer trained with, and what of that was left untuned."""
    rows: list[list[object]] = []
    for colour, (label, optimizer) in enumerate(experiment.optimizers.items()):
        searched = list(map(_short, optimizer.space)) if optimizer.trials_per_seed > 1 else []
        fixed = {
            key: value
            for key, value in optimizer.settings.items()
            if not (key in searched or key.rpartition(".")[2] == "name" or value in (None, []))
        }
        facts = [("tuned", ", ".join(searched) or "nothing"), ("not tuned", _listed(fixed))]
        for group in optimizer.groups:
            used = {key: value for key, value in group["settings"].items() if value is not None}
            facts.append((f"{group['optimizer']} on {group['size']:,} weights", _listed(used)))
        facts.append(("dropped from the recipe", _listed(optimizer.dropped)))
        facts += [("code", f"{file} sha256:{d[:12]}") for file, d in optimizer.code.items()]
        name = Cell(label, colour=colour)
        for kind, text in facts:
            if text:
                rows.append([name, kind, text])
                name = Cell("")
    return Table(["optimizer", "", "settings"], rows)


def about_shared_settings(experiment: Experiment) -> str:
    """Names what all optimizers shared, which no tuning touched."""
    searched = {key for optimizer in experiment.optimizers.values() for key in optimizer.space}
    keys = ("scheduler.", "data.batch_size", "trainer.gradient_clip_val")
    fixed = {
        key: value
        for key, value in experiment.settings.items()
        if key.startswith(keys) and value is not None and key not in searched
    }
    if "scheduler" in searched:
        fixed = {key: value for key, value in fixed.items() if not key.startswith("scheduler.")}
    return (
        "The groups are those of the winner with the median rate. The model and the data were not "
        f"tuned{f', nor were {_listed(fixed)}' if fixed else ''}."
    )


def _listed(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{_short(key)}={value}" for key, value in settings.items())


def overall_table(comparison: Comparison) -> Table:
    experiments, named = comparison.experiments, has_variants(comparison)
    rows = [
        [
            Cell(label, colour=colour),
            *([comparison.judged_against(label)] if named else []),
            *(_verdict_cell(experiment.verdicts[label]) for experiment in experiments),
            _verdict_cell(verdict),
        ]
        for colour, (label, verdict) in enumerate(comparison.verdicts.items(), 1)
    ]
    names = [experiment.name for experiment in experiments]
    lead = ["optimizer", "against"] if named else [f"against {comparison.baseline}"]
    header: list[Any] = [*lead, *names, "overall"]
    if any(experiment.swept for experiment in experiments):  # These are too many for one row.
        header, *rows = map(list, zip(header, *rows, strict=True))
    return Table(header, rows)


def has_variants(comparison: Comparison) -> bool:
    """Returns whether some optimizer is judged against another than the first."""
    return any(label != comparison.baseline for label in comparison.against.values())


def title(comparison: Comparison) -> str:
    judged: dict[str, list[str]] = {}
    for label in comparison.verdicts:
        judged.setdefault(comparison.judged_against(label), []).append(label)
    return "; ".join(f"{', '.join(labels)} against {base}" for base, labels in judged.items())


def about(experiment: Experiment) -> str:
    better = "lower" if experiment.direction == "min" else "higher"
    baselines = "".join(
        f"; the {kind} baseline has {format_value(value)}"
        for kind, value in experiment.baselines.items()
        if value is not None
    )
    return f"{experiment.metric} on {experiment.test_rows:,} rows; {better} is better{baselines}"


def sentence(comparison: Comparison, label: str) -> str:
    """Returns the verdict as a sentence that names both optimizers."""
    verdict, first = comparison.verdicts[label], comparison.judged_against(label)
    if verdict == NO_DIFFERENCE:
        return f"{label}: no detectable difference from {first}."
    judgements = (e.optimizers[label].against_first for e in comparison.experiments)
    # Earlier releases stored no reason, and had only this one.
    reasons = dict.fromkeys(
        judged.reason or "a best rate was not found"
        for judged in judgements
        if judged and judged.verdict == NO_VERDICT
    )
    no_verdict, why = f"{label}: no verdict against {first}", " or ".join(reasons)
    if len(comparison.experiments) == 1:
        return f"{no_verdict}, since {why}." if reasons else f"{label} is {verdict} than {first}."
    where: dict[str, list[str]] = {"better": [], "worse": [], NO_DIFFERENCE: [], NO_VERDICT: []}
    for experiment in comparison.experiments:
        where[experiment.verdicts[label]].append(experiment.name)
    parts = "; ".join(f"{found} on {', '.join(names)}" for found, names in where.items() if names)
    if any(experiment.swept for experiment in comparison.experiments):
        # These names are long, and have commas of their own.
        counts = ", ".join(f"{found} in {len(names)}" for found, names in where.items() if names)
        parts = f"{counts} of {len(comparison.experiments)} experiments"
    if verdict == NO_VERDICT:
        return f"{no_verdict}, since in at least one experiment {why} ({parts})."
    lead = "is mixed against" if verdict == "mixed" else f"is {verdict} than"
    return f"{label} {lead} {first} ({parts})."


def tuned(run: ComparedRun | None) -> str:
    settings = run.settings.items() if run else ()
    return " ".join(f"{_short(key)}={value}" for key, value in settings)


def _short(key: str) -> str:
    return key.removeprefix("optimizer.")


def _range(sweep: str) -> str:
    ends = re.fullmatch(r"tag\(log, ?interval\((.*?), ?(.*?)\)\)", sweep)
    return f"{ends[1]} to {ends[2]} (log)" if ends else sweep


def _score(optimizer: OptimizerResult) -> str:
    finished, seeds = sum(not run.failure for run in optimizer.seeds), len(optimizer.seeds)
    if optimizer.problem and not optimizer.seeds:
        return "not tuned"
    if optimizer.test is None:
        return f"{finished} of {seeds} seeds finished" if finished else "failed"
    note = f" ({finished} of {seeds} seeds)" if finished < seeds else ""
    return _plus_minus(optimizer.test) + note


def _difference(gap: Interval | None, reach: float) -> Cell:
    if gap is None:
        return Cell("judged by rank")
    return Cell(_plus_minus(gap, "+"), interval=(gap.low / reach, gap.high / reach))


def _plus_minus(interval: Interval, sign: str = "") -> str:
    """Formats the margin with two digits, and the mean to the same decimal place."""
    margin = (interval.high - interval.low) / 2
    if not 1e-7 < margin < 1e7:
        return f"{interval.mean:{sign}.3g} ± {margin if margin > 1e-200 else 0:.2g}"
    places = max(0, 1 - math.floor(math.log10(margin)))
    return f"{interval.mean:{sign}.{places}f} ± {margin:.{places}f}"


def _median_trial(experiment: Experiment, optimizer: OptimizerResult) -> float | str:
    """Returns the median trial's score, which shows what an untuned setting would give."""
    sign = 1 if experiment.direction == "min" else -1
    values = [math.inf if r.validation is None else sign * r.validation for r in optimizer.trials]
    middle = statistics.median(values)
    return sign * middle if math.isfinite(middle) else "failed"


def method(comparison: Comparison) -> list[str]:
    """Describes the protocol, in paragraphs that a paper could quote."""
    request = comparison.request
    optimizers = [each for e in comparison.experiments for each in e.optimizers.values()]
    seeds = ", ".join(map(str, dict.fromkeys(run.seed for o in optimizers for run in o.seeds)))
    paragraphs = [
        "Each optimizer started from its own defaults, and had the same steps, with early stopping "
        "off. A seed gives every optimizer the same initial weights and batch order."
    ]
    if any(experiment.scores_last_weights for experiment in comparison.experiments):
        paragraphs[0] += " Runs for a speed-up were scored on their last weights, after the decay."
    if has_variants(comparison):
        paragraphs.append(
            "A variant with modifiers had its base's settings and a tuning of its own, and was "
            f"judged against that base. The others were judged against {comparison.baseline}."
        )
    if any(optimizer.is_range_found for optimizer in optimizers):
        paragraphs.append(
            "A learning rate whose range was not typed was first tried, on a seed of its own, at "
            f"powers of ten from 1e-{SCAN_STEP} to 1e{SCAN_STEP} times its default, and on to 1e-"
            f"{SCAN_LIMIT} or 1e{SCAN_LIMIT} times if needed, until {SCAN_MARGIN} on each side of "
            f"the best validation loss were worse. A range of at most {10**RANGE_DECADES:.0f} to 1 "
            f"was put around the best, and moved up to {MAX_MOVES} times to centre the winners. "
            "Trials outside the final range are counted as extra, and could not win."
        )
    if comparison.format == 1:
        paragraphs.append(
            f"The best of up to {request.trials} trials on validation data was trained again on "
            f"the seeds {seeds}."
        )
    else:
        paragraphs.append(
            f"Each of the seeds {seeds} had a tuning of its own: up to {request.trials} evenly "
            "spread trials, shifted at random. The best on validation data gave that seed's test "
            "score. The tables show the winner with the median rate."
        )
    return [
        *paragraphs,
        f"The test is a two-sided paired t-test over the seeds at the {comparison.error_rate:.0%} "
        "level, with Bonferroni's correction over all optimizers and experiments, and on ranks if "
        "a seed failed or was far worse than the rest. No detectable difference does not mean "
        "equal: the interval shows how large a difference may have been missed.",
        coverage(comparison),
    ]


def coverage(comparison: Comparison) -> str:
    if comparison.format == 1:
        return (
            "The intervals cover the luck of the seed. They do not cover the luck of the tuning, "
            "another sample of test rows, or another task or budget."
        )
    return (
        "The intervals cover the luck of the seed and of the tuning. They do not cover another "
        "sample of test rows, or another task or budget."
    )


def about_intervals(comparison: Comparison) -> str:
    count = len(comparison.verdicts) * len(comparison.experiments)
    corrected = f", corrected for {count} comparisons" if count > 1 else ""
    return (
        f"A score has a 95% interval over {comparison.request.seeds} seeds. A difference is paired "
        f"by seed, and has a {1 - comparison.error_rate:.0%} interval{corrected}."
    )


def warnings(comparison: Comparison) -> list[str]:
    found = []
    if earlier := comparison.earlier_budgets:
        budgets = ", then ".join(f"{trials} trials on {seeds} seeds" for trials, seeds in earlier)
        bound = min(1.0, comparison.error_rate * (len(earlier) + 1))
        found.append(
            f"This comparison was extended: it had {budgets} before. Looking again raises the "
            f"chance that some look gave a false verdict, from {comparison.error_rate:.0%} to at "
            f"most {bound:.0%}."
        )
    folders: dict[str, list[str]] = {}
    for experiment in comparison.experiments:
        for optimizer in experiment.optimizers.values():
            for _, run in optimizer.runs():
                if run.code:
                    folders.setdefault(run.code, []).append(run.folder)
    if folders:
        listed = "; ".join(f"{code} in {name_trials(names)}" for code, names in folders.items())
        found.append(f"The results mix versions of the project's code: {listed}.")
    if changed := [name for name, versions in comparison.versions.items() if versions[1:]]:
        found.append(
            f"The code of {', '.join(changed)} changed between the runs, so the results mix "
            "versions. Start a new comparison, unless the change left training as it was."
        )
    return found
