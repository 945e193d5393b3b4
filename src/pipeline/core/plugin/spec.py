"""The base classes of all specs, and the help text that `pipeline plugins` reads from them."""

from __future__ import annotations

import ast
import glob
import inspect
import itertools
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, field_validator
from pydantic_core import to_jsonable_python

if TYPE_CHECKING:
    from pipeline.core.plugin.config import Config


def _locate(path: str, info: ValidationInfo) -> str:
    """Looks for a path here, and then in the run's project, so that a run opens from anywhere."""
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
        # Most commands use only a few specs, and start sooner if the rest are not built.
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
    """Advice for keys that people type from habit but that this spec lacks."""

    ignores_budget: ClassVar[bool] = False
    """Set it if what the plugin builds never reads the trainer's limits, resumes exactly, and
    writes no file in the run's folder. A sweep's budgets then share steps. It is not inherited."""

    name: str = ""

    def check(self, config: Config) -> None:
        """Raises UserError if the rest of the config does not fit. Runs before any heavy import."""

    def suggest(self, config: Config) -> dict[str, Any]:
        """Returns defaults for other components that depend on this one's options, such as
        {"scheduler": "linear", "optimizer.lr": 1e-4}. They never replace what the user set."""
        return {}


class OptionHelp(NamedTuple):
    key: str
    default: str
    help: str


def summary(spec: type) -> str:
    """Returns the first paragraph of the docstring, on one line."""
    return " ".join(inspect.cleandoc(spec.__doc__ or "").partition("\n\n")[0].split())


def options(model: type[BaseModel], prefix: str = "") -> Iterator[OptionHelp]:
    """Yields the class's own options, and then those that it inherits."""
    help_texts: dict[str, str] = {}
    for base in model.__mro__[: model.__mro__.index(BaseModel)]:
        for name, text in _field_docstrings(base):
            help_texts[name] = help_texts.get(name) or text
    for name in dict.fromkeys([*help_texts, *model.model_fields]):
        field = model.model_fields.get(name)
        if name == "name" or field is None:
            continue
        key = f"{prefix}{field.alias or name}"
        default = field.get_default(call_default_factory=True)
        if isinstance(default, BaseModel):
            yield from options(type(default), f"{key}.")
        else:
            shown = "required" if field.is_required() else _as_typed(default)
            yield OptionHelp(key, shown, field.description or help_texts.get(name, ""))


def _as_typed(value: object) -> str:
    plain = json.dumps(to_jsonable_python(value), separators=(",", ":"))
    return plain.replace('"', "")


def _field_docstrings(model: type) -> Iterator[tuple[str, str]]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(model)))
    except (OSError, TypeError):  # A class from a notebook has no source.
        return
    body = next(node for node in tree.body if isinstance(node, ast.ClassDef)).body
    for field, below in itertools.zip_longest(body, body[1:]):
        match field, below:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield name, " ".join(text.split())
            case ast.AnnAssign(ast.Name(name)), _:
                yield name, ""
