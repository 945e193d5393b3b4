"""Reads the names under which a user's module logs its metrics."""

import re
from collections.abc import Mapping
from typing import Literal

_STAGE_PREFIX = re.compile(r"^(val|valid|validation|test|train)[_/-]")
# A short key counts only at the start or the end of a word, unlike the err in referral.
_AT_EDGE = "(?<![a-z])({0})|({0})(?![a-z])"
_FALLS = re.compile(r"(?<!\bg)loss|error|mse|mae|nll|perplexity|" + _AT_EDGE.format("err|ppl"))
_RISES = re.compile(
    "accura|f1|auroc|precision|recall|r2|dice|jaccard|score|" + _AT_EDGE.format("acc|auc|iou")
)


def guess_direction(name: str) -> Literal["min", "max"] | None:
    """What falls prevails, as in dice_loss. A gloss is no loss."""
    words = name.lower().replace("_", " ")
    return "min" if _FALLS.search(words) else "max" if _RISES.search(words) else None


def without_stage(
    logged: Mapping[str, float], is_test: bool, taken: Mapping[str, float]
) -> dict[str, float]:
    """Where two would get one name, the running stage's wins, and the other keeps its prefix.

    A training value also gives way to `taken`.
    """

    def rank(name: str) -> int:
        if not (found := _STAGE_PREFIX.match(name)):
            return 1
        return 3 if found[1] == "train" else 0 if (found[1] == "test") == is_test else 2

    named: dict[str, float] = {}
    for name in sorted(logged, key=rank):
        short = _STAGE_PREFIX.sub("", name)
        is_taken = short in named or (rank(name) == 3 and short in taken)
        named.setdefault(name if is_taken else short, logged[name])
    return named
