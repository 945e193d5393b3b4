"""The plugin under test, with the config around it."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.config.compose import Composer
from pipeline.errors import UserError
from pipeline.plugin.config import LIST_KINDS
from pipeline.plugin.spec import Spec


class Subject:
    def __init__(
        self, composer: Composer, kind: str, name: str, overrides: Sequence[str], scratch: Path
    ) -> None:
        self.composer, self.overrides, self.scratch = composer, list(overrides), scratch
        self.kind, self.name = kind, name
        self.config = composer.config(overrides)
        self.key = f"{kind}.{name}" if kind in LIST_KINDS else kind
        specs = dict(self.config.specs())
        if self.key not in specs:
            raise UserError(f"{kind}={name} is a preset of other entries. Check each by its name.")
        self.spec: Spec = specs[self.key]
