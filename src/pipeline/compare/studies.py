"""The tables, charts and sentences that span experiments: speed-ups, costs and scaling."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from rich.filesize import decimal

from pipeline.compare.record import MIN_BUDGETS, Comparison, Experiment, Interval, Ratio, Speedup
from pipeline.compare.request import BUDGETS
from pipeline.compare.tuning import RATE
from pipeline.core.charts.kinds import Chart, Line
from pipeline.report.page import Block, Cell, Charts, Paragraph, Section, Table

Band = tuple[float, float, float]
"""A value, and the two ends of the band around it."""
CAPTIONS = {
    "speed-ups": "What the baseline needs for the same score, divided by what the optimizer needs, "
    "with an interval over the seeds. Beyond the measured budgets there is only a bound.",
    "cost of a step": "A time includes the batch and the gradient. The state is what the optimizer "
    "keeps between steps, without the weights and their gradients.",
}


def sections(comparison: Comparison) -> list[Section]:
    speed: list[Block] = [Paragraph(sentence) for sentence in sentences(comparison)]
    for name, table in named_tables(comparison).items():
        speed += [table, Paragraph(CAPTIONS[name], "caption")]
    charts = score_charts(comparison)
    if charts:
        speed += [Charts(charts), Paragraph("Bands are 95% intervals over the seeds.", "caption")]
    scaling = scaling_charts(comparison)
    caption = (
        "Each experiment was tuned by itself. A rate is the geometric mean of the seeds' winners, "
        "and its band spans them. A gap's band is the interval of its verdict."
    )
    blocks: list[Block] = [Charts(scaling), Paragraph(caption, "caption")] if scaling else []
    return [Section("Speed-up", speed), Section("Scaling", blocks)]


def named_tables(comparison: Comparison) -> dict[str, Table]:
    found = {"speed-ups": _speedup_table(comparison), "cost of a step": _cost_table(comparison)}
    return {name: table for name, table in found.items() if table.rows}


def _speedup_table(comparison: Comparison) -> Table:
    colours = {label: n for n, label in enumerate([comparison.baseline, *comparison.verdicts])}
    rows: list[list[object]] = []
    for study in comparison.studies:
        for label, found in study.speedups.items():
            names = [
                study.name,
                Cell(label, colour=colours[label]),
                comparison.judged_against(label),
            ]
            rows.append([*names, "all", format_ratio(found), format_ratio(found.time)])
            rows += [
                ["", "", "", f"{at.steps:,}", format_ratio(at), format_ratio(at.time)]
                for at in found.budgets
            ]
    return Table(["study", "optimizer", "against", "its steps", "in steps", "in time"], rows)


def format_ratio(found: Ratio | None) -> str:
    if found is None:
        return "not timed"
    if found.low and found.high:
        ends = f"{found.low:.2f} to {found.high:.2f}"
    elif found.low:
        ends = f"at least {found.low:.2f}"
    else:
        ends = f"at most {found.high:.2f}" if found.high else "unbounded"
    return ends if found.ratio is None else f"{found.ratio:.2f} ({ends})"


def _cost_table(comparison: Comparison) -> Table:
    rows: dict[tuple[str, str], list[object]] = {}
    for experiment in comparison.experiments:
        name = experiment.study or experiment.name
        for colour, (label, optimizer) in enumerate(experiment.optimizers.items()):
            pace, row = optimizer.pace, [name, Cell(label, colour=colour)]
            if pace and pace.seconds_per_step is not None:
                time = f"{1000 * pace.seconds_per_step:,.2f} ms"
                if pace.rounds:
                    low, high = (f"{1000 * end(pace.rounds):,.2f}" for end in (min, max))
                    time += f" ({low} to {high}) on {pace.device}"
                else:
                    time += ", in its runs and with their evaluations"
                size = "" if pace.state_bytes is None else decimal(pace.state_bytes)
                rows[name, label] = [*row, time, size]
            elif optimizer.why_untimed:
                rows[name, label] = [*row, f"not timed: {optimizer.why_untimed}", ""]
    return Table(["experiment", "optimizer", "time per step", "state"], list(rows.values()))


def sentences(comparison: Comparison) -> list[str]:
    """Returns each speed-up as a sentence, or says why there is none."""
    if not any(experiment.study for experiment in comparison.experiments):
        return ["This comparison was stored by a release that measured no speed-ups."]
    if not comparison.studies:
        return [
            f"A speed-up takes {MIN_BUDGETS} budgets or more and a rate that decays, as with "
            "scheduler=wsd trainer.max_steps=100,200,400."
        ]
    found = []
    for label in comparison.verdicts:
        base = comparison.judged_against(label)
        for study in comparison.studies:
            if label in study.problems:
                found.append(f"{label} has no speed-up on {study.name}: {study.problems[label]}.")
                continue
            found.append(_sentence(f"on {study.name}", label, base, study.speedups[label]))
            if label in study.left_out:
                found.append(f"That leaves budgets out: {study.left_out[label]}.")
        count = sum(label in study.speedups for study in comparison.studies)
        if count > 1 and label in comparison.speedups:
            place = f"over all {count} studies"
            found.append(_sentence(place, label, base, comparison.speedups[label]))
    return found


def _sentence(place: str, label: str, base: str, speedup: Speedup) -> str:
    time = f", and in time {format_ratio(speedup.time)}" if speedup.time else ""
    return f"Speed-up of {label} over {base} {place}: in steps {format_ratio(speedup)}{time}."


def method(comparison: Comparison) -> list[str]:
    """Describes the speed-up and the timing, in paragraphs that a paper could quote."""
    paragraphs = []
    if any(study.speedups for study in comparison.studies):
        paragraphs.append(
            "A speed-up is the steps that the baseline needs for the same test score, divided by "
            "the optimizer's. Each budget had its own tuning and its own decay. Scores were "
            "interpolated between the budgets by a monotone cubic in the logarithm of the steps, "
            "and never extrapolated: beyond the budgets there is only a bound. The speed-up over "
            "all budgets is the factor that levels the two curves where they overlap. Its "
            f"{1 - comparison.error_rate:.0%} interval holds the factors that a paired t-test over "
            "the seeds does not reject, widened by an allowance for the error of the "
            "interpolation. It is not corrected for the number of speed-ups. Over several "
            "studies, the speed-up and its ends are geometric means."
        )
    paces = (s.pace for e in comparison.experiments for s in e.optimizers.values())
    rounds = max((len(pace.rounds) for pace in paces if pace), default=0)
    if rounds:
        paragraphs.append(
            f"The time per step is the median of {rounds} short rounds in which each optimizer "
            "trained alone, with no evaluations. It includes the batch and the gradient. An "
            "interval in time also spans the fastest and the slowest round."
        )
    return paragraphs


def score_charts(comparison: Comparison) -> list[Chart]:
    """Returns each study's chart of the score against the budget."""
    by_name = {experiment.name: experiment for experiment in comparison.experiments}
    charts = []
    for study in comparison.studies:
        experiments = [by_name[name] for name in study.experiments if by_name[name].steps]
        steps = [experiment.steps for experiment in experiments]
        lines = []
        for colour, label in enumerate([comparison.baseline, *comparison.verdicts]):
            scores = [experiment.optimizers[label].test for experiment in experiments]
            lines += _line(label, colour, steps, list(map(_band, scores)))
        if lines:
            title, metric = f"{study.name}: the score against the budget", experiments[0].metric
            charts.append(Chart(title, "steps", lines, y_label=metric, x_values=steps))
    return charts


