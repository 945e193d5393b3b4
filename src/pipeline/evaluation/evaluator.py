"""Scores a model on the rows of one eval spec."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from pipeline.errors import UserError, suggest
from pipeline.plugin.config import TRAINING_LOSS, Config
from pipeline.plugin.data import Data, Inputs, NamedTensors, Plan, Split
from pipeline.plugin.evaluation import EvalContext, EvalSpec, MetricEntry, metric_key
from pipeline.plugin.schema import Schema
from pipeline.plugin.task import Direction, Task, precise
from pipeline.tasks import task_of

if TYPE_CHECKING:
    from pipeline.evaluation.metrics import Metric
    from pipeline.evaluation.plots import Plot

Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
Forward = Callable[[Any], torch.Tensor]
# Rows of plain numbers are scored in larger batches than they train in, up to this many values.
FLAT_BATCH_FACTOR = 16
FLAT_BATCH_VALUES = 2**20


class Evaluator:
    def __init__(
        self, name: str, spec: EvalSpec, split: Split, schema: Schema, loss: Loss, batch_size: int
    ) -> None:
        self.name = name
        self.spec = spec
        self.split = split
        self._schema = schema
        self._task = task_of(schema)
        self._loss = loss
        self._batch_size = batch_size
        self._summed: dict[str, str] = {}
        self._metrics: list[Metric] = []
        self.directions: dict[str, Direction | None] = {"loss": "min"}
        """Each metric that `score` reports, in order."""
        self.entries: dict[str, MetricEntry] = {}
        """The entry of `metrics` behind each of them."""
        for entry in self._task.default_metrics if spec.metrics is None else spec.metrics:
            self.add(entry, f"eval.{name}.metrics")
        for key, built in spec.build_metrics(EvalContext(schema)).items():
            from pipeline.evaluation.metrics import Metric

            self._keep(Metric(key, built, schema, self._has_weights(), f"eval.{name}"))

    def add(self, entry: MetricEntry, place: str) -> None:
        """Reports one more metric. `place` is the config key to name if it is wrong."""
        fields = entry if isinstance(entry, dict) else {"name": entry}
        name, key = str(fields.get("name")).lower(), metric_key(entry)
        if name in self._task.directions and set(fields) <= {"name", "as"}:
            self._summed[key] = name
            self.directions[key] = self._task.directions[name]
            self.entries[key] = entry
        elif entry != "loss":
            from pipeline.evaluation.catalog import build_metric

            metric = build_metric(entry, self._schema, self._has_weights(), place)
            self._keep(metric)
            self.entries |= dict.fromkeys(metric.keys, entry)

    def _keep(self, metric: Metric) -> None:
        if taken := {"rows", *self.directions} & set(metric.keys):
            raise UserError(f"eval.{self.name}: two metrics are named '{min(taken)}'. Rename one.")
        self._metrics.append(metric)
        self.directions |= dict.fromkeys(metric.keys, metric.direction)

    def _has_weights(self) -> bool:
        first = next(iter(self.split.batches(Plan(batch_size=1))), None)
        return first is not None and first.weights is not None

    def direction(self, metric: str) -> Direction:
        if metric not in self.directions:
            raise UserError(
                f"eval.{self.name} does not report '{metric}'. {suggest(metric, self.directions)} "
                f"Add others with eval.{self.name}.metrics=[...]."
            )
        if direction := self.directions[metric]:
            return direction
        raise UserError(
            f"The metric '{metric}' does not say which way it improves. Set `higher_is_better` "
            "on its class, or make it the objective and add direction=min or direction=max."
        )

    @torch.no_grad()
    def score(
        self, model: torch.nn.Module, *, forward: Forward | None = None, plot: Path | None = None
    ) -> dict[str, float]:
        """The row count and each metric; NaN for all of them if the model has diverged."""
        tensors = chain(model.parameters(), model.buffers())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        plan = Plan(self._batch_size, every_nth=self.spec.sample_1_of_n, device=like.device)
        sums = Sums(task_of(self._schema) if self._summed else None)
        picture = self._start_plot() if plot else None
        readers: list[Metric | Plot] = [*self._metrics, *([picture] if picture else [])]
        for metric in self._metrics:
            metric.reset(like.device)
        rows = 0
        counted = getattr(self._loss, "counted", lambda batch: (batch, batch.weight))
        with eval_mode(model):
            for batch, loss_weight in map(counted, self.split.batches(plan)):
                if not batch.rows:
                    continue
                outputs = (forward or model)(_moved(batch.inputs, like)).float()
                targets = batch.targets.to(like.device)
                weights = None if batch.weights is None else batch.weights.to(like.device)
                loss = self._loss(outputs, targets, weights)
                sums.add(loss, outputs, targets, weights, batch.weight, loss_weight)
                rows += batch.rows
                if readers:
                    predicted, actual = self._task.metric_inputs(outputs, targets)
                    if weights is not None:  # A row of text has a target for each token.
                        weights = weights.repeat_interleave(len(actual) // len(weights))
                    for reader in readers:
                        reader.update(predicted, actual, weights)
        values = sums.compute()
        if not math.isfinite(values["loss"]):
            return {"rows": rows} | dict.fromkeys(self.directions, math.nan)
        values |= {key: values[name] for key, name in self._summed.items()}
        for metric in self._metrics:
            values |= metric.compute()
        if picture and plot:
            picture.save(plot, self.name)
        return {"rows": rows} | {key: values.get(key, math.nan) for key in self.directions}

    def _start_plot(self) -> Plot | None:
        from pipeline.evaluation.plots import PLOTS

        plot = PLOTS.get(self._task.plot)
        return plot(self._schema) if plot else None


class Sums:
    """One pass's weighted sums of the loss and of the task's terms. None waits for the device."""

    def __init__(self, task: Task | None) -> None:
        self._task = task
        self._total = torch.zeros(())
        self._weight = self._loss_weight = 0.0

    def add(
        self,
        loss: torch.Tensor,
        outputs: torch.Tensor,
        targets: torch.Tensor,
        weights: torch.Tensor | None,
        weight: float,
        loss_weight: float,
    ) -> None:
        """`weight` is the sum of the batch's `weights`, and `loss` a mean over `loss_weight`."""
        sums = precise(loss.reshape(1) if loss_weight else loss.new_zeros(1)) * loss_weight
        if self._task:
            terms = precise(self._task.terms(outputs, targets))
            sums = torch.cat([sums, terms.sum(0) if weights is None else precise(weights) @ terms])
        self._total = self._total + sums
        self._weight += weight
        self._loss_weight += loss_weight

    def compute(self) -> dict[str, float]:
        if not self._loss_weight:
            return {"loss": math.nan}
        total = self._total.cpu()
        scores = self._task.scores(total[1:] / self._weight) if self._task else {}
        return {"loss": float(total[0] / self._loss_weight)} | scores


