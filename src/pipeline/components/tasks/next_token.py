"""The next token at each position of a row."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline.components.tasks.classification import Classification
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import TOKENIZER_FILE
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.task import Criterion, Direction, Task, to_double

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


class NextToken(Classification):
    """The next token at each position of a row."""

    output_meaning = "one logit per position and token"
    has_classes = False
    plot = None  # type: ignore[assignment]

    @property
    def _has_tokenizer(self) -> bool:
        return TOKENIZER_FILE in self.schema.files

    @classmethod
    def claim(cls, values: NDArray[Any]) -> int:
        return 0

    @classmethod
    def fit(cls, values: NDArray[Any]) -> dict[str, Any]:
        raise UserError("data.task=next_token has no targets to read. Choose data=text instead.")

    def example_targets(self, rows: int) -> Tensor:
        return super().example_targets(rows * self.schema.input_shape[0]).view(rows, -1)

    def loss_inputs(
        self, criterion: Criterion, outputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        return outputs.flatten(0, 1), targets.flatten()

    def output_shape(self, targets: Tensor) -> tuple[int, ...]:
        return *targets.shape, self.schema.outputs

    @property
    def directions(self) -> Mapping[str, Direction]:
        if self._has_tokenizer:
            return {"perplexity": "min", "accuracy": "max"}
        return {"bits_per_byte": "min", "accuracy": "max", "perplexity": "min"}

    @property
    def default_metrics(self) -> list[str]:
        return list(self.directions)[:2]

    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        import torch

        correct = to_double(outputs.argmax(-1) == targets)
        nats = self.default_loss()(outputs.flatten(0, -2), targets.flatten(), reduction="none")
        return torch.stack([correct, to_double(nats).view_as(correct)], dim=2).mean(1)

    def scores(self, means: Tensor) -> dict[str, float]:
        accuracy, nats = means
        return {
            "accuracy": float(accuracy),
            "bits_per_byte": float(nats) / math.log(2),
            "perplexity": float(nats.exp()),
        }

    def fits(self, outputs: Tensor) -> bool:
        # With a tokenizer, an export gives only the logits after each row's end.
        return outputs.ndim == 3 or (self._has_tokenizer and outputs.ndim == 2)

    def answer(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"prediction": outputs.argmax(-1), "logits": outputs}

    @property
    def text_labels(self) -> tuple[str, ...]:
        from pipeline.core.tokenizer import load_tokenizer

        if not self._has_tokenizer:
            return ()
        return load_tokenizer(self.schema.files[TOKENIZER_FILE]).vocabulary

    @property
    def answer_columns(self) -> dict[str, list[str]]:
        return {}

    def row_answers(self, answers: dict[str, Tensor], lengths: Tensor | None) -> dict[str, Tensor]:
        """Returns the likeliest token after the end of each row."""
        import torch

        last = answers["logits"]
        if last.ndim == 3:
            last = last[torch.arange(last.shape[0]), -1 if lengths is None else lengths - 1]
        probability, token = last.softmax(1).max(1)
        return {"prediction": token, "probability": probability, "logits": last}


@hookimpl
def pipeline_components() -> dict[str, type[Task]]:
    return {"next_token": NextToken}
