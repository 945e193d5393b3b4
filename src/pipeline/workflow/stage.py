"""One stage of a workflow, and the references in its words and arguments."""

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.core.config.references import fill, texts
from pipeline.core.errors import UserError
from pipeline.store.workflow import label_of

CALL = "call"
COMMANDS = ("train", "compare", "eval", "predict", "export", "promote")
# The path of a file may itself come from ${oc.env:NAME}.
_INSIDE = r"(?:[^{}]|\{[^{}]*\})*"
REFERENCE = re.compile(rf"\$\{{\s*(file|stage)\s*:\s*({_INSIDE}?)\s*\}}")
_VALUE = re.compile(rf"(?:\$\{{{_INSIDE}\}}|[^,\[\]{{}}():])+")
"""One plain value within an override, which may be a sweep, a list or a dict."""


@dataclass(frozen=True)
class Stage:
    name: str
    kind: str
    words: list[str] = field(default_factory=list)
    """The words of its command, or the dotted name of its function alone."""
    arguments: dict[str, Any] = field(default_factory=dict)
    branch: dict[str, str] = field(default_factory=dict)
    """The values of the swept overrides that reach it, by key."""
    branch_number: int | None = None
    after: dict[str, list[str]] = field(default_factory=dict)
    """For each stage that it refers to, the label on its branch. A promotion has every label."""

    @property
    def label(self) -> str:
        return label_of(self.name, self.branch)

    @property
    def folder_name(self) -> str:
        return self.name if self.branch_number is None else f"{self.name}.{self.branch_number}"

    def references(self, kind: str) -> list[str]:
        """Returns what its ${file:...} or its ${stage:...} references name."""
        written = texts([self.words, self.arguments]).values()
        found = (match for text in written for match in REFERENCE.finditer(text))
        return list(dict.fromkeys(match[2] for match in found if match[1] == kind))

    def files(self) -> list[str]:
        """Returns the paths that it declares, and refuses one that does not exist."""
        paths = [_file_path(written) for written in self.references("file")]
        for path in paths:
            if not (os.path.exists(path) or glob.glob(path, recursive=True)):  # noqa: PTH110, PTH207
                raise UserError(
                    f"There is no file '{path}'. A path starts at the project's folder."
                )
        return paths


def _file_path(written: str) -> str:
    return os.path.expanduser(fill("${file:...}", written, Path()))  # noqa: PTH111


def is_launcher(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra/launcher", "hydra.launcher."))


def with_paths(text: str, results: Mapping[str, str]) -> str:
    """Replaces each reference by its path. `results` has the path of each upstream stage."""

    def path(match: re.Match[str]) -> str:
        return _file_path(match[2]) if match[1] == "file" else results[match[2]]

    return REFERENCE.sub(path, text)


def override_with_paths(word: str, results: Mapping[str, str]) -> str:
    """Does the same in an override, where a path with a comma or a space must be quoted."""
    from pipeline.core.config.overrides import quote

    key, equals, value = word.partition("=")
    if not equals or "'" in REFERENCE.sub("", value) or '"' in value:
        return with_paths(word, results)

    def quoted(match: re.Match[str]) -> str:
        has_path = REFERENCE.search(match[0])
        return quote(with_paths(match[0].strip(), results)) if has_path else match[0]

    return f"{key}={_VALUE.sub(quoted, value)}"
