"""The commands for plugin authors: `plugins`, `new` and `check`."""

import shutil
import textwrap
from collections.abc import Sequence

from pipeline.cli import command_parser
from pipeline.cli.scaffold import write_plugin
from pipeline.core.console import say
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import LIST_KINDS
from pipeline.core.plugin.registry import BUILT_IN, KINDS, Component, discover
from pipeline.core.plugin.spec import options, summary


def plugins_command(argv: list[str]) -> None:
    parser = command_parser("plugins", "  pipeline plugins\n  pipeline plugins optimizer=sgd")
    parser.add_argument("which", nargs="?", default="", metavar="KIND[=NAME]")
    kind, _, name = parser.parse_args(argv).which.partition("=")
    if kind and kind not in KINDS:
        raise UserError(f"There is no kind of plugin '{kind}'. {suggest(kind, KINDS)}")
    registry = discover()
    if name:
        component = registry.find(kind, name)
        say(f"{kind}={name}: {_describe(component)}\n")
        prefix = f"{kind}.{name}." if kind in LIST_KINDS else f"{kind}."
        _show([(f"{o.key}={o.default}", o.help) for o in options(component.spec, prefix)])
        return
    for shown in [kind] if kind else KINDS:
        say(shown)
        _show([(name, _describe(found)) for name, found in registry.components[shown].items()])
    if registry.failures:
        say("did not load")
        _show(list(registry.failures.items()))


def _describe(component: Component) -> str:
    origin = "" if component.origin == BUILT_IN else f" [{component.origin}]"
    return f"{summary(component.spec)}{origin}".strip()


def _show(rows: Sequence[tuple[str, str]]) -> None:
    """Prints two columns by hand, because importing rich would slow the command."""
    indent = max([13, *(len(left) for left, _ in rows)]) + 4
    width = max(shutil.get_terminal_size((200, 0)).columns, indent + 30)
    for left, right in rows:
        lines = textwrap.wrap(right, width - indent, break_on_hyphens=False)
        say((f"  {left}".ljust(indent) + f"\n{' ' * indent}".join(lines)).rstrip())


def new_command(argv: list[str]) -> None:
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
    if kind == "modifier":
        commands.append(f"pipeline compare adamw adamw+{name}")
    say("\n".join(f"Wrote {file}" for file in files))
    say("\nIt works as it is. Make it your own, and then:")
    say("\n".join(f"  {command}" for command in commands))


CHECK_EXAMPLES = """\
  pipeline check optimizer=mine
  pipeline check optimizer=custom optimizer._target_=torch.optim.RMSprop
  pipeline check model=mine data=table data.path=rows.csv data.target=label"""


def check_command(argv: list[str]) -> int:
    parser = command_parser("check", CHECK_EXAMPLES)
    parser.add_argument("plugin", metavar="KIND=NAME")
    parser.add_argument(
        "overrides", metavar="OVERRIDES", nargs="*", help="its options, or the data to try it on"
    )
    arguments = parser.parse_args(argv)

    from pipeline.testing import check

    report = check(arguments.plugin, arguments.overrides)
    say(str(report))
    return 1 if report.failures else 0
