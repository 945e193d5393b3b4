"""What the specs of all eight kinds share."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, field_validator

if TYPE_CHECKING:
    from pipeline.plugin.config import Config


def _locate(path: str, info: ValidationInfo) -> str:
    """Falls back to the folder that the run began in, so that a run opens from anywhere."""
    given = Path(path).expanduser()
    project = (info.context or {}).get("project")
    if project and not _exists(given) and _exists(project / given):
        return str(project / given)
    return str(given)


def _exists(path: Path) -> bool:
    return path.exists() or any(glob.iglob(str(path)))  # noqa: PTH207


InputPath = Annotated[str, AfterValidator(_locate)]


class Options(BaseModel):
    """A group of config keys. The string under each field is its help text."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        protected_namespaces=(),
        # Most commands use a few of the specs, and start sooner without the rest.
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bool_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        # Pydantic would read `lr=true` as 1.0.
        if isinstance(value, bool) and info.field_name:
            allowed = str(cls.model_fields[info.field_name].annotation)
            if not any(word in allowed for word in ("bool", "Any", "True", "False")):
                raise ValueError("true and false are not valid here")
        return value


class Spec(Options):
    """The options of one component, and the way to build it."""

    kind: ClassVar[str]
    implies: ClassVar[dict[str, str]] = {}
    """Other groups' defaults when this spec is chosen, such as {"model": "linear"}. A kind may
    imply those before it in: model, scheduler, optimizer, data, trainer."""

    equivalents: ClassVar[dict[str, str]] = {}
    """For a key that people type from habit and this spec lacks, what to use in its place."""

    name: str = ""

    def check(self, config: Config) -> None:
        """Raises UserError if the rest of the config does not fit. Runs before any heavy import."""

    def suggest(self, config: Config) -> dict[str, Any]:
        """Defaults for other components that depend on this one's options, by key, such as
        {"scheduler": "linear", "optimizer.lr": 1e-4}. What the user has picked stays."""
        return {}
