"""Scores simple predictors on a run's own splits, to show whether its score is any good."""

import io
import math
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.data.splits import TensorSplit, TokenSplit
from pipeline.components.evaluation.evaluator import Evaluator
from pipeline.components.tasks import task_of
from pipeline.core.console import format_value
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Data, Plan, Split
from pipeline.core.plugin.task import Task

CONSTANT_TARGETS = 10_000
"""Rows that are slow to load are sampled, up to this many targets."""
BOOSTING_VALUES = 50_000_000
BOOSTING_INPUTS = 5000
BOOSTING_CATEGORIES = 255
Scores = dict[str, dict[str, float]]
Predict = Callable[[Any], Tensor]
# Baselines are cached by training split, so that trials which share data also share them.
_cache_by_split: WeakKeyDictionary[Split, dict[tuple[str, ...], Any]] = WeakKeyDictionary()


def check_baseline(config: Config, data: Data) -> None:
    if config.baseline != "boosting":
        return
    schema = data.schema
    is_numeric = schema.input_dtype == "float32" and not schema.named_inputs
    if not is_numeric or type(task_of(schema)).fit_boosting is Task.fit_boosting:
        raise UserError(
            "baseline=boosting needs rows of numbers, with classes, labels or amounts as targets. "
            "Use baseline=constant."
        )
    inputs = math.prod(schema.input_shape)
    if inputs > BOOSTING_INPUTS:
        raise UserError(
            f"baseline=boosting takes up to {BOOSTING_INPUTS:,} inputs a row, and this data has "
            f"{inputs:,}. Use baseline=constant."
        )


def score_baselines(
    config: Config, data: Data, evaluators: Mapping[str, Evaluator]
) -> dict[str, Scores]:
    """Returns the scores by baseline, eval spec and metric."""
    if config.baseline == "none" or data.schema.task is None or not evaluators:
        return {}
    if "train" not in data.splits:  # Online examples are not kept.
        return {}
    known = _cache_by_split.setdefault(data.splits["train"], {})
    fitters = {"constant": _fit_constant, "boosting": _fit_boosting}
    baselines: dict[str, Scores] = {}
    for name in dict.fromkeys(["constant", config.baseline]):
        if (name,) not in known:
            with isolated_randomness(0):
                known[name,] = fitters[name](data)
        for spec, evaluator in evaluators.items() if known[name,] else ():
            key = (name, *map(repr, (evaluator.spec, evaluator.entries, config.model.loss)))
            # A trainer may have cut the split short, for this trial only.
            is_whole = evaluator.spec.path or evaluator.split in data.splits.values()
            cache = known if is_whole else {}
            if key not in cache:
                cache[key] = _score(known[name,], evaluator)
            baselines.setdefault(name, {})[spec] = dict(cache[key])
    return baselines


def lost_to(
    metrics: Mapping[str, Mapping[str, Any]],
    baselines: Mapping[str, Mapping[str, Mapping[str, Any]]],
    evaluators: Mapping[str, Evaluator],
    objective: str,
) -> list[str]:
    """Returns a sentence for each baseline that the model does not beat.

    It compares the objective's metric and the first metric after the loss, on the test rows if
    there are any.
    """
    spec, _, aim = objective.partition("/")
    spec = next((name for name, other in evaluators.items() if other.spec.held_out), spec)
    if spec not in evaluators or spec not in metrics:
        return []
    directions = evaluators[spec].directions
    keys = dict.fromkeys([*list(directions)[1:2], aim])
    sentences = []
    for name, scores in baselines.items():
        losses = []
        for key in keys:
            own, other = metrics[spec].get(key), scores.get(spec, {}).get(key)
            if own is not None and other is not None and directions.get(key):
                lead = own - other if directions[key] == "max" else other - own
                if lead < 0 or (lead == 0 and name == "constant"):
                    losses.append(f"{key} {format_value(own)} against {format_value(other)}")
        if losses:
            verdict = "is no better than a constant" if name == "constant" else f"loses to {name}"
            sentences.append(f"the model {verdict} on {spec}: {', '.join(losses)}.")
    return sentences


def _score(predict: Predict, evaluator: Evaluator) -> dict[str, float]:
    # Warnings are hidden, since one about a baseline would be taken to be about the model.
    with isolated_randomness(0), redirect_stderr(io.StringIO()):
        scores = Evaluator.score(evaluator, nn.Identity(), forward=predict)
    if getattr(evaluator, "is_own", False):  # A user's LightningModule has a loss of its own.
        del scores["loss"]
    return scores


def _fit_constant(data: Data) -> Predict | None:
    split, task = data.splits["train"], task_of(data.schema)
    if isinstance(split, TensorSplit | TokenSplit):
        targets = split.targets.cpu()
        weights = torch.ones(len(targets)) if split.weights is None else torch.tensor(split.weights)
    else:
        _, targets, weights = _sample(split, CONSTANT_TARGETS, with_inputs=False)
    outputs = task.constant_outputs(targets, weights.double())
    if outputs is None:
        return None

    def predict(inputs: Any) -> Tensor:
        # Where a row has a target for each token, the targets have the shape of the inputs.
        rows = next(iter(inputs.values())) if isinstance(inputs, dict) else inputs
        return outputs.float().expand(task.output_shape(rows))

    return predict


def _fit_boosting(data: Data) -> Predict | None:
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped, unused-ignore]

    schema = data.schema
    inputs, targets, weights = _sample(data.splits["train"], BOOSTING_VALUES, with_inputs=True)
    first = math.prod(schema.input_shape) - len(schema.categories)
    # A column with more categories than scikit-learn takes goes in as numbers.
    codes = [first + n for n, size in enumerate(schema.categories) if size <= BOOSTING_CATEGORIES]
    with threadpool_limits(torch.get_num_threads()):
        model = task_of(schema).fit_boosting(
            torch.cat(inputs).flatten(1).numpy(),
            targets.numpy(),
            weights.numpy(),
            categorical_features=codes or None,
            random_state=0,
        )

    def predict(inputs: Tensor) -> Tensor:
        with threadpool_limits(torch.get_num_threads()):
            return torch.from_numpy(model(inputs.flatten(1).numpy()))

    return predict


def _sample(split: Split, values: int, with_inputs: bool) -> tuple[list[Tensor], Tensor, Tensor]:
    """Returns the inputs, targets and weights of random rows, up to about `values` numbers."""
    inputs, targets, weights = [], [], []
    for batch in split.batches(Plan(batch_size=256, shuffle=True)):
        inputs += [batch.inputs.cpu()] if with_inputs else []
        targets.append(batch.targets.cpu())
        given = batch.weights
        weights.append(torch.ones(len(batch.targets)) if given is None else given.cpu())
        values -= (batch.inputs if with_inputs else batch.targets).numel()
        if values <= 0:
            break
    return inputs, torch.cat(targets), torch.cat(weights)
