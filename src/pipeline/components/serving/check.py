"""Finds the route on which a user's module is served as it was scored.

One real batch goes through the module's own validation step, and its inputs alone go through the
predict loop. The route holds if the network is fed the same both times.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.models.adapt import fits_schema, has_batch_hooks, loaded_inputs
from pipeline.components.models.check import is_lightning_module
from pipeline.components.serving.route import (
    Layout,
    Route,
    Served,
    as_batch,
    by_column,
    forward_inputs,
    layout_of,
    step_outputs,
    watch_step,
)
from pipeline.components.serving.targets import TargetWatch, targets_for
from pipeline.components.serving.watch import Call, Watch, are_close, summarise
from pipeline.components.tasks import task_of
from pipeline.core.compat.lightning import overrides
from pipeline.core.plugin.data import Data, NamedTensors, Plan, Schema

ROWS = 5
"""The batch size for built-in data. A user's loader keeps its own batch size."""
_STEPS = {"validation_step": "validation", "test_step": "test", "training_step": "train"}
_WRITE_STEP = (
    "Write `predict_step(self, batch, batch_idx)`, which prepares the batch as {step} does and "
    "returns the answers."
)


class _BadRoute(Exception):
    """Says why a route does not hold."""


@dataclass
class _WatchedStep:
    """What one of the module's own steps did with a batch."""

    step: str
    batch: Any
    """The batch as the loader gave it."""
    hooked: Any
    """The batch as the step got it, after the batch hooks."""
    watch: Watch
    targets: TargetWatch


def find_route(module: Any, data: Data) -> Route:
    """Returns the model's route. The model is left on the CPU, in eval mode and in float32."""
    module.cpu().eval()
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters()):
        module.float()
    if not is_lightning_module(module):
        return _route_through_hooks(module, data)
    buffers = {name: value.clone() for name, value in module.named_buffers()}
    trainer = None if data.datamodule is None else data.datamodule.trainer
    has_step = overrides(module, "predict_step")
    try:
        with isolated_randomness(0):
            return _find_route(module, data)
    except Exception as error:  # A fault in the user's code must not lose a trained model.
        return Route(
            step="predict_step" if has_step else "forward",
            hooks=True,
            answers="own",
            problem=f"its path from a batch to its answers cannot be checked: {_cause(error)}",
            serves_own_loader=has_step,
        )
    finally:
        for name, value in module.named_buffers():
            if name in buffers:  # A step may count what it sees.
                value.data = buffers[name]
        if data.datamodule is not None:
            data.datamodule.trainer = trainer


def learns_given_targets(module: Any, data: Data) -> bool:
    """Returns whether the module's own step compares its outputs with the targets as they are."""
    with isolated_randomness(0):
        scored = _watch_own_step(module, data)
    given = [*(call.output for call in scored.watch.forward_calls), scored.watch.last_output]
    outputs = [output for output in given if output is not None and output.ndim]
    return any(scored.targets.answered_by(data.schema, output) is not None for output in outputs)


def _route_through_hooks(network: Any, data: Data) -> Route:
    """Returns the route of a plain network that was trained on a DataModule with batch hooks."""
    try:
        if not fits_schema(loaded_inputs(data)[0], data.schema):
            raise _BadRoute("they change the shape or the type of the rows.")
        name = next(name for name in _STEPS.values() if name in data.splits)
        split: Any = data.splits[name]
        batch = _first_batch(data, name)
        route = Route(hooks=True, datamodule=True, layout=_layouts(data, batch)[0])
        served = Served(network, data.schema, route, data.datamodule)
        with isolated_randomness(0):
            scored = forward_inputs(data.schema, split.hooks(copy.deepcopy(batch), Plan(ROWS)))
        for fill in (0, 1):
            with isolated_randomness(0):
                hooked = served.hooked_batch(forward_inputs(data.schema, batch), fill)
            if not Call(summarise(forward_inputs(data.schema, hooked))).was_given(
                summarise(scored)
            ):
                raise _BadRoute("what they do depends on the targets, or on the stage of the run.")
    except Exception as error:  # A fault in the user's hooks must not lose a trained model.
        return Route(
            problem=f"the DataModule's batch hooks cannot be served: {_cause(error)} Move their "
            "work into the Dataset or the model, or train a LightningModule."
        )
    return route


