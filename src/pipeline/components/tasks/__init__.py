"""Finds the task that a schema names, or that some targets call for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn, cast

from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.registry import discover
from pipeline.core.plugin.task import Task

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from pipeline.core.plugin.data import Schema

MOST_CLASSES = 10_000
TARGET_FIELDS = ("task", "outputs", "target_names", "labels", "target_mean", "target_scale")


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
    """The target fields of a Schema, from the training rows' targets."""
    return {"task": task, **task_type(task).fit(values)}


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise UserError("These batches are not (input, target), so only a LightningModule reads them.")


class NoTask(Task):
    """Stands in where only a user's LightningModule knows what the batches mean."""

    fit = encode = example_targets = metric_inputs = answer = _refuse

    def default_loss(self) -> Any:
        return _refuse

    def fits(self, outputs: Tensor) -> bool:
        return False
