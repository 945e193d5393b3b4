"""Reads the names under which a user's module logs its metrics."""

import re
from collections.abc import Mapping
from typing import Literal

_STAGE_PREFIX = re.compile(r"^(val|valid|validation|test|train)[_/-]")
_FALLS = "loss|err|error|mse|mae|nll|perplexity|ppl"
_RISES = "acc|accuracy|f1|auc|auroc|precision|recall|r2|iou|dice|score"
# A whole word, then the start or the end of one, as in rmse. Never its middle, as in referral.
_PLACES = ("(?<![a-z])({0})(?![a-z])", "(?<![a-z])({0})|({0})(?![a-z])")


def guess_direction(name: str) -> Literal["min", "max"] | None:
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name).lower()
    for place in _PLACES:
        if re.search(place.format(_FALLS), words):
            return "min"
        if re.search(place.format(_RISES), words):
            return "max"
    return None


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
