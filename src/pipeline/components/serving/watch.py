"""Records what a module's `forward` and its layers are given while one of its steps runs.

`Observer` uses this to collect the network's outputs, from which the usual metrics are computed.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pipeline.components.data.custom.batches import convert, inputs_and_targets
from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.tasks import task_of
from pipeline.core.compat.lightning import overrides
from pipeline.core.compat.torch import tree_leaves
from pipeline.core.plugin.data import Batch, Schema

KEPT_VALUES = 1024
# With a large prime as the stride, the kept values come from all over a tensor.
_STRIDE = 2_654_435_761


def are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether two tensors are equal but for rounding, relative to the largest value."""
    if first.shape != second.shape:
        return False
    first, second = first.cpu().double(), second.cpu().double()
    largest = float(second.abs().nan_to_num(posinf=0).max()) if second.numel() else 0.0
    return torch.allclose(first, second, rtol=0, atol=1e-5 * largest, equal_nan=True)


class TensorSummary:
    """A few of a tensor's values, to recognise it by. Whole inputs would fill the memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape = tensor.shape
        self.values = tensor.detach().flatten()
        if len(self.values) > KEPT_VALUES:
            places = torch.arange(KEPT_VALUES, device=tensor.device) * _STRIDE
            self.values = self.values[places % len(self.values)]
        else:
            self.values = self.values.clone()

    def matches(self, other: "TensorSummary") -> bool:
        return self.shape == other.shape and are_close(self.values, other.values)


def summarise(value: Any) -> list[TensorSummary]:
    """Returns a summary of each dense tensor in a nest of lists, tuples and dicts."""
    if isinstance(value, dict):
        value = dict(value)  # Torch does not look into a subclass.
    leaves = tree_leaves(value)
    found = [summary for leaf in leaves if isinstance(leaf, dict) for summary in summarise(leaf)]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return found + [
        TensorSummary(t) for t in tensors if t.layout == torch.strided and not t.is_nested
    ]


@dataclass
class Call:
    inputs: list[TensorSummary]
    output: Any = None

    def was_given(self, inputs: list[TensorSummary]) -> bool:
        """Returns whether the call got these inputs. It may have got more, such as labels."""
        return all(any(wanted.matches(given) for given in self.inputs) for wanted in inputs)


class Watch:
    """Records a module's calls inside a `with` block, and removes its hooks afterwards."""

    def __init__(self, module: nn.Module, keep_outputs_of: nn.Module | None = None) -> None:
        self.module = module
        self.forward_calls: list[Call] = []
        self.layer_calls: dict[nn.Module, list[Call]] = defaultdict(list)
        """The calls of each layer that has weights of its own."""
        self.last_layer: nn.Module | None = None
        self.last_output: torch.Tensor | None = None
        self._keep_outputs_of = keep_outputs_of
        self._undo = ExitStack()

    def __reduce__(self) -> Any:
        """Keeps a watched network picklable, or Lightning would delete it from `hparams`."""
        return Watch, (nn.Module(),)

    def __enter__(self) -> "Watch":
        for layer in self.module.modules():
            has_weights = next(layer.parameters(recurse=False), None) is not None
            is_scripted = isinstance(layer, torch.jit.ScriptModule)  # It takes no hooks.
            if has_weights and layer is not self.module and not is_scripted:
                before = layer.register_forward_pre_hook(self._before_layer, with_kwargs=True)
                self._undo.enter_context(before)
                self._undo.enter_context(layer.register_forward_hook(self._after_layer))
        # `forward` is wrapped, because a hook would miss a direct call of `self.forward(x)`.
        self._undo.enter_context(
            replaced(self.module, forward=self._recording(self.module.forward))
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def fed_as_in(self, step: "Watch") -> bool:
        """Returns whether the network got the inputs here that it got in the step."""
        for call in self.forward_calls:
            if call.inputs and any(other.was_given(call.inputs) for other in step.forward_calls):
                return True
        shared = self.layer_calls.keys() & step.layer_calls.keys()
        return bool(shared) and all(
            any(
                call.was_given(self.layer_calls[layer][0].inputs)
                for call in step.layer_calls[layer]
            )
            for layer in shared
        )

    @property
    def saw_network(self) -> bool:
        return bool(self.forward_calls or self.layer_calls)

    def _recording(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def record(*args: Any, **kwargs: Any) -> Any:
            inputs = summarise([args, kwargs])
            output = forward(*args, **kwargs)
            self.forward_calls.append(Call(inputs, _copied(output)))
            return output

        return record

    def _before_layer(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self.layer_calls[layer].append(Call(summarise([args, kwargs])))

    def _after_layer(self, layer: nn.Module, _args: Any, output: Any) -> None:
        self.last_layer, self.last_output = layer, _copied(output)
        if layer is self._keep_outputs_of:
            self.layer_calls[layer][-1].output = self.last_output


def _copied(output: Any) -> torch.Tensor | None:
    """Returns a copy of a tensor output, since the step may go on to change it in place."""
    return output.detach().clone() if isinstance(output, torch.Tensor) else None


def replaced(owner: Any, **methods: Any) -> ExitStack:
    """Gives one object other methods, until the returned context ends."""
    undo, attributes = ExitStack(), vars(owner)
    for name, method in methods.items():
        if name in attributes:
            undo.callback(attributes.__setitem__, name, attributes[name])
        else:
            undo.callback(attributes.pop, name)
        attributes[name] = method
    return undo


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
        """Keeps the step's outputs. `batch` is what the step got, after the batch hooks."""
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
        """The batches with outputs in place of inputs, or None if they do not fit the task."""
        return self._batches or None

    def _outputs(self, module: nn.Module, batch: Any, step: Watch) -> torch.Tensor | None:
        inputs = inputs_and_targets(batch)[0]
        if step.forward_calls:
            given = summarise(inputs)
            # A step may also call it on a flipped copy. The call on the batch itself counts.
            plain = [call for call in step.forward_calls if given and call.was_given(given)]
            return _only_output(plain[:1] or step.forward_calls)
        if self._head is not None:
            return _only_output(step.layer_calls.get(self._head, []))
        return self._outputs_of_forward(module, inputs, step)

    def _outputs_of_forward(
        self, module: nn.Module, inputs: Any, step: Watch
    ) -> torch.Tensor | None:
        """Finds the outputs of a step that calls the layers itself, and not `forward`."""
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
