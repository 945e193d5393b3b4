"""Reads a suite: a named set of workloads, from the project's suites/ or from ours."""

from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.config.overrides import quote_plain_text
from pipeline.console import short_path
from pipeline.errors import UserError, suggest

FOLDERS = (Path(__file__).with_name("suites"), Path("suites"))
SHAPE = "A suite is `workloads: {NAME: [KEY=VALUE, ...]}`, with an optional list `shared`."


class Suite(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    shared: list[str] = []
    """Overrides for every workload. A workload's own come after them, and the command's last."""
    workloads: dict[str, list[str]] = Field(min_length=1)


def read_suite(name: str) -> dict[str, list[str]]:
    """Each workload's overrides. `name` may also be a file's path."""
    files = {file.stem: file for folder in FOLDERS for file in sorted(folder.glob("*.y*ml"))}
    file = files.get(name, Path(name).expanduser())
    if not file.is_file():
        raise UserError(f"--suite: there is no '{name}' in suites/. {suggest(name, files)}")
    try:
        suite = Suite.model_validate(yaml.safe_load(file.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"--suite: cannot read {short_path(file)}: {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ": ".join([short_path(file), *map(str, first["loc"])])
        raise UserError(f"{place}: {first['msg']}. {SHAPE}") from error
    return {
        workload: [quote_plain_text(text) for text in (*suite.shared, *overrides)]
        for workload, overrides in suite.workloads.items()
    }
