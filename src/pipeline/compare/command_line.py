"""The arguments of `pipeline compare`, which `pipeline.compare_optimizers` takes too."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pipeline.compare.record import ComparisonRequest
from pipeline.core.errors import UserError

DEFAULT_TRIALS, MAX_TRIALS = 6, 1000
DEFAULT_SEEDS, MAX_SEEDS = 5, 1000


def parse_arguments(
    parser: argparse.ArgumentParser, words: Sequence[str]
) -> tuple[ComparisonRequest, Path | None]:
    """Returns what to compare, and the output folder if one was named."""
    parser.add_argument(
        "words",
        nargs="*",
        metavar="OPTIMIZER",
        help="a plugin, a preset, a class's import path or LABEL:NAME; each is judged against "
        "the first, but BASE+MODIFIER against BASE if that is entered. Overrides are as for "
        "`train`; NAME.KEY=... is for one optimizer, and a sweep replaces its search space. A "
        "sweep of another key makes experiments, and three budgets give a speed-up",
    )
    parser.add_argument("--suite", metavar="NAME", help="`quick`, or a file in suites/")
    parser.add_argument(
        "--trials",
        type=int,
        default=DEFAULT_TRIALS,
        metavar="N",
        help="tuning trials for each optimizer on each seed (default: %(default)s)",
    )
    parser.add_argument(
        "--seeds",
        type=int,
        default=DEFAULT_SEEDS,
        metavar="K",
        help="seeds, each with a tuning of its own (default: %(default)s)",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: under runs/")
    parser.add_argument("--config-dir", metavar="DIR", help="look for presets here before conf/")
    arguments = parser.parse_intermixed_args(words)
    check_budget(arguments.trials, arguments.seeds)
    from pipeline.compare.request import read_suite
    from pipeline.core.config.overrides import override_key, quote_plain_text

    overrides = [word for word in arguments.words if "=" in word or word.startswith("~")]
    request = ComparisonRequest(
        suite_sets_optimizers=True,
        optimizers=[word for word in arguments.words if word not in overrides],
        # Hydra cannot read a key such as sgd+cautious.lr, so it is quoted once its label is off.
        overrides=[t if "+" in override_key(t) else quote_plain_text(t) for t in overrides],
        trials=arguments.trials,
        seeds=arguments.seeds,
        config_dir=arguments.config_dir,
        suite=arguments.suite,
        workloads={} if arguments.suite is None else read_suite(arguments.suite),
    )
    return request, arguments.output


def check_budget(trials: int, seeds: int) -> None:
    if not 1 <= trials <= MAX_TRIALS:
        raise UserError(f"--trials: give a number from 1 to {MAX_TRIALS}.")
    if not 2 <= seeds <= MAX_SEEDS:
        raise UserError(
            f"--seeds: give a number from 2 to {MAX_SEEDS}. One seed cannot show what luck does."
        )
