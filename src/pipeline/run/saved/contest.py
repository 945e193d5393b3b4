"""Scores two stored runs on the same unseen rows, and says whether the first beats the second."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.evaluation.evaluator import Evaluator
from pipeline.components.evaluation.interval import CONFIDENCE, Scorer, paired_interval
from pipeline.components.models.build import is_lightning_module
from pipeline.components.models.loss import build_loss
from pipeline.components.tasks import task_of
from pipeline.components.trainers.lightning.evaluation import LoopEvaluator
from pipeline.core.console import format_value
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Data, Schema, Split
from pipeline.core.plugin.evaluation import EvalSpec
from pipeline.core.plugin.task import Direction
from pipeline.run.saved.export import read_config
from pipeline.run.saved.network import choose_device, placed_for_scoring, rebuild_or_stand_in
from pipeline.run.saved.unseen_rows import Contestant, SharedRows, shared_rows
from pipeline.store.folder import RunFolder

FEWEST_ROWS = 30
"""With fewer rows or groups, a bootstrap interval is far too narrow."""
UNKNOWN_CLASS = math.log(1e-15)
"""A model's log probability for a class that it lacks. It is finite, so that its loss is."""


class NotComparable(Exception):
    """The two runs cannot be compared fairly. The message says why, and what would help."""


@dataclass(frozen=True)
class Comparison:
    metric: str
    direction: Direction
    candidate: float
    holder: float
    low: float
    high: float
    """The ends of the interval for the candidate's score minus the holder's."""
    rows: int
    data: str
    """Where the rows come from."""

    @property
    def is_win(self) -> bool:
        return self.low > 0 if self.direction == "max" else self.high < 0

    def __str__(self) -> str:
        better = "higher" if self.direction == "max" else "lower"
        candidate, holder, low, high, difference = map(
            format_value,
            (self.candidate, self.holder, self.low, self.high, self.candidate - self.holder),
        )
        return (
            f"On {self.rows:,} unseen rows of {self.data}, its {self.metric} is {candidate} and "
            f"the holder's is {holder}; {better} is better. The difference is {difference}, with "
            f"a {CONFIDENCE:.0%} interval from {low} to {high}."
        )


def compare_runs(
    candidate: RunFolder, holder: RunFolder, path: str | None, metric: str | None
) -> Comparison:
    """Compares them by `metric`, or else by the candidate's objective, on unseen rows of `path`,
    or else of the candidate's test split. Raises NotComparable if that cannot be done fairly."""
    try:
        runs = [_open("the candidate", candidate), _open("the holder", holder)]
        _require_same_targets(*runs)
    except UserError as error:
        raise NotComparable(error) from error
    first, second = runs
    runs = [_with_labels_of(first, second), _with_labels_of(second, first)]
    shared = _unseen_rows(runs, path)
    schema = _with_labels(first.schema, _labels(second.schema))
    name, direction, score = _choose_metric(first, schema, shared.data[0].splits["test"], metric)
    ours, targets, weights = _answers(runs[0], shared.data[0], path, schema, score)
    theirs, their_targets, _ = _answers(runs[1], shared.data[1], path, schema, score)
    if targets.shape != their_targets.shape or not torch.allclose(
        targets.double(), their_targets.double(), rtol=1e-4, atol=1e-3
    ):
        raise NotComparable("The two runs read different targets from the same rows.")
    _require_enough(len(targets), shared)
    found = paired_interval(score, ours, theirs, targets, weights, shared.groups)
    if math.isnan(found.low):
        scores = f"{format_value(found.first)} against {format_value(found.second)}"
        raise NotComparable(
            f"The {name} ({scores}) has no interval on these rows. Name another with --metric."
        )
    source = first.config.hide(shared.source)
    return Comparison(name, direction, *found, len(targets), source)


def _open(name: str, folder: RunFolder) -> Contestant:
    config, schema = read_config(folder), folder.read_schema()
    if schema.task is None:
        raise UserError(f"Only the module of {name} can read its batches, so it has no row scores.")
    model = rebuild_or_stand_in(folder, config, to_score=True)
    return Contestant(name, folder, config, model, schema)


def _require_same_targets(first: Contestant, second: Contestant) -> None:
    def described(run: Contestant) -> str:
        target = run.folder.read_settings()["data"].get("target")
        targets = [target] if isinstance(target, str) else target or ()
        named = f" of {', '.join(targets)}" if run.schema.form == "table" else ""
        width = "" if task_of(run.schema).has_classes else f", {run.schema.outputs} output(s)"
        return f"{run.schema.task}{named} from {run.schema.form} data{width}"

    if described(first) != described(second):
        raise UserError(f"The candidate does {described(first)}; the holder {described(second)}.")
    ours, theirs = (set(map(str, _labels(run.schema))) for run in (first, second))
    if ours and not ours & theirs:
        raise UserError("The two runs have no class in common.")


