"""Writes CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER_OR_SIGN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?%?|[=+\-@]")


def as_spreadsheet_text(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER_OR_SIGN.fullmatch(text) else text


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns CSV with a column for each key of any row. Lists and dicts are written as JSON."""

    def cell(value: object) -> object:
        if isinstance(value, list | tuple | dict):
            return json.dumps(value, ensure_ascii=False)
        return as_spreadsheet_text(value) if isinstance(value, str) else value

    columns = list({key: None for row in rows for key in row})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([map(cell, columns), *([cell(row.get(k)) for k in columns] for row in rows)])
    return text.getvalue()