def _moved(inputs: Inputs, like: torch.Tensor) -> Any:
    """To the model's device and, where they are floats, to its precision."""
    if isinstance(inputs, dict):
        return NamedTensors({name: _moved(value, like) for name, value in inputs.items()})
    return inputs.to(like.device, like.dtype if inputs.is_floating_point() else None)


@contextmanager
def eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # Through `train`, which modules may override; parents come first, so children prevail.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def build_evaluators(config: Config, data: Data, loss: Loss) -> dict[str, Evaluator]:
    """One for each eval spec that has rows. Each also reports the objective's metric."""
    batch_size = _batch_size(config.data.batch_size, data.schema)
    evaluators = {
        name: Evaluator(name, spec, split, data.schema, loss, batch_size)
        for name, spec in config.eval.items()
        if (split := find_split(config, data, name)) is not None
    }
    name, _, metric = config.objective.partition("/")
    if config.objective != TRAINING_LOSS and name in evaluators:
        if metric not in evaluators[name].directions:
            evaluators[name].add(
                {"name": metric, "as": metric} if "." in metric else metric, "objective"
            )
        entry = evaluators[name].entries.get(metric)
        for evaluator in evaluators.values():
            if entry and not {metric, metric_key(entry)} & set(evaluator.directions):
                evaluator.add(entry, "objective")
    return evaluators


def find_split(config: Config, data: Data, name: str) -> Split | None:
    """The rows of an eval spec; None for a default spec whose split is empty."""
    spec = config.eval[name]
    if spec.path is not None:
        return config.data.load_split(spec.path, data.schema)
    split = data.splits.get(str(spec.split))
    if split is not None and split.rows != 0:
        return split
    problem = f"the data has no {spec.split} rows. Set data.{spec.split} to a fraction or a path"
    if config.objective.partition("/")[0] == name:
        raise UserError(
            f"objective: '{config.objective}' cannot be scored: {problem}, "
            f"or keep the last weights with objective={TRAINING_LOSS}."
        )
    if name != spec.split:
        raise UserError(f"eval.{name}: {problem}.")
    return None


def _batch_size(training_size: int, schema: Schema) -> int:
    if not schema.is_flat:
        return training_size
    widest = max(schema.input_shape[0], schema.outputs, 1)
    return max(training_size, min(FLAT_BATCH_FACTOR * training_size, FLAT_BATCH_VALUES // widest))
