"""Reads Hydra's sweep expressions as a grid, or as a space to search."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from pipeline.core.config.overrides import parse_override, quote_plain_text
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import LIST_KINDS, flatten

MAX_TRIALS = 100_000
SAMPLED_VALUES = 16
SIGNIFICANT_DIGITS = 4


def read_arguments(
    params: Mapping[str, Any] | None, arguments: Sequence[str], loader: ConfigLoader | None = None
) -> list[Override]:
    """Parses `hydra.sweeper.params` and then the command line. A key's last value wins."""
    texts = [f"{key}={_expression(value)}" for key, value in flatten(dict(params or {})).items()]
    texts = [quote_plain_text(text) for text in [*texts, *arguments]]
    latest = {}
    for text in texts:
        override = parse_override(text)
        if text.partition("=")[2].startswith("glob("):  # A glob needs the loader's groups.
            override = OverridesParser.create(loader).parse_overrides([text])[0]
        # Both of `+monitor=a +monitor=b` are kept, since each adds an entry to a list.
        adds_entry = override.is_add() and override.key_or_group in LIST_KINDS
        latest[text if adds_entry else override.get_key_element()] = override
    return list(latest.values())


def _expression(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_expression, value))}]"
    return "null" if value is None else str(value)


def grid(overrides: Sequence[Override]) -> list[list[str]]:
    """Returns every combination of the values, in Hydra's order."""
    axes = [choices(override) for override in overrides]
    check_size(math.prod(map(len, axes)))
    return [list(point) for point in itertools.product(*axes)]


def check_size(count: int) -> None:
    if count > MAX_TRIALS:
        raise UserError(
            f"This grid has {count:,} points or more, and the limit is {MAX_TRIALS:,}. "
            "Use fewer values, or sample it with hydra/sweeper=search."
        )


def sample(points: Sequence[Sequence[str]]) -> list[int]:
    """Returns the indices of a few points that cover each key's values, or a spread of them."""
    first_with: dict[str, dict[str, int]] = {}
    for index, point in enumerate(points):
        for text in point:
            first_with.setdefault(text.partition("=")[0], {}).setdefault(text, index)
    chosen = {0} if points else set()
    for indices in (list(values.values()) for values in first_with.values()):
        chosen |= {*indices[:: math.ceil(len(indices) / SAMPLED_VALUES)], indices[-1]}
    return sorted(chosen)


def choices(override: Override) -> list[str]:
    """Returns one override for each of a sweep's values."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if override.is_interval_sweep():
        raise UserError(
            f"'{override.input_line}' has no end of values, so a grid cannot cover it. "
            "Add hydra/sweeper=search, or list the values."
        )
    _check_range(override)
    values = itertools.islice(override.sweep_string_iterator(), MAX_TRIALS + 1)
    if texts := [f"{override.get_key_element()}={value}" for value in values]:
        return texts
    raise UserError(f"'{override.input_line}' has no values. A range leaves out its end.")


def _check_range(override: Override) -> None:
    sweep = override.value()
    if isinstance(sweep, RangeSweep) and sweep.step == 0:
        raise UserError(f"'{override.input_line}': the step must not be 0.")


@dataclass(frozen=True)
class Choice:
    key: str
    options: list[str]

    def at(self, fraction: float) -> str:
        return self.options[int(fraction * len(self.options))]


@dataclass(frozen=True)
class Span:
    """Numbers from `low` to `high`, both included."""

    key: str
    low: float
    high: float
    step: float | None
    log: bool

    @property
    def is_whole(self) -> bool:
        return all(isinstance(number, int) for number in (self.low, self.high, self.step))

    def at(self, fraction: float) -> str:
        # With steps, each end gets as wide a share as the values between.
        margin = (self.step or 0) / 2
        low, high = self.low - margin, self.high + margin
        value = low * (high / low) ** fraction if self.log else low + (high - low) * fraction
        return self.override(value)

    def override(self, value: float) -> str:
        """Returns the override for a value, rounded so that it reads well in names and commands."""
        if self.step:
            value = round(self.low + round((value - self.low) / self.step) * self.step, 12)
        elif self.high > self.low:
            narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
            value = float(f"{value:.{SIGNIFICANT_DIGITS + int(math.log10(narrowness))}g}")
        return f"{self.key}={min(max(value, self.low), self.high)}"


def dimension(override: Override) -> Choice | Span:
    key, sweep = override.get_key_element(), override.value()
    step: Any
    if isinstance(sweep, IntervalSweep):
        assert sweep.start is not None and sweep.end is not None  # noqa: PT018
        low, high = sweep.start, sweep.end
        step = 1 if isinstance(low, int) and isinstance(high, int) else None
    elif isinstance(sweep, RangeSweep):
        assert sweep.start is not None and sweep.stop is not None  # noqa: PT018
        _check_range(override)
        count = math.ceil(round((sweep.stop - sweep.start) / sweep.step, 9))
        if count < 1:
            raise UserError(f"'{override.input_line}' has no values. A range leaves out its end.")
        low, high = sorted([sweep.start, round(sweep.start + (count - 1) * sweep.step, 12)])
        step = abs(sweep.step)
    else:
        return Choice(key, list(dict.fromkeys(choices(override))))
    span = Span(key, low, high, step, "log" in sweep.tags)
    if not (math.isfinite(high - low) and low <= high):
        raise UserError(f"'{override.input_line}': give two finite ends, the lower one first.")
    if span.log and low <= 0:
        raise UserError(f"'{override.input_line}': a log scale needs ends above 0.")
    if span.log and step and not (span.is_whole and step == 1):
        raise UserError(f"'{override.input_line}': a log scale takes no step. Use interval().")
    return span


def sobol(dimensions: Sequence[Choice | Span], count: int, seed: int) -> list[list[str]]:
    """Returns points of a scrambled Sobol sequence. A larger count only adds points at the end."""
    from scipy.stats import qmc

    if not dimensions:
        return [[] for _ in range(count)]
    rows = qmc.Sobol(len(dimensions), seed=seed).random_base2((count - 1).bit_length())[:count]
    return [[d.at(float(u)) for d, u in zip(dimensions, row, strict=True)] for row in rows]
