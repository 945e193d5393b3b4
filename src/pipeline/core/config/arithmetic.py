"""The `${math:...}` resolver, which does arithmetic in a config and runs no code."""

import ast
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException, UnsupportedInterpolationType

from pipeline.core.config.references import map_text
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import is_within

NAME = "math"
LONGEST = 1000
"""The most characters in an expression."""
QUOTING_HINT = "An expression with parentheses needs quotes, as in ${math:'(1 + 2) * 3'}."
# An interpolated -2 arrives as text, and Python reads -2**2 as -4.
_SIGN_BEFORE_POWER = re.compile(r"(^|[-+*/%(,])\s*-\s*[\d.]+([eE][-+]?\d+)?\s*\*\*")


def _power(base: float, exponent: float) -> float:
    math.pow(base, exponent)  # This overflows at once where an exact power would take hours.
    return base**exponent  # type: ignore[no-any-return]


def _divide(first: float, second: float) -> float:
    is_whole = isinstance(first, int) and isinstance(second, int) and first % second == 0
    return first // second if is_whole else first / second


def _round(value: float, digits: int | None = None) -> float:
    math.pow(10, abs(digits or 0))  # Rounding an integer computes this power exactly.
    return round(value, digits)


_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS = {"abs": abs, "min": min, "max": max, "int": int, "float": float, "round": _round} | {
    name: getattr(math, name) for name in ("floor", "ceil", "sqrt", "exp", "log", "log2", "log10")
}
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.Call, ast.Load, *_OPERATORS)


def calculate(*arguments: Any) -> float:
    """Returns the value of an expression. OmegaConf adds the key's name to what this raises."""
    from simpleeval import InvalidExpression, SimpleEval

    text = ",".join(map(str, arguments)).strip()
    if len(text) > LONGEST:
        raise ValueError(f"a ${{math:...}} may have {LONGEST:,} characters at most.")
    try:
        value = SimpleEval(_OPERATORS, _FUNCTIONS, names={}).eval(text, _parse(text))
        if not math.isfinite(value):
            raise OverflowError
    except ZeroDivisionError:
        problem = "it divides by zero"
    except OverflowError:
        problem = "the result is too large"
    except (SyntaxError, RecursionError):
        problem = "it is not an expression"
    except (InvalidExpression, TypeError, ValueError) as error:
        problem = str(error).rstrip(".")
    else:
        return value  # type: ignore[no-any-return]
    raise ValueError(f"cannot compute '{text}': {problem}.")


def _parse(text: str) -> ast.expr:
    """Refuses all but numbers, operators and functions, since simpleeval also handles text."""
    tree = ast.parse(text, mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            if node.id not in _FUNCTIONS:
                raise ValueError(
                    f"'{node.id}' is not a number. Write a key as ${{KEY}}. "
                    f"The functions are {', '.join(_FUNCTIONS)}"
                )
        elif isinstance(node, ast.Constant):
            if type(node.value) not in (int, float):
                raise ValueError(f"{node.value!r} is not a number")
        elif not isinstance(node, _SYNTAX):
            raise ValueError("it takes numbers, + - * / // % ** and functions, and keys as ${KEY}")
    if _SIGN_BEFORE_POWER.search(text):
        raise ValueError("a minus before a power is ambiguous. Write (-a)**b or -(a**b)")
    return tree


def explain(error: OmegaConfBaseException) -> str:
    """Returns the key that could not be resolved, and why, without OmegaConf's preamble."""
    problem = re.sub(r"^(ValueError raised while resolving interpolation: )+", "", str(error))
    problem = problem.splitlines()[0]
    if isinstance(error, UnsupportedInterpolationType) and problem.endswith((" stage", " file")):
        problem = f"${{{problem.split()[-1]}:...}} works only in the words of a workflow's stage."
    return f"{error.full_key}: {problem}"


def with_results(settings: dict[str, Any], typed: Sequence[str]) -> dict[str, Any]:
    """Computes the expressions in a stored config's typed keys, which Hydra does not compose."""

    def computed(key: str, text: str) -> Any:
        if f"${{{NAME}:" not in text or not any(is_within(key, other) for other in typed):
            return text
        add_resolver()
        try:
            return OmegaConf.select(OmegaConf.create(settings), key)
        except GrammarParseError as error:
            raise UserError(f"{explain(error)}. {QUOTING_HINT}") from error
        except OmegaConfBaseException as error:
            raise UserError(explain(error)) from error

    return map_text(settings, computed)  # type: ignore[no-any-return]


def add_resolver() -> None:
    """Call it once the plugins are loaded, since a project may have a resolver of this name."""
    if not OmegaConf.has_resolver(NAME):
        OmegaConf.register_new_resolver(NAME, calculate)
