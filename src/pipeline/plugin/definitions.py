"""Tells live functions and classes apart by their bytecode, where no file can be trusted to."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any


def matches_source(members: Mapping[str, Any], file: str, content: bytes) -> bool:
    """Whether a module's functions and methods are the ones that this source defines."""
    try:
        module = compile(content, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    defined = {_describe(code) for code in _with_nested(module)}
    live = [function.__code__ for member in members.values() for function in _functions(member)]
    return all(_describe(code) in defined for code in live if code.co_filename == file)


def definition_digest(definition: object) -> str:
    """Covers a notebook's class or function, and those of the notebook that it refers to."""
    descriptions: set[str] = set()
    waiting, seen = [definition], set()
    while waiting:
        current = waiting.pop()
        is_own = isinstance(current, type | FunctionType) and current.__module__ == "__main__"
        if not is_own or id(current) in seen:
            continue
        seen.add(id(current))
        if isinstance(current, type):
            waiting += [*current.__bases__, *_functions(current)]
        elif isinstance(current, FunctionType):
            names = [name for code in _with_nested(current.__code__) for name in code.co_names]
            used = [current.__globals__.get(name) for name in names]
            values = [*used, *(current.__defaults__ or ())]
            constants = [value for value in values if type(value) in (bool, int, float, str)]
            descriptions.add(f"{_describe(current.__code__)} {constants}")
            waiting += used
    return hashlib.sha256(repr(sorted(descriptions)).encode()).hexdigest()


def _functions(member: object) -> Iterator[FunctionType]:
    """The function itself, or a class's methods, without their decorators."""
    candidates: list[Any] = [*vars(member).values()] if issubclass(type(member), type) else [member]
    for candidate in candidates:
        if type(candidate) in (FunctionType, staticmethod, classmethod):
            function = inspect.unwrap(candidate)
            if isinstance(function, FunctionType):
                yield function


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _describe(value: object) -> str:
    """What the code does, without its file or its line numbers."""
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [_describe(c) for c in value.co_consts]))
    if isinstance(value, frozenset):  # Its order differs between processes.
        return repr(sorted(map(repr, value)))
    return repr(value)
