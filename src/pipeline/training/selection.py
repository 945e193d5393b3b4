"""Keeps the weights that were best on the objective, and on each spec that exports."""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, Literal

import torch

from pipeline.errors import UserError, suggest
from pipeline.evaluation.evaluator import Evaluator
from pipeline.plugin.config import TRAINING_LOSS, Config
from pipeline.plugin.monitor import EvalReport
from pipeline.record.folder import RunFolder
from pipeline.record.tensors import write_weights
from pipeline.training.ranks import map_tensors, whole

Weights = Mapping[str, torch.Tensor]


def direction_of(
    key: str, config: Config, evaluators: Mapping[str, Evaluator]
) -> Literal["min", "max"]:
    spec, _, metric = key.partition("/")
    if key == config.objective and config.direction:
        return config.direction
    if key == TRAINING_LOSS:
        return "min"
    if spec not in evaluators:
        raise UserError(f"'{key}' is never computed, because '{spec}' has no rows.")
    return config.origin.directions.get(key) or evaluators[spec].direction(metric)


def further_exports(config: Config) -> list[str]:
    """The specs, other than the objective's, whose best weights are exported."""
    own = config.objective.partition("/")[0]
    return [name for name, spec in config.eval.items() if spec.export and name != own]


def copy_weights(weights: Weights) -> Weights:
    return {name: value.detach().to("cpu", copy=True) for name, value in whole(weights).items()}


def detached_from(model: torch.nn.Module, state: Any) -> Any:
    """Nested state in which the model's own tensors are copies. Each is copied once."""
    tensors = chain(model.parameters(), model.buffers())
    # A sharded tensor has no storage to share; gathering it has made a copy.
    own = {t.untyped_storage().data_ptr() for t in tensors if type(t.data) is torch.Tensor}
    copies: dict[Any, torch.Tensor] = {}

    def detach(value: torch.Tensor) -> torch.Tensor:
        if value.is_sparse or value.untyped_storage().data_ptr() not in own:
            return value
        view = (value.data_ptr(), value.shape, value.stride())
        return copies[view] if view in copies else copies.setdefault(view, value.detach().clone())

    return map_tensors(detach, state)


class Selection:
    def __init__(self, config: Config, evaluators: Mapping[str, Evaluator]) -> None:
        self.best: dict[str, dict[str, Any]] = {}
        """By spec: the step, its epoch, the value and the weights."""
        self.spec, _, self._metric = config.objective.partition("/")
        self._sign = 1 if direction_of(config.objective, config, evaluators) == "min" else -1
        self._others = [name for name in further_exports(config) if name in evaluators]
        self._written: dict[str, tuple[int, float] | None] = {}

    def consider(self, report: EvalReport, copy: Callable[[], Weights]) -> None:
        if report.spec != self.spec and report.spec not in self._others:
            return
        if self._metric in report.metrics:
            value = self._sign * report.metrics[self._metric]
        elif report.spec == self.spec:
            hint = suggest(self._metric, report.metrics, f"{self.spec}/")
            raise UserError(
                f"objective: '{self.spec}' has no metric '{self._metric}'. {hint} "
                f"With objective={TRAINING_LOSS} the last weights are kept."
            )
        else:
            value = report.metrics.get("loss", math.nan)
        if not math.isnan(value) and value < self.best.get(report.spec, {}).get("value", math.inf):
            self.best.pop(report.spec, None)  # So that two copies are never held at once.
            self.best[report.spec] = {
                "step": report.step,
                "epoch": report.epoch,
                "value": value,
                "weights": copy(),
            }

    def best_objective(self) -> float | None:
        best = self.best.get(self.spec)
        return None if best is None else float(self._sign * best["value"])

    def is_missing_one(self) -> bool:
        """Whether a spec has no best weights yet, so that the latest must stand in."""
        return any(name not in self.best for name in [self.spec, *self._others])

    def without_stored(self, best: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """For the last checkpoint, which need not hold the weights that lie beside it."""
        slim = dict(best)
        for name, entry in best.items():
            if name in self.best and self.best[name]["step"] == entry["step"]:
                slim[name] = entry | {"weights": None, "spec": None if name == self.spec else name}
        return slim

    def write(self, folder: RunFolder, others: Weights) -> None:
        """`others` fills in what the best weights lack: the frozen ones, or all."""
        for name in [self.spec, *self._others]:
            best = self.best.get(name)
            if not best or self._written.get(name) != (best["step"], best["value"]):
                weights = {**others, **(best["weights"] if best else {})}
                write_weights(folder.weights_file(None if name == self.spec else name), weights)
            self._written[name] = (best["step"], best["value"]) if best else None
