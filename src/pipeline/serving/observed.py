"""The usual metrics of a user's LightningModule, from what its own steps make the network give."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from pipeline.compat.lightning import overrides
from pipeline.data.custom.batches import convert, inputs_and_targets
from pipeline.data.randomness import isolated_randomness
from pipeline.plugin.data import Batch
from pipeline.plugin.schema import Schema
from pipeline.serving.watch import Call, Watch, are_close, summarise
from pipeline.tasks import task_of


class Observer:
    """Follows one validation or test pass. Call `start` and `finish` around each step."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._watching = ExitStack()
        self._watch: Watch | None = None
        self._head: nn.Module | None = None
        """The layer whose output `forward` returns, for steps that call the layers themselves."""
        self._batches: list[Batch] = []
        self._is_readable = True

    def start(self, module: nn.Module) -> None:
        self.close()
        self._watch = None
        if self._is_readable and self._schema.task and overrides(module, "forward"):
            self._watch = self._watching.enter_context(Watch(module, self._head))

    def close(self) -> None:
        self._watching.close()

    def finish(self, module: nn.Module, batch: Any, weights: torch.Tensor | None = None) -> None:
        """`batch` is the one that the step got, after the batch hooks."""
        self.close()
        step, self._watch = self._watch, None
        if step is None:
            return
        outputs = self._outputs(module, batch, step)
        if outputs is not None and len(outputs) == 0:  # A hook may drop every row.
            return
        targets = None if outputs is None else targets_for(self._schema, outputs, batch)
        if outputs is None or targets is None:
            # Metrics of only some of the batches would mislead.
            self._is_readable, self._batches = False, []
            return
        rows = len(targets)
        weight = float(rows if weights is None else weights.sum())
        self._batches.append(Batch(outputs.float().cpu(), targets.cpu(), weights, rows, weight))

    @property
    def batches(self) -> list[Batch] | None:
        """With the network's outputs in place of the inputs. None unless they answer the task."""
        return self._batches or None

    def _outputs(self, module: nn.Module, batch: Any, step: Watch) -> torch.Tensor | None:
        inputs = inputs_of(batch)
        if step.forward_calls:
            given = summarise(inputs)
            # Of several calls, as for a flipped copy, the one on the batch itself is the answer.
            plain = [call for call in step.forward_calls if given and call.was_given(given)]
            return _only_output(plain[:1] or step.forward_calls)
        if self._head is not None:
            return _only_output(step.layer_calls.get(self._head, []))
        return self._outputs_of_forward(module, inputs, step)

    def _outputs_of_forward(
        self, module: nn.Module, inputs: Any, step: Watch
    ) -> torch.Tensor | None:
        """For a step that calls the layers itself. `forward` counts if it feeds them the same."""
        try:
            with torch.no_grad(), isolated_randomness(0), Watch(module) as watch:
                outputs = module(inputs)
        except Exception:  # The user's `forward` may be meant for other inputs.
            return None
        if not isinstance(outputs, torch.Tensor) or not outputs.ndim:
            return None
        if watch.last_output is not None and are_close(outputs, watch.last_output):
            self._head = watch.last_layer
        if watch.fed_as_in(step):
            return outputs
        # The step prepares its inputs in another way, but it may end in the same layer.
        if self._head is not None and step.last_layer is self._head:
            return step.last_output if _have_same_inputs(step.layer_calls[self._head]) else None
        return None


def inputs_of(batch: Any) -> Any:
    return inputs_and_targets(batch)[0]


def targets_for(schema: Schema, outputs: torch.Tensor, batch: Any) -> torch.Tensor | None:
    """Returns the batch's targets as the metrics read them, if the outputs are answers to them."""
    if schema.task is None or not outputs.is_floating_point():
        return None
    task, rows = task_of(schema), len(outputs)
    if isinstance(batch, list | tuple):
        candidates = list(batch[1:])  # A hook may put one-hot rows before the labels.
    else:
        candidates = [inputs_and_targets(batch)[1]] if isinstance(batch, Mapping) else []
    for targets in candidates:
        if not isinstance(targets, torch.Tensor) or targets.shape[:1] != (rows,):
            continue
        if outputs.ndim > 2:  # There is a target for each token.
            is_fit = not targets.is_floating_point()
        else:
            is_fit = targets[0].numel() == (1 if task.has_classes else schema.outputs)
            targets = convert(schema, (outputs, targets))[1] if is_fit else targets
        if is_fit and outputs.shape == task.output_shape(targets):
            return targets
    return None


def _have_same_inputs(calls: list[Call]) -> bool:
    return all(call.was_given(calls[0].inputs) for call in calls[1:])


def _only_output(calls: list[Call]) -> torch.Tensor | None:
    """Returns the first call's output, unless the calls differ in their inputs."""
    if not calls or not _have_same_inputs(calls):
        return None
    output: torch.Tensor | None = calls[0].output
    return output if output is not None and output.ndim else None
