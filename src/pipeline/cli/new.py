"""`pipeline new`."""

from pipeline.cli.arguments import command_parser
from pipeline.cli.scaffold import write_plugin
from pipeline.core.console import say
from pipeline.core.plugin.config import LIST_KINDS
from pipeline.core.plugin.registry import KINDS


def main(argv: list[str]) -> None:
    examples = "  pipeline new optimizer mine\n  pipeline new model wide --package"
    parser = command_parser("new", examples)
    parser.add_argument("kind", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("name", metavar="NAME", help="what KIND=NAME will choose")
    parser.add_argument(
        "--package", action="store_true", help="an installable package with a test, not one file"
    )
    arguments = parser.parse_args(argv)
    kind, name = arguments.kind, arguments.name
    files = write_plugin(kind, name, package=arguments.package)
    commands = [f"pip install -e {files[0].parent}"] if arguments.package else []
    commands.append(f"pipeline check {kind}={name}")
    commands.append(f"pipeline train {'+' if kind in LIST_KINDS else ''}{kind}={name}")
    if kind == "optimizer":
        commands.append(f"pipeline compare adamw {name}")
    say("\n".join(f"Wrote {file}" for file in files))
    say("\nIt works as it is. Make it your own, and then:")
    say("\n".join(f"  {command}" for command in commands))