def _find_route(module: Any, data: Data) -> Route:
    name, has_step = type(module).__name__, overrides(module, "predict_step")
    if not (has_step or overrides(module, "forward")):
        problem = f"{name} has no `predict_step` and no `forward`. Write one of them."
        return Route(problem=problem, serves_own_loader=False)
    scored = _watch_own_step(module, data)
    unconfirmed, reasons = [], []
    for route in _candidates(module, data, scored):
        try:
            is_confirmed = _try_route(module, data, scored, route)
        except _BadRoute as reason:
            reasons.append(str(reason))
            continue
        if is_confirmed:
            return route
        unconfirmed.append(route)
    # A predict_step declares what to serve, even if no other step feeds the network so.
    if unconfirmed:
        return unconfirmed[0]
    route = next(_candidates(module, data, scored))
    route.problem, route.answers = f"{name}'s {reasons[0]}", "own"
    route.serves_own_loader = has_step and not reasons[0].startswith(_unprepared_message(scored))
    return route


def _watch_own_step(module: Any, data: Data) -> _WatchedStep:
    """Watches the first of the module's steps that uses its network."""
    scored = None
    for step, split in _STEPS.items():
        if overrides(module, step) and split in data.splits:
            batch = _first_batch(data, split)
            watch, targets, hooked = watch_step(module, data.datamodule, copy.deepcopy(batch), step)
            scored = _WatchedStep(step, batch, hooked, watch, targets)
            if watch.saw_network:
                break
    assert scored is not None, "A module that has trained has a training_step."
    return scored


def _first_batch(data: Data, name: str) -> Any:
    split = data.splits[name]
    if hasattr(split, "loader_batches"):
        for first in split.loader_batches(Plan(ROWS)):
            return first.original
        raise _BadRoute(f"the {name} loader gives no batch outside training.")
    batch = next(split.batches(Plan(ROWS)))
    return [batch.inputs, batch.targets] if batch.original is None else batch.original


def _candidates(module: Any, data: Data, scored: _WatchedStep) -> Iterator[Route]:
    """Yields the routes that the module may be written for, with Lightning's own first."""
    datamodule = data.datamodule
    datamodule_has_hooks = has_batch_hooks(datamodule)
    has_hooks = datamodule_has_hooks or has_batch_hooks(module)
    # Prediction needs no data, unless the DataModule has hooks or the module reads it.
    uses = [True] if datamodule_has_hooks else [False] if datamodule is None else [False, True]
    layouts = _layouts(data, scored.batch)
    for uses_datamodule in uses:
        route = Route(hooks=has_hooks, datamodule=uses_datamodule, layout=layouts[0])
        if not overrides(module, "predict_step"):
            yield route
            continue
        for layout in layouts:
            yield route.model_copy(update={"step": "predict_step", "layout": layout})
    if has_hooks and not overrides(module, "predict_step"):
        yield Route(layout=layouts[0])  # Its `forward` may do the hooks' work itself.


def _layouts(data: Data, batch: Any) -> list[Layout | None]:
    """Returns the batch's own layout, and those of loaders that have no targets."""
    inputs = forward_inputs(data.schema, batch)
    if data.sample is None or not isinstance(inputs, torch.Tensor | NamedTensors):
        return [None]
    named = inputs if isinstance(inputs, dict) else {"": inputs}
    return [layout_of(form, named) for form in (batch, inputs, [inputs])]


def _try_route(module: Any, data: Data, scored: _WatchedStep, route: Route) -> bool:
    """Completes the route. Returns whether it feeds the network as the module's own step does."""
    schema, served = data.schema, Served(module, data.schema, route, data.datamodule)
    inputs = forward_inputs(schema, scored.batch)
    batch = scored.batch if route.layout is None else as_batch(route.layout, inputs)
    advice = _WRITE_STEP.format(step=scored.step)
    try:
        with isolated_randomness(0), Watch(module) as watch:
            (outputs,) = step_outputs(served, [copy.deepcopy(batch)])
    except Exception as error:  # The user's step may be written for another kind of batch.
        advice = advice if route.step == "forward" else "Let it take such a batch."
        raise _BadRoute(
            f"`{route.step}` fails on a batch like {scored.step}'s: {_cause(error)} {advice}"
        ) from error
    is_confirmed = watch.fed_as_in(scored.watch)
    if route.step == "forward" and not is_confirmed:
        raise _BadRoute(
            f"`forward` is not seen to give its network what {scored.step} does. {advice}"
        )
    if not is_confirmed and _skips_preparation(schema, scored, watch):
        raise _BadRoute(
            f"{_unprepared_message(scored)} Prepare them in `predict_step` in the same way."
        )
    if route.step == "predict_step":
        route.answers = _kind_of_answers(schema, outputs, watch)
    if route.layout is None:
        route.problem = (
            "the data's batches do not begin with a tensor, so there is no form to give rows in."
        )
    elif route.step == "predict_step":
        _omit_unusable(served, inputs, outputs)
    return is_confirmed