def _labels(schema: Schema) -> Sequence[Any]:
    return (schema.labels or range(schema.outputs)) if task_of(schema).has_classes else ()


def _with_labels(schema: Schema, labels: Sequence[Any]) -> Schema:
    """Adds the labels that the schema lacks. Two labels are the same if they read the same."""
    own = _labels(schema)
    known = set(map(str, own))
    added = [label for label in labels if str(label) not in known]
    if not added:
        return schema
    every = (*own, *(map(str, added) if isinstance(own[0], str) else added))
    return schema.model_copy(update={"labels": every, "outputs": len(every)})


def _with_labels_of(run: Contestant, other: Contestant) -> Contestant:
    """Lets the run read rows of the other's classes, which it then gets wrong."""
    if is_lightning_module(run.model):  # Its own step would fail on them.
        return run
    return run._replace(schema=_with_labels(run.schema, _labels(other.schema)))


def _unseen_rows(runs: list[Contestant], path: str | None) -> SharedRows:
    try:
        shared = shared_rows(runs, path)
    except UserError as error:
        advice = "" if path else " Give labelled rows that neither run has seen, with --data FILE."
        raise NotComparable(f"{error}{advice}") from error
    rows = shared.data[0].splits["test"].rows
    if rows is not None:
        _require_enough(rows, shared)
    return shared


def _require_enough(rows: int, shared: SharedRows) -> None:
    count, units = (rows, "rows") if shared.groups is None else (len(set(shared.groups)), "groups")
    if count < FEWEST_ROWS:
        raise NotComparable(
            f"{count} {units} of {shared.source} are new to both runs, and it takes {FEWEST_ROWS}. "
            "Give labelled rows that neither run has seen, with --data FILE."
        )


def _choose_metric(
    run: Contestant, schema: Schema, split: Split, asked: str | None
) -> tuple[str, Direction, Scorer]:
    config, result = run.config, run.folder.read_result()
    spec_name, _, objective = (result.objective_name or config.objective).partition("/")
    name = asked or objective
    if name == "loss" and schema.task == "next_token":  # This is the loss, in other units.
        name = task_of(schema).default_metrics[0]
    try:
        spec = config.eval.get(spec_name) or EvalSpec()
        evaluator = Evaluator(spec_name, spec, split, schema, build_loss(config.model, schema), 1)
        if name not in evaluator.directions:
            evaluator.add({"name": name, "as": name} if "." in name else name, "--metric")
        direction = result.direction if name == objective else evaluator.direction(name)
    except UserError as error:
        if asked:
            raise
        raise NotComparable(
            f"The candidate's objective, {name}, cannot be computed for both. Name a metric with "
            f"--metric NAME. {error}"
        ) from error
    return name, direction, Scorer(evaluator, name)


def _answers(
    run: Contestant, data: Data, path: str | None, schema: Schema, score: Scorer
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns what `score` keeps of the run's outputs, and the targets and the row weights."""
    batches: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def record(outputs: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
        ours, targets = _translated(outputs.cpu(), targets.cpu(), run.schema, schema)
        batches.append((score.kept(ours, targets), targets, weights))
        return outputs.new_zeros(())

    # An evaluator hands each batch's outputs to its loss, also from inside a user's test_step.
    config, model, split = run.config, run.model, data.splits["test"]
    spec = EvalSpec(split="test", path=path, metrics=[])
    evaluator = Evaluator("test", spec, split, run.schema, record, config.data.batch_size)
    device = choose_device(config, model, None)
    with placed_for_scoring(model, config, device), isolated_randomness(0):
        if is_lightning_module(model):
            scores = config.trainer.score(LoopEvaluator(evaluator, config, data, model), model)
        else:
            scores = evaluator.score(model)
    if not batches or sum(len(targets) for _, targets, _ in batches) != scores["rows"]:
        raise NotComparable(f"The steps of {run.name} do not show an answer for each row.")
    kept, targets, weights = zip(*batches, strict=True)
    row_weights = None if weights[0] is None else torch.cat(weights).cpu()
    return torch.cat(kept), torch.cat(targets), row_weights


def _translated(
    outputs: Tensor, targets: Tensor, own: Schema, shared: Schema
) -> tuple[Tensor, Tensor]:
    """Returns a run's outputs and targets in the shared order of classes, or scale."""
    task, shared_task = task_of(own), task_of(shared)
    if task.predicts_amounts:
        return shared_task.scale(task.unscale(outputs)), shared_task.scale(task.unscale(targets))
    if not task.has_classes:
        return outputs, targets
    place_of = {str(label): place for place, label in enumerate(_labels(shared))}
    places = torch.tensor([place_of[str(label)] for label in _labels(own)])
    moved = outputs.new_full((len(outputs), shared.outputs), UNKNOWN_CLASS)
    moved[:, places[: outputs.shape[1]]] = outputs.log_softmax(1)
    return moved, places[targets]