def scaling_charts(comparison: Comparison) -> list[Chart]:
    """Returns the best rate and the gap against each swept key, with the other keys held fixed.

    A key other than the budget is shown at the largest budget.
    """
    groups: dict[tuple[str, str], list[Experiment]] = {}
    for experiment in comparison.experiments:
        peers = [other for other in comparison.experiments if other.recipe == experiment.recipe]
        budget = _budget(experiment)
        is_largest = all(_budget(other) <= budget for other in peers)
        for key in experiment.swept:
            if key in BUDGETS or is_largest:
                held = [f"{k}={value}" for k, value in experiment.swept.items() if k != key]
                name = ", ".join(filter(None, [experiment.recipe, *held])) or "all"
                groups.setdefault((key, name), []).append(experiment)
    # The budget's charts come last.
    ordered = sorted(groups.items(), key=lambda item: item[0][0] in BUDGETS)
    return [chart for (key, name), group in ordered for chart in _against(key, name, group)]


def _budget(experiment: Experiment) -> list[float]:
    values = [value for key, value in experiment.swept.items() if key in BUDGETS]
    return [value if isinstance(value, int | float) else 0 for value in values]


def _against(key: str, name: str, experiments: Sequence[Experiment]) -> list[Chart]:
    if len(experiments) < 2:
        return []
    values = [experiment.swept[key] for experiment in experiments]
    is_number = all(type(value) in (int, float) for value in values)
    places = values if is_number else range(len(values))
    first, rates, gaps = experiments[0], [], []
    for colour, label in enumerate(first.optimizers):
        rates += _line(label, colour, places, [_best_rate(e, label) for e in experiments])
        tests = [experiment.optimizers[label].against_first for experiment in experiments]
        bands = [_band(judged.difference) if judged else None for judged in tests]
        gaps += _line(f"{label} minus {first.against(label)}", colour, places, bands)
    if len({experiment.metric for experiment in experiments}) > 1:
        gaps = []  # Gaps in different metrics have no common axis.
    rate_chart = Chart(
        f"{name}: the best rate against {key}",
        key,
        rates,
        y_label=RATE,
        categories=() if is_number else list(map(str, values)),
        x_values=sorted(places),
        y_is_rate=True,
    )
    gap_chart = replace(
        rate_chart,
        title=f"{name}: the gap against {key}",
        lines=gaps,
        y_label=f"gap in {first.metric}",
        level=0,
        y_is_rate=False,
    )
    return [chart for chart in (rate_chart, gap_chart) if chart.lines]


def _best_rate(experiment: Experiment, label: str) -> Band | None:
    optimizer = experiment.optimizers[label]
    rates = [run.settings.get(RATE) for run in optimizer.seeds if not run.failure]
    positive = [rate for rate in rates if isinstance(rate, int | float) and rate > 0]
    if optimizer.problem or optimizer.trials_per_seed < 2 or not positive:
        return None
    return statistics.geometric_mean(positive), min(positive), max(positive)


def _band(interval: Interval | None) -> Band | None:
    return (interval.mean, interval.low, interval.high) if interval else None


def _line(
    label: str, colour: int, places: Sequence[float], bands: Sequence[Band | None]
) -> list[Line]:
    """Returns the line through the values that are known, in a list that is empty if none is."""
    known = sorted((x, *band) for x, band in zip(places, bands, strict=True) if band)
    points = [(x, value) for x, value, _, _ in known]
    return [Line(label, points, colour, [(x, lo, hi) for x, _, lo, hi in known])] if known else []
