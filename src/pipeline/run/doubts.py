"""Signs that a user's own code makes a run's final scores or its predictions wrong."""

import math
from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from pipeline.console import format_value
from pipeline.models.check import trial_mode
from pipeline.plugin.custom import Custom
from pipeline.plugin.data import Plan
from pipeline.run.parts import RunParts

# Wide enough for another precision, and for most random draws in an evaluation.
RELATIVE_GAP = 0.05
ABSOLUTE_GAP = 1e-3
PROBED_ROWS = 64
FEWEST_OUTPUTS = 16


def doubts(
    parts: RunParts, model: nn.Module, in_training: float | None, at_end: float | None
) -> Iterator[str]:
    """`in_training` and `at_end` are the objective's values for the kept weights."""
    if isinstance(parts.config.data, Custom):
        yield from parts.data.splits["train"].warnings
    if not isinstance(parts.config.model, Custom):
        return
    if in_training is not None and at_end is not None and _differ(in_training, at_end):
        yield (
            f"the kept weights had a {parts.config.objective} of {format_value(in_training)} in "
            f"training, and {format_value(at_end)} in a fresh model. Unless evaluation is random, "
            "the final scores and the exports are wrong. Keep all that `forward` needs in "
            "parameters and buffers, and swap in averaged weights by a callback."
        )
    if parts.data.schema.task in ("classification", "multilabel") and _is_squashed(parts, model):
        yield (
            "the model's outputs all lie between 0 and 1, but the usual metrics, `predict` and the "
            "exports read them as logits. If `forward` ends in a sigmoid or a softmax, remove it."
        )


def _differ(first: float, second: float) -> bool:
    return not math.isclose(first, second, rel_tol=RELATIVE_GAP, abs_tol=ABSOLUTE_GAP)


def _is_squashed(parts: RunParts, model: nn.Module) -> bool:
    # A LightningModule's forward may have another purpose.
    with suppress(Exception), trial_mode(model):
        batch = next(parts.data.splits["train"].batches(Plan(PROBED_ROWS)))
        outputs = model(batch.inputs.to(next(model.parameters()).device))
        return bool(outputs.numel() >= FEWEST_OUTPUTS and outputs.min() >= 0 < outputs.max() <= 1)
    return False
