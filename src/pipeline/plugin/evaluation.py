"""The contract of an eval spec."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import Field

from pipeline.plugin.spec import InputPath, Spec


class EvalSpec(Spec):
    """Says which rows to score, with which metrics, and how often."""

    kind: ClassVar[str] = "eval"

    split: str | None = None
    """`train`, `validation` or `test`: the split to score, unless `path` is set."""
    path: InputPath | None = None
    """A file of labelled rows to score, in the training data's form."""
    metrics: list[str | dict[str, Any]] | None = None
    """Metrics from torchmetrics, by name. Null: those usual for the task. `loss` is always on."""
    every_n_steps: int | None = Field(None, ge=1)
    """Null: at the end of each epoch."""
    sample_1_of_n: int = Field(1, ge=1)
    """Keeps rows 0, n, 2n and so on."""
    export: bool = False
    """Also export the weights that were best on this spec."""

    @property
    def held_out(self) -> bool:
        """A held-out spec is scored once, on the kept weights, and selects nothing."""
        return self.split == "test"