def _unprepared_message(scored: _WatchedStep) -> str:
    return f"`predict_step` gives its network the inputs as they are, and {scored.step} does not."


def _skips_preparation(schema: Schema, scored: _WatchedStep, served: Watch) -> bool:
    """Returns whether the step prepares its inputs for the network, and the route does not."""
    outputs = [call.output for call in scored.watch.forward_calls] or [scored.watch.last_output]
    is_supervised = any(
        output is not None
        and output.ndim
        and targets_for(schema, output, scored.hooked) is not None
        for output in outputs
    )
    inputs = summarise(forward_inputs(schema, scored.hooked))
    step_calls = scored.watch.layer_calls.get(next(iter(served.layer_calls), served.module), [])
    if step_calls and all(call.was_given(inputs) for call in step_calls):
        return False  # The step prepares nothing. Dropout that stays on makes later layers differ.
    first_calls = served.forward_calls or next(iter(served.layer_calls.values()), [])
    is_unchanged = bool(inputs) and all(call.was_given(inputs) for call in first_calls)
    is_evaluation = scored.step != "training_step"  # A training step may augment.
    return is_evaluation and is_supervised and bool(first_calls) and is_unchanged


def _kind_of_answers(schema: Schema, outputs: Any, watch: Watch) -> Any:
    """Tells logits from probabilities by comparing them with what the network gave."""
    task = task_of(schema)
    if not isinstance(outputs, torch.Tensor) or not outputs.ndim:
        return _own_answers(schema)
    if not outputs.is_floating_point():
        is_index = task.has_classes and outputs.ndim == 1 and int(outputs.max()) < schema.outputs
        has_numbers = bool(schema.labels) and not task.text_labels
        return "classes" if is_index and has_numbers and int(outputs.min()) >= 0 else "own"
    if not task.fits(outputs):
        return _own_answers(schema)
    if task.predicts_amounts:
        return "scores"
    given = [watch.last_output, *(call.output for call in watch.forward_calls)]
    logits = [output for output in given if output is not None and output.is_floating_point()]
    is_by_class = task.has_classes and outputs.shape[1:] == (schema.outputs,)
    if is_by_class and any(are_close(outputs, output.softmax(-1)) for output in logits):
        return "probabilities"
    return "scores" if any(are_close(outputs, output) for output in logits) else "own"


def _own_answers(schema: Schema) -> str:
    if {*schema.target_mean} != {0} or {*schema.target_scale} != {1}:
        raise _BadRoute(
            "`predict_step` must return one tensor of shape [rows, targets]. Built-in data "
            "scales the targets, and only such answers can be scaled back."
        )
    return "own"


def _omit_unusable(served: Served, inputs: Any, outputs: Any) -> None:
    """Leaves out the outputs that depend on the targets, or lack a value for each row."""
    route = served.route
    rows = len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)
    with isolated_randomness(0):
        (again,) = step_outputs(served, [as_batch(route.layout, inputs, fill=1)])
    columns, with_other_targets = by_column(outputs), by_column(again)
    route.omitted = [
        name
        for name, values in columns.items()
        if not (_has_rows(values, rows) and _are_same(values, with_other_targets.get(name)))
    ]
    if len(route.omitted) == len(columns):
        raise _BadRoute(
            "`predict_step` returns nothing that has a value for each row and follows from the "
            "inputs alone. Return the answers, and do not read the targets."
        )


def _has_rows(values: Any, rows: int) -> bool:
    is_array = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    return is_array and len(values) == rows


def _are_same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and are_close(first, second)
    return repr(first) == repr(second)


def _cause(error: Exception) -> str:
    if isinstance(error, _BadRoute):
        return str(error)
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {first_line.rstrip('.:')}."
