"""`pipeline check`."""

from pipeline.cli.arguments import command_parser
from pipeline.core.console import say

EXAMPLES = """\
  pipeline check optimizer=mine
  pipeline check optimizer=custom optimizer._target_=torch.optim.RMSprop
  pipeline check model=mine data=table data.path=rows.csv data.target=label"""


def main(argv: list[str]) -> int:
    parser = command_parser("check", EXAMPLES)
    parser.add_argument("plugin", metavar="KIND=NAME")
    parser.add_argument(
        "overrides", metavar="OVERRIDES", nargs="*", help="its options, or the data to try it on"
    )
    arguments = parser.parse_args(argv)

    from pipeline.testing import check

    report = check(arguments.plugin, arguments.overrides)
    say(str(report))
    return 1 if report.failures else 0
