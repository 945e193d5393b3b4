"""Reads the help text out of specs, for `pipeline plugins` and the option reference."""

import ast
import inspect
import itertools
import json
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import BaseModel
from pydantic_core import to_jsonable_python


class Option(NamedTuple):
    key: str
    default: str
    help: str


def summary(spec: type) -> str:
    """The first paragraph of the docstring, on one line."""
    return " ".join(inspect.cleandoc(spec.__doc__ or "").partition("\n\n")[0].split())


def options(model: type[BaseModel], prefix: str = "") -> Iterator[Option]:
    """The class's own options first, then those it inherits."""
    help_texts: dict[str, str] = {}
    for base in model.__mro__[: model.__mro__.index(BaseModel)]:
        for name, text in _field_docstrings(base):
            help_texts[name] = help_texts.get(name) or text
    for name in dict.fromkeys([*help_texts, *model.model_fields]):
        if name == "name" or (field := model.model_fields.get(name)) is None:
            continue
        key = f"{prefix}{field.alias or name}"
        default = field.get_default(call_default_factory=True)
        if isinstance(default, BaseModel):
            yield from options(type(default), f"{key}.")
        else:
            shown = "required" if field.is_required() else _as_typed(default)
            yield Option(key, shown, field.description or help_texts.get(name, ""))


def _as_typed(value: object) -> str:
    plain = json.dumps(to_jsonable_python(value), separators=(",", ":"))
    return plain.replace('"', "")


def _field_docstrings(model: type) -> Iterator[tuple[str, str]]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(model)))
    except (OSError, TypeError):  # Defined where there is no source, such as a notebook.
        return
    body = next(node for node in tree.body if isinstance(node, ast.ClassDef)).body
    for field, below in itertools.zip_longest(body, body[1:]):
        match field, below:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield name, " ".join(text.split())
            case ast.AnnAssign(ast.Name(name)), _:
                yield name, ""
