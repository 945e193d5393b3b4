"""Refuses those of torch's losses that do not fit a task. Some would run, and teach nothing."""

import functools
import inspect

from pipeline.core.errors import UserError
from pipeline.core.plugin.task import Criterion

# By the name of the class or the function, in lower case and without `_` and `loss`.
ONE_CLASS = ("crossentropy", "nll", "multimargin", "kldiv")
LOGITS = ("bcewithlogits", "binarycrossentropywithlogits", "multilabelsoftmargin")
PROBABILITIES = ("bce", "binarycrossentropy")
COUNTS = ("poissonnll",)
AMOUNTS = ("mse", "l1", "huber", "smoothl1")


def refuse_loss(criterion: Criterion, unfit: tuple[str, ...], task: str, example: str) -> None:
    function = criterion.func if isinstance(criterion, functools.partial) else criterion
    source = function if inspect.isfunction(function) else type(function)
    name = source.__name__
    if source.__module__.startswith("torch.") and _plain(name) in unfit:
        raise UserError(
            f"model.loss: {name} does not fit {task}. "
            f"Leave model.loss out, or choose one such as torch.nn.{example}."
        )


def _plain(name: str) -> str:
    return name.lower().replace("_", "").removesuffix("loss")
