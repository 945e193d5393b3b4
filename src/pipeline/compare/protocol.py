"""The protocol in words, for the report and the terminal."""

from pipeline.compare.points import RANGE_DECADES
from pipeline.compare.record import Comparison
from pipeline.compare.tuning import MAX_MOVES, SCAN_LIMIT, SCAN_MARGIN, SCAN_STEP
from pipeline.record.sweep import name_trials


def method(comparison: Comparison) -> list[str]:
    """Paragraphs that a paper could quote."""
    request = comparison.request
    standings = [s for experiment in comparison.experiments for s in experiment.optimizers.values()]
    seeds = ", ".join(map(str, dict.fromkeys(run.seed for s in standings for run in s.seeds)))
    paragraphs = [
        "Each optimizer started from its own defaults, and had the same steps, with early stopping "
        "off. A seed gives every optimizer the same initial weights and batch order."
    ]
    if any(standing.is_range_found for standing in standings):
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
        for standing in experiment.optimizers.values():
            for _, run in standing.runs():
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
