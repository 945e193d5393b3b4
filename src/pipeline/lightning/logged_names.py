"""Reads the names under which a user's module logs its metrics."""

import math
import re
from collections.abc import Mapping
from typing import Literal, TypeVar

Value = TypeVar("Value")
_STAGE_PREFIX = re.compile(r"^(val|valid|validation|test|train)[_/-]")
_LOADER_SUFFIX = re.compile(r"/dataloader_idx_\d+$")
_FALLING = (
    *("loss", "nll", "cross_entropy", "log_loss", "perplexity", "ppl", "bits_per_byte"),
    *("error", "err", "error_rate", "wer", "cer", "mse", "rmse", "mae", "mape", "smape"),
)
_RISING = (
    *("acc", "accuracy", "balanced_accuracy", "acc1", "acc5", "top1_acc", "top5_acc"),
    *("f1", "f1_score", "precision", "recall", "auc", "auroc", "roc_auc", "average_precision"),
    *("r2", "r2_score", "iou", "miou", "jaccard", "dice", "psnr", "ssim", "bleu", "exact_match"),
)


def known_direction(name: str) -> Literal["min", "max"] | None:
    """Which way a metric improves, if its whole name is a common one. Case does not count."""
    bare = _LOADER_SUFFIX.sub("", name.lower())
    return "min" if bare in _FALLING else "max" if bare in _RISING else None


def stage_and_name(logged: str) -> tuple[str | None, str]:
    """Splits a name such as val_acc into `val` and `acc`."""
    prefix = _STAGE_PREFIX.match(logged)
    return (prefix[1], logged[prefix.end() :]) if prefix else (None, logged)


def is_loss(returned: float, logged: Mapping[str, float], *, trusts_unknown: bool) -> bool:
    """Whether the number that a validation step returns may be minimised as its loss.

    A step may return a metric instead, which shows when it also logs that number. Unless the name
    is a known one, only `trusts_unknown` then makes it the loss.
    """
    directions = {
        known_direction(stage_and_name(name)[1])
        for name, value in logged.items()
        if math.isclose(returned, value, rel_tol=1e-6)
    }
    if "max" in directions:
        return False
    return not directions or "min" in directions or trusts_unknown


def without_stage(
    logged: Mapping[str, Value], is_test: bool, taken: Mapping[str, float]
) -> dict[str, Value]:
    """Where two would get one name, the running stage's wins, and the other keeps its prefix.

    A training value also gives way to `taken`.
    """

    def rank(name: str) -> int:
        if not (found := _STAGE_PREFIX.match(name)):
            return 1
        return 3 if found[1] == "train" else 0 if (found[1] == "test") == is_test else 2

    named: dict[str, Value] = {}
    for name in sorted(logged, key=rank):
        short = _STAGE_PREFIX.sub("", name)
        is_taken = short in named or (rank(name) == 3 and short in taken)
        named.setdefault(name if is_taken else short, logged[name])
    return named
