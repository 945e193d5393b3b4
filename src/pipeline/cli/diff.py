"""`pipeline diff`"""

from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.core.console import say


def main(argv: list[str]) -> None:
    parser = command_parser("diff", "  pipeline diff baseline latest")
    parser.add_argument("runs", nargs=2, metavar="RUN", help=RUN_HELP)
    arguments = parser.parse_args(argv)

    from pipeline.store.history.diff import format_diff
    from pipeline.store.locate import find_run

    say("\n".join(format_diff(*map(find_run, arguments.runs))))
