from contextlib import suppress
from pathlib import Path

from pipeline.data.forms import form_of
from pipeline.plugin.schema import Schema


def expected_rows(path: Path, schema: Schema) -> int | None:
    with suppress(OSError, ValueError):
        return form_of(schema).count_rows(path)
    return None
