"""Finds the task that a schema names or that targets call for, and checks that a loss fits it."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any, NoReturn, cast

from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.registry import discover
from pipeline.core.plugin.task import Criterion, Task

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from pipeline.core.plugin.data import Schema

MOST_CLASSES = 10_000
TARGET_FIELDS = ("task", "outputs", "target_names", "labels", "target_mean", "target_scale")
# Torch's losses by what they compare, named in lower case and without `_` and `loss`.
LOSSES = {
    "classes": ("crossentropy", "nll", "multimargin", "kldiv"),
    "logits": ("bcewithlogits", "binarycrossentropywithlogits", "multilabelsoftmargin"),
    "probabilities": ("bce", "binarycrossentropy"),
    "counts": ("poissonnll",),
    "amounts": ("mse", "l1", "huber", "smoothl1"),
}


def task_type(name: str) -> type[Task]:
    return cast(type[Task], discover().find(Task.kind, name).spec)


def task_of(schema: Schema) -> Task:
    return NoTask(schema) if schema.task is None else task_type(schema.task)(schema)


def infer_task(values: NDArray[Any], asked: str | None) -> str:
    names = list(discover().components[Task.kind])
    if asked and asked not in names:
        raise UserError(f"data.task: there is no '{asked}'. {suggest(asked, names)}")
    return asked or max(names, key=lambda name: task_type(name).claim(values))


def fit_targets(values: NDArray[Any], task: str) -> dict[str, Any]:
    """Returns the target fields of a Schema, fitted on the training rows' targets."""
    return {"task": task, **task_type(task).fit(values)}


def check_loss(criterion: Criterion, kind: str, task: str, example: str) -> None:
    """Refuses a torch loss that LOSSES lists under another kind. It may run, but teach nothing."""
    unfit = [name for other, names in LOSSES.items() if other != kind for name in names]
    function = criterion.func if isinstance(criterion, functools.partial) else criterion
    source = function if inspect.isfunction(function) else type(function)
    name = source.__name__
    plain_name = name.lower().replace("_", "").removesuffix("loss")
    if source.__module__.startswith("torch.") and plain_name in unfit:
        raise UserError(
            f"model.loss: {name} does not fit {task}. "
            f"Leave model.loss out, or choose one such as torch.nn.{example}."
        )


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise UserError("These batches are not (input, target), so only a LightningModule reads them.")


class NoTask(Task):
    """The task of batches whose meaning only a user's LightningModule knows."""

    fit = encode = example_targets = metric_inputs = answer = _refuse

    def default_loss(self) -> Any:
        return _refuse

    def fits(self, outputs: Tensor) -> bool:
        return False
