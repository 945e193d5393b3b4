"""`pipeline compare`."""

from pathlib import Path

from pipeline.cli.arguments import command_parser
from pipeline.errors import UserError

DEFAULT_TRIALS, MAX_TRIALS = 9, 1000
DEFAULT_SEEDS, MAX_SEEDS = 5, 1000
EXAMPLES = """\
  pipeline compare adamw sgd
  pipeline compare adamw mine torch.optim.RMSprop experiment=mnist1d,text
  pipeline compare adamw sgd 'sgd.lr=tag(log,interval(0.01,3))' sgd.momentum=0.8,0.9,0.95
  pipeline compare sgd plain:sgd plain.momentum=0

It takes optimizers x experiments x (trials + seeds) runs."""


def main(argv: list[str]) -> None:
    parser = command_parser("compare", EXAMPLES)
    parser.usage = "%(prog)s OPTIMIZER... [OVERRIDES] [--trials N] [--seeds K] [-o DIR]"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="OPTIMIZER",
        help="a plugin, a preset, a class's import path or LABEL:NAME; each is judged against "
        "the first. Overrides are as for `train`; NAME.KEY=... is for one optimizer, and a sweep "
        "replaces its search space",
    )
    parser.add_argument(
        "--trials",
        type=int,
        default=DEFAULT_TRIALS,
        metavar="N",
        help="tuning trials for each optimizer (default: %(default)s)",
    )
    parser.add_argument(
        "--seeds",
        type=int,
        default=DEFAULT_SEEDS,
        metavar="K",
        help="fresh seeds for each winner (default: %(default)s)",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: under runs/")
    parser.add_argument("--config-dir", metavar="DIR", help="look for presets here before conf/")
    arguments = parser.parse_intermixed_args(argv)
    if not 1 <= arguments.trials <= MAX_TRIALS:
        raise UserError(f"--trials: give a number from 1 to {MAX_TRIALS}.")
    if not 2 <= arguments.seeds <= MAX_SEEDS:
        raise UserError(
            f"--seeds: give a number from 2 to {MAX_SEEDS}. One seed cannot show what luck does."
        )
    from pipeline.compare.record import Request
    from pipeline.compare.start import start_comparison
    from pipeline.config.overrides import quote_plain_text

    overrides = [word for word in arguments.words if "=" in word or word.startswith("~")]
    request = Request(
        optimizers=[word for word in arguments.words if word not in overrides],
        overrides=[quote_plain_text(text) for text in overrides],
        trials=arguments.trials,
        seeds=arguments.seeds,
        config_dir=arguments.config_dir,
    )
    start_comparison(request, arguments.output)
