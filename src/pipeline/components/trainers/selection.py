"""Keeps the weights that were best on the objective, and on each spec that exports."""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, Literal

import torch

from pipeline.components.evaluation.evaluator import Evaluator
from pipeline.components.trainers.ranks import map_tensors, whole
from pipeline.core.console import warn
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import DEFAULT_OBJECTIVE, TRAINING_LOSS, Config
from pipeline.core.plugin.monitor import EvalReport
from pipeline.store.checkpoints import write_state
from pipeline.store.folder import RunFolder
from pipeline.store.tensors import write_weights

Weights = Mapping[str, torch.Tensor]
State = dict[str, Any]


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
    """Returns the eval specs, besides the objective's, whose best weights are exported."""
    own = config.objective.partition("/")[0]
    return [name for name, spec in config.eval.items() if spec.export and name != own]


def copy_weights(weights: Weights) -> Weights:
    return {name: value.detach().to("cpu", copy=True) for name, value in whole(weights).items()}


def are_same_weights(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(first[name].cpu().nan_to_num(), second[name].cpu().nan_to_num())
        for name in first
    )


def detached_from(model: torch.nn.Module, state: Any) -> Any:
    """Returns nested `state` with the model's own tensors copied. Tied tensors stay tied."""
    tensors = chain(model.parameters(), model.buffers())
    # A sharded tensor has no storage to share; gathering it has made a copy.
    dense = [t for t in tensors if type(t.data) is torch.Tensor and t.layout == torch.strided]
    own = {tensor.untyped_storage().data_ptr() for tensor in dense}
    copies: dict[Any, torch.Tensor] = {}

    def detach(value: torch.Tensor) -> torch.Tensor:
        if value.layout != torch.strided or value.untyped_storage().data_ptr() not in own:
            return value
        view = (value.data_ptr(), value.shape, value.stride())
        return copies[view] if view in copies else copies.setdefault(view, value.detach().clone())

    return map_tensors(detach, state)


class Selection:
    def __init__(self, config: Config, evaluators: Mapping[str, Evaluator]) -> None:
        self.best: dict[str, dict[str, Any]] = {}
        """By spec: the step, its epoch, the value, the weights and any further state."""
        self.has_no_objective = False
        """Whether the model does not report the default objective, so the last weights are kept."""
        self._is_default = config.objective == DEFAULT_OBJECTIVE and not config.picked("objective")
        self.spec, _, self._metric = config.objective.partition("/")
        self._sign = 1 if direction_of(config.objective, config, evaluators) == "min" else -1
        self._others = [name for name in further_exports(config) if name in evaluators]
        self._written: dict[str, tuple[int, float] | None] = {}

    def consider(self, report: EvalReport, copy: Callable[[], Weights]) -> None:
        if report.spec != self.spec and report.spec not in self._others:
            return
        if self._metric in report.metrics:
            value = self._sign * report.metrics[self._metric]
        elif report.spec == self.spec and self._is_default:
            if not self.has_no_objective:
                warn(
                    f"{self.spec} reports no loss, so the last weights are kept. To keep the best "
                    f"by a metric that it logs, add objective={self.spec}/NAME."
                )
            self.has_no_objective = True
            return
        elif report.spec == self.spec:
            hint = suggest(self._metric, report.metrics, f"{self.spec}/")
            raise UserError(
                f"objective: '{self.spec}' has no metric '{self._metric}'. {hint} "
                f"With objective={TRAINING_LOSS} the last weights are kept."
            )
        else:
            value = report.metrics.get("loss", math.nan)
        if not math.isnan(value) and value < self.best.get(report.spec, {}).get("value", math.inf):
            self.best.pop(report.spec, None)  # Frees the old copy before the new one is made.
            self.best[report.spec] = {
                "step": report.step,
                "epoch": report.epoch,
                "value": value,
                "weights": copy(),
            }

    def complete(self, step: int, make: Callable[[], tuple[Weights, State]]) -> None:
        waiting = [e for e in self.best.values() if e["step"] == step and "state" not in e]
        if waiting:
            weights, state = make()
            for entry in waiting:
                entry.update(weights=weights, state=state)

    def best_objective(self) -> float | None:
        best = self.best.get(self.spec)
        return None if best is None else float(self._sign * best["value"])

    def is_missing_one(self) -> bool:
        """Returns whether a spec has no best weights yet, so that the latest are kept for it."""
        return any(name not in self.best for name in [self.spec, *self._others])

    def without_stored(self, best: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Returns `best` without the weights that are also in files, for the last checkpoint."""
        slim = dict(best)
        for name, entry in best.items():
            if name in self.best and self.best[name]["step"] == entry["step"]:
                slim[name] = entry | {"weights": None, "spec": None if name == self.spec else name}
        return slim

    def write(self, folder: RunFolder, others: Weights, latest_state: State | None) -> None:
        """Writes the best weights. `others` supplies the frozen ones, or all if none is best."""
        for name in [self.spec, *self._others]:
            best = self.best.get(name)
            if not best or self._written.get(name) != (best["step"], best["value"]):
                weights = {**others, **(best["weights"] if best else {})}
                spec = None if name == self.spec else name
                state = best.get("state") if best else latest_state
                if state:
                    write_state(folder.state_file(spec), state)
                elif folder.state_file(spec).exists():  # It belongs to older weights.
                    folder.inventory.discard(folder.inventory.add(folder.state_file(spec)))
                write_weights(folder.weights_file(spec), weights)
            self._written[name] = (best["step"], best["value"]) if best else None
