"""`pipeline plugins`."""

import shutil
import textwrap
from collections.abc import Sequence

from pipeline.cli.arguments import command_parser
from pipeline.core.console import say
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import LIST_KINDS
from pipeline.core.plugin.registry import BUILT_IN, KINDS, Component, discover
from pipeline.core.plugin.spec import options, summary


def main(argv: list[str]) -> None:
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
    """Two columns, without the time that rich takes to import."""
    indent = max([13, *(len(left) for left, _ in rows)]) + 4
    width = max(shutil.get_terminal_size((200, 0)).columns, indent + 30)
    for left, right in rows:
        lines = textwrap.wrap(right, width - indent, break_on_hyphens=False)
        say((f"  {left}".ljust(indent) + f"\n{' ' * indent}".join(lines)).rstrip())
