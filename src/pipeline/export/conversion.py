"""Runs the libraries' converters once each, quietly, and words their failures."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pipeline.errors import RunError
from pipeline.plugin.exporter import ExportContext

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

Value = TypeVar("Value")
_NOT_THE_USERS = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<")


def once(convert: Callable[[ExportContext], Value]) -> Callable[[ExportContext], Value]:
    """Shares a result, or a failure, among the formats of one export."""

    @functools.wraps(convert)
    def shared(context: ExportContext) -> Value:
        key = f"{convert.__module__}.{convert.__name__}"
        if key not in context.shared:
            try:
                context.shared[key] = convert(context)
            except RunError as error:
                context.shared[key] = error
        outcome: Value | RunError = context.shared[key]
        if isinstance(outcome, RunError):
            raise outcome
        return outcome

    return shared


def to_onnx(program: ExportedProgram, opset: int, **names: Any) -> ModelProto:
    """Without the converter's rewrites, which take `x + 1e-8` for `x + 0` and drop it."""
    import onnxscript.optimizer
    import torch

    converted = torch.onnx.export(
        program, opset_version=opset, dynamo=True, optimize=False, verbose=False, **names
    )
    assert converted is not None
    onnxscript.optimizer.inline(converted.model)
    onnxscript.optimizer.fold_constants(converted.model)
    onnxscript.optimizer.remove_unused_nodes(converted.model)
    model: ModelProto = converted.model_proto
    for holder in (model.graph, *model.graph.node):
        del holder.metadata_props[:]  # Paths and source lines of this machine.
    return model


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The converters warn, log and print whole graphs, none of which the user can act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    """Keeps the root cause and the user's own frames, out of pages of the converter's advice."""
    try:
        with quiet():
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        ours = str(Path(__file__).parents[1])
        frames = traceback.extract_tb(cause.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith((ours, *_NOT_THE_USERS))]
        summary = str(cause).strip().partition("\n")[0][:400]
        lines = [f"{what}: {type(cause).__name__}: {summary}\n", *traceback.format_list(own), fix]
        raise RunError("".join(lines)) from error
