"""The contract of an eval spec."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, field_validator

from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.spec import InputPath, Spec

if TYPE_CHECKING:
    import torchmetrics

    from pipeline.core.plugin.config import Config
    from pipeline.core.plugin.data import Schema

MetricEntry = str | dict[str, Any]
_SPLITS = ("train", "validation", "test")


def metric_key(entry: MetricEntry) -> str:
    """Returns the name under which an entry of `metrics` is reported."""
    if isinstance(entry, str):
        return entry.rpartition(".")[2]
    source = entry.get("name") or entry.get("_target_") or ""
    return str(entry.get("as") or metric_key(str(source)))


@dataclass(frozen=True)
class EvalContext:
    schema: Schema
    """The data's schema, which has the `task`, the `labels` and the number of `outputs`."""


class EvalSpec(Spec):
    """Says which rows to score, with which metrics, and how often."""

    kind: ClassVar[str] = "eval"

    split: Literal["train", "validation", "test"] | str | None = None
    """The split to score, unless `path` is set. With data=custom, it may be a set of your own."""
    path: InputPath | None = None
    """A file of labelled rows to score, in the training data's form."""
    metrics: list[MetricEntry] | None = None
    """Such as [f1,{name:accuracy,top_k:3}]. Null: the task's defaults. `loss` is always scored."""
    every_n_steps: int | None = Field(None, ge=1)
    """Score after every n updates. Null: at the end of each epoch."""
    sample_1_of_n: int = Field(1, ge=1)
    """Score only rows 0, n, 2n and so on."""
    export: bool = False
    """Also export the weights that were best on this spec."""

    @property
    def held_out(self) -> bool:
        """A held-out spec is scored once, on the kept weights, and selects nothing."""
        return self.split == "test"

    @property
    def own_set(self) -> str | None:
        """The name of the set to score, if it is one that only a user's own data has."""
        return self.split if self.path is None and self.split not in _SPLITS else None

    def build_metrics(self, context: EvalContext) -> dict[str, torchmetrics.Metric]:
        """Returns a plugin's own metrics by name. They are reported beside those in `metrics`.

        Each gets `update(predictions, targets)`: probabilities [rows, classes] with class indices,
        or values in the target's units. An `update` that takes `weights` gets the row weights too.
        """
        return {}

    @field_validator("metrics", mode="before")
    @classmethod
    def _accept_one_metric(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value

    @field_validator("metrics")
    @classmethod
    def _check_metrics(cls, entries: list[MetricEntry] | None) -> list[MetricEntry] | None:
        keys = [metric_key(entry) for entry in entries or ()]
        for key, entry in zip(keys, entries or (), strict=True):
            if not key or (isinstance(entry, dict) and ("name" in entry) == ("_target_" in entry)):
                raise ValueError("each metric needs a name or a _target_, as in {name:f1}")
            if key in ("rows", "loss") and entry != "loss":
                raise ValueError(f"the name '{key}' is taken; choose another with `as`")
            if keys.count(key) > 1:
                raise ValueError(f"two metrics are named '{key}'; rename one with `as`")
        return entries

    def check(self, config: Config) -> None:
        name = next((name for name, spec in config.eval.items() if spec is self), self.name)
        key = f"eval.{name}"
        # The name becomes part of file names, and the prefix of metric keys.
        if not re.fullmatch(r"\w[\w-]{0,99}", str(name)):
            raise UserError(f"{key}: name an eval spec with up to 100 letters, digits, _ and -.")
        if name == "train":
            raise UserError(
                f"{key}: train/loss is the running loss of training, so that name is taken. "
                "Choose another, or score the training rows with +eval=eval_on_train."
            )
        if self.split is None and self.path is None:
            raise UserError(f"{key} has no rows. Add +{key}.path=FILE or +{key}.split=validation.")
        if self.own_set and not isinstance(config.data, Custom):
            hint = suggest(self.own_set, _SPLITS)
            raise UserError(f"{key}.split: there is no split '{self.own_set}'. {hint}")
        for option in ("every_n_steps", "export"):
            if self.held_out and getattr(self, option):
                raise UserError(
                    f"{key}.{option}: the test set is scored once, on the kept weights, and "
                    f"selects nothing. Set eval.validation.{option} instead."
                )
