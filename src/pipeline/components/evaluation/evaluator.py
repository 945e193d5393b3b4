"""Scores a model on the rows of an eval spec, and draws its confusion matrix or residuals."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pipeline.components.data.custom.specs import CustomOptions
from pipeline.components.tasks import task_of
from pipeline.core.charts.kinds import Chart, Dot, Heatmap
from pipeline.core.console import warn
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import TRAINING_LOSS, Config
from pipeline.core.plugin.data import Batch, Data, Inputs, NamedTensors, Plan, Schema, Split
from pipeline.core.plugin.evaluation import EvalContext, EvalSpec, MetricEntry, metric_key
from pipeline.core.plugin.task import Direction, to_double

if TYPE_CHECKING:
    from pipeline.components.evaluation.metrics import Metric


Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
Forward = Callable[[Any], torch.Tensor]
# Rows of plain numbers are scored in larger batches than they train in, up to this many values.
FLAT_BATCH_FACTOR = 16
FLAT_BATCH_VALUES = 2**20
MAX_CLASSES = 20
MAX_POINTS = 3000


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
            from pipeline.components.evaluation.metrics import Metric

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
            from pipeline.components.evaluation.metrics import build_metric

            metric = build_metric(entry, self._schema, self._has_weights(), place)
            self._keep(metric)
            self.entries |= dict.fromkeys(metric.keys, entry)

    def _keep(self, metric: Metric) -> None:
        taken = {"rows", *self.directions} & set(metric.keys)
        if taken:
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
        direction = self.directions[metric]
        if direction:
            return direction
        raise UserError(
            f"The metric '{metric}' does not say which way it improves. Set `higher_is_better` "
            "on its class, or make it the objective and add direction=min or direction=max."
        )

    @torch.no_grad()
    def score(
        self, model: torch.nn.Module, *, forward: Forward | None = None, plot: Path | None = None
    ) -> dict[str, float]:
        """Returns the row count and each metric. The metrics are NaN if the model has diverged."""
        tensors = chain(model.parameters(), model.buffers())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        plan = Plan(self._batch_size, every_nth=self.spec.sample_1_of_n, device=like.device)
        tally = Tally(self, like.device, draws=plot is not None)
        with eval_mode(model):
            for batch in self.split.batches(plan):
                tally.add(batch, lambda inputs: (forward or model)(_moved(inputs, like)))
        scores = tally.scores()
        if plot:
            tally.draw(plot)
        return scores


class Tally:
    """One pass of an evaluator, which is fed batch by batch and keeps none of the batches.

    It uses the evaluator's metric objects, so read its scores before the next pass begins.
    """

    def __init__(self, evaluator: Evaluator, device: torch.device, draws: bool) -> None:
        self._evaluator, self._task, self._device = evaluator, evaluator._task, device
        self._sums = torch.zeros(())
        """The weighted sums of the loss and then of the task's terms. They stay on the device."""
        self._rows, self._weight, self._loss_weight = 0, 0.0, 0.0
        plot_class = _PLOTS.get(self._task.plot) if draws else None
        self._picture = plot_class(evaluator._schema) if plot_class else None
        for metric in evaluator._metrics:
            metric.reset(device)

    @torch.no_grad()
    def add(self, batch: Batch, forward: Forward) -> None:
        loss_of = self._evaluator._loss
        counted = getattr(loss_of, "counted", lambda batch: (batch, batch.weight))
        batch, loss_weight = counted(batch)
        if not batch.rows:
            return
        outputs, targets = forward(batch.inputs).float(), batch.targets.to(self._device)
        weights = None if batch.weights is None else batch.weights.to(self._device)
        loss = loss_of(outputs, targets, weights)
        sums = [to_double(loss.reshape(1) if loss_weight else loss.new_zeros(1)) * loss_weight]
        if self._evaluator._summed:
            terms = to_double(self._task.terms(outputs, targets))
            sums.append(terms.sum(0) if weights is None else to_double(weights) @ terms)
        self._sums = self._sums + torch.cat(sums)
        self._rows += batch.rows
        self._weight += batch.weight
        self._loss_weight += loss_weight
        readers: list[Metric | _Plot] = [*self._evaluator._metrics]
        if self._picture:
            readers.append(self._picture)
        if readers:
            predicted, actual = self._task.metric_inputs(outputs, targets)
            if weights is not None:  # A row of text has a target for each token.
                weights = weights.repeat_interleave(len(actual) // len(weights))
            for reader in readers:
                reader.update(predicted, actual, weights)

    @property
    def adds_up_over_ranks(self) -> bool:
        """Whether all its scores come from plain sums. Amounts are measured from a first row."""
        return not (self._evaluator._metrics or self._task.predicts_amounts)

    def add_other_ranks(self) -> None:
        """Adds the other ranks' sums to this one's. Every rank must call it, once."""
        parts: list[Any] = [None] * torch.distributed.get_world_size()
        own = self._sums, self._rows, self._weight, self._loss_weight
        torch.distributed.all_gather_object(parts, own)
        totals: list[Any] = [sum(values) for values in zip(*parts, strict=True)]
        self._sums, self._rows, self._weight, self._loss_weight = totals

    def scores(self) -> dict[str, float]:
        evaluator, values = self._evaluator, {"loss": self._mean_loss()}
        if not math.isfinite(values["loss"]):
            return {"rows": self._rows} | dict.fromkeys(evaluator.directions, math.nan)
        if evaluator._summed:
            summed = self._task.scores(self._sums.cpu()[1:] / self._weight) | values
            values |= {key: summed[name] for key, name in evaluator._summed.items()}
        for metric in evaluator._metrics:
            values |= metric.compute()
        named = {key: values.get(key, math.nan) for key in evaluator.directions}
        return {"rows": self._rows} | named

    def draw(self, path: Path) -> None:
        if self._picture and math.isfinite(self._mean_loss()):
            self._picture.save(path, self._evaluator.name)

    def _mean_loss(self) -> float:
        return float(self._sums.cpu()[0] / self._loss_weight) if self._loss_weight else math.nan


def _moved(inputs: Inputs, like: torch.Tensor) -> Any:
    """Moves inputs to the model's device, and casts floats to its precision."""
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
        # Modules may override `train`, so it is called. Children come after their parents.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def build_evaluators(config: Config, data: Data, loss: Loss) -> dict[str, Evaluator]:
    """Builds an evaluator for each eval spec that has rows. Each reports the objective's metric."""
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
    """Returns the rows of an eval spec, or None for a default spec whose split is empty."""
    spec = config.eval[name]
    if spec.path is not None:
        return config.data.load_split(spec.path, data.schema)
    if spec.own_set and isinstance(config.data, CustomOptions):
        return config.data.load_own_set(spec.own_set, data.schema)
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


class ConfusionMatrix:
    def __init__(self, schema: Schema) -> None:
        self._labels = schema.labels or range(schema.outputs)
        self.counts: Counter[tuple[int, int]] = Counter()
        """Rows by (true, predicted) class. Only the pairs that occur take memory."""

    def update(
        self, probabilities: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
    ) -> None:
        self.counts.update(zip(targets.tolist(), probabilities.argmax(1).tolist(), strict=True))

    def table(self) -> tuple[list[str], np.ndarray]:
        """Returns the names and counts to draw. The rarest of many classes are pooled."""
        sizes: Counter[int] = Counter()
        for (actual, _), count in self.counts.items():
            sizes[actual] += count
        shown = list(range(len(self._labels)))
        if len(shown) > MAX_CLASSES:
            shown = sorted(index for index, _ in sizes.most_common(MAX_CLASSES - 1))
        names = [str(self._labels[index]) for index in shown]
        if len(shown) < len(self._labels):
            names.append(f"({len(self._labels) - len(shown):,} others)")
        places = {index: place for place, index in enumerate(shown)}
        cells = np.zeros((len(names), len(names)), dtype=np.int64)
        for (actual, predicted), count in self.counts.items():
            cells[places.get(actual, -1), places.get(predicted, -1)] += count
        return names, cells

    def save(self, path: Path, title: str) -> None:
        names, cells = self.table()
        title = f"{title}: confusion matrix of {cells.sum():,} rows"
        _save(Heatmap(title, "predicted", "true", names, cells.tolist()), path)


class Residuals:
    def __init__(self, schema: Schema) -> None:
        self.points = np.empty((0, 2))
        """(predicted, true - predicted) for every nth row. n doubles when there are too many."""
        self._stride = 1
        self._rows = 0

    def update(
        self, predictions: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
    ) -> None:
        points = torch.stack([predictions, targets - predictions], dim=-1).cpu().numpy()
        # [rows, outputs, 2]: whole rows are thinned out, so that no target is passed over.
        points = points.reshape(len(points), -1, 2)
        kept = points[-self._rows % self._stride :: self._stride]
        self.points = np.concatenate([self.points.reshape(-1, *kept.shape[1:]), kept])
        self._rows += len(points)
        while len(self.points) > 1 and self.points.size > 2 * MAX_POINTS:
            self.points, self._stride = self.points[::2], 2 * self._stride

    def save(self, path: Path, title: str) -> None:
        shown = f"{len(self.points):,} of " if self._stride > 1 else ""
        title = f"{title}: residuals of {shown}{self._rows:,} rows, in the target's units"
        dots = [Dot("", x, y) for x, y in self.points.reshape(-1, 2).tolist()]
        _save(Chart(title, "predicted", dots=dots, y_label="true - predicted", level=0), path)


_Plot = ConfusionMatrix | Residuals
_PLOTS: dict[str | None, type[_Plot]] = {
    "confusion_matrix": ConfusionMatrix,
    "residuals": Residuals,
}


def _save(chart: Chart | Heatmap, path: Path) -> None:
    try:
        from pipeline.core.charts.draw import save_chart

        save_chart(chart, path)
    except Exception as error:  # Matplotlib may fail in any way, and the scores matter more.
        warn(f"could not draw {path.name}: {type(error).__name__}: {error}")
