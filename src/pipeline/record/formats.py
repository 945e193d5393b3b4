"""Reads the JSON records, each of which says which format it has."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from pipeline.console import short_path
from pipeline.errors import UserError

Record = TypeVar("Record", bound=BaseModel)


def require_known_format(file: Path, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(
            f"{short_path(file)} has format {found}, and this release reads up to format "
            f"{newest}. Upgrade experiment-pipeline."
        )


def read_record(file: Path, model: type[Record], kind: str) -> Record:
    try:
        fields = json.loads(file.read_bytes())
        require_known_format(file, fields["format"], model.model_fields["format"].default)
        return model.model_validate(fields)
    except FileNotFoundError:
        folder = short_path(file.parent)
        raise UserError(f"{folder} is not a {kind}: it has no {file.name}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{short_path(file)} is damaged: {error}") from error
