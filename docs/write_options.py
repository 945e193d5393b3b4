"""Writes options.md from the specs. `make reference` runs this, and a test holds the two equal."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from pipeline.core.config.choices import CHOICES
from pipeline.core.plugin.config import LIST_KINDS, TopLevelOptions
from pipeline.core.plugin.registry import BUILT_IN, KINDS, discover
from pipeline.core.plugin.spec import OptionHelp, options, summary

PAGE = Path(__file__).with_name("options.md")
HEAD = """# Options

Every config key, with its default. `make reference` writes this page from the specs, and
`pipeline plugins KIND=NAME` shows the same for any plugin, yours included."""


def table(rows: list[OptionHelp]) -> Iterator[str]:
    def cell(text: str) -> str:
        return text.replace("|", r"\|").replace("*", r"\*").replace("<", "&lt;")

    if rows:
        lines = [f"| `{row.key}` | `{row.default}` | {cell(row.help)} |" for row in rows]
        yield "\n".join(["| key | default | meaning |", "| --- | --- | --- |", *lines])


def choice(
    title: str, spec: type[BaseModel], rows: list[OptionHelp], note: str = ""
) -> Iterator[str]:
    yield f"### {title}\n\n{summary(spec)}{note}"
    yield from table(rows)


def group(kind: str) -> Iterator[str]:
    """Rows that every choice shares stand once, at the top."""
    components = discover().components[kind]
    prefix = f"{kind}.NAME." if kind in LIST_KINDS else f"{kind}."
    rows = {name: list(options(found.spec, prefix)) for name, found in components.items()}
    everything = [row for own in rows.values() for row in own]
    usual = [row for row in dict.fromkeys(everything) if _is_usual(row, everything, len(rows))]
    yield f"## {kind}"
    if usual:
        yield "Every choice has these keys. Its own table repeats those that differ."
    yield from table(usual)
    for name, found in components.items():
        note = "" if found.origin == BUILT_IN else " It is in this project's `plugins/` folder."
        own = [row for row in rows[name] if row not in usual]
        own = [row._replace(key=row.key.replace("NAME", name)) for row in own]
        yield from choice(f"{kind}={name}", found.spec, own, note)


def _is_usual(row: OptionHelp, everything: list[OptionHelp], choices: int) -> bool:
    has_key = sum(other.key == row.key for other in everything)
    return has_key == choices and everything.count(row) > choices / 2


def page() -> str:
    blocks = [HEAD, "## Top level", *table(list(options(TopLevelOptions)))]
    with contextlib.chdir(PAGE.parents[1]):
        blocks += [block for kind in KINDS for block in group(kind)]
    blocks.append("## Sweeps")
    for (name, chosen), (_, spec) in CHOICES.items():
        blocks += choice(
            f"{name}={chosen}", spec, list(options(spec, f"{name.replace('/', '.')}."))
        )
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
