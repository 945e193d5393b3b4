"""A page as plain data. The template escapes it, so whatever users named stays text."""

import functools
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pipeline.core.charts.kinds import Chart, colour_of
from pipeline.core.console import format_value, short_path
from pipeline.core.credentials import hide_credentials
from pipeline.core.errors import UserError
from pipeline.core.files import write_text

if TYPE_CHECKING:
    import jinja2

REPORT_FILE = "report.html"
Tone = Literal["", "good", "bad", "plain", "warning"]


@dataclass(frozen=True)
class Cell:
    text: str
    tone: Tone = ""
    """Shows the text as a badge."""
    colour: int | None = None
    """Puts a series' colour before the text."""
    interval: tuple[float, float] | None = None
    """Shows a bar between two ends, each from -1 to 1, around a zero line."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    header: Sequence[str | Cell]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: Literal["plain", "caption", "warning", "code"] = "plain"


@dataclass(frozen=True)
class Charts:
    charts: Sequence[Chart]


@dataclass(frozen=True)
class Picture:
    caption: str
    png_base64: str


@dataclass(frozen=True)
class Box:
    lines: Sequence[str]
    """A title, and up to two lines below it."""
    column: int
    row: int
    tone: Tone = ""


@dataclass(frozen=True)
class Graph:
    boxes: Sequence[Box]
    arrows: Sequence[tuple[Box, Box]]
    """Each leads to a box further right."""


Block = Table | Paragraph | Charts | Picture | Graph


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    """A section without blocks is left out."""
    is_folded: bool = False
    is_detail: bool = False
    """Details and folded sections are left out in a notebook."""


@dataclass(frozen=True)
class Page:
    kind: str
    title: str
    facts: Mapping[str, object] = field(default_factory=dict)
    sections: Sequence[Section] = ()


def status_cell(status: str) -> Cell:
    tones: dict[str, Tone] = {"finished": "good", "failed": "bad", "pruned": "plain"}
    return Cell(status, tones.get(status, "warning"))


def as_command(words: Sequence[str]) -> str:
    """Joins words for a shell, like `shlex.join`, but keeps Hydra's single quotes readable."""

    def quoted(word: str) -> str:
        is_safe_in_double_quotes = not re.search(r'["$`!\\]', word)
        return f'"{word}"' if "'" in word and is_safe_in_double_quotes else shlex.quote(word)

    return " ".join(map(quoted, words))


def write_page(page: Page, file: Path) -> None:
    html = _templates().get_template("page.html").render(page=page)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, html)
    except OSError as error:
        raise UserError(
            f"Cannot write {short_path(file)}: {error.strerror}. Name another file with -o."
        ) from error


def as_fragment(page: Page) -> str:
    """Returns the main sections as HTML whose styles affect nothing else in a notebook."""
    sections = [s for s in page.sections if not (s.is_folded or s.is_detail)]
    return _templates().get_template("fragment.html").render(page=replace(page, sections=sections))


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"as_svg": _as_svg, "colour": colour_of, "cell": _as_cell}
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment


def _as_svg(chart: Chart) -> str:
    from pipeline.core.charts.draw import as_svg

    return as_svg(chart)


def _as_cell(value: object) -> Cell:
    return value if isinstance(value, Cell) else Cell(hide_credentials(format_value(value)))
