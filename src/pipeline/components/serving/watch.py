"""Records what a module's `forward` and its layers are given while one of its steps runs.

`UsualMetrics` uses this to collect the network's outputs, and scores them.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.components.data.custom.batches import inputs_and_targets
from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.evaluation.evaluator import Evaluator, Tally
from pipeline.components.serving.targets import TargetWatch
from pipeline.core.compat.lightning import overrides, replaced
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


class UsualMetrics:
    """Scores the outputs that a user's module gets from its network in one validation or test pass.

    Call `start_step` and `finish_step` around each step, with the batch that the step gets.
    """

    def __init__(self, evaluator: Evaluator, schema: Schema, divides_rows: bool) -> None:
        self._schema, self._divides_rows, self._has_rows = schema, divides_rows, False
        self._tally = Tally(evaluator, torch.device("cpu"), draws=True)
        self._watching = ExitStack()
        self._watches: tuple[Watch, TargetWatch] | None = None
        self._head: nn.Module | None = None
        """The layer whose output `forward` returns, for steps that call the layers themselves."""
        self._is_readable = True
        """Whether every step so far gave answers to its targets. If not, there are no scores."""
        self._held: list[Batch] = []
        """The batches that wait for those of other ranks, where the ranks' scores do not add up."""

    def start_step(self, module: nn.Module, batch: Any) -> None:
        self.close()
        self._watches = None
        if self._is_readable and overrides(module, "forward"):
            self._watches = Watch(module, self._head), TargetWatch(batch)
            self._watching.enter_context(self._watches[0])
            self._watching.enter_context(self._watches[1])

    def close(self) -> None:
        self._watching.close()

    def finish_step(self, module: nn.Module, batch: Any) -> None:
        self.close()
        if self._watches is None:
            return
        (step, used), self._watches = self._watches, None
        outputs = self._outputs(module, batch, step)
        if outputs is not None and len(outputs) == 0:  # A hook may drop every row.
            return
        targets = None if outputs is None else used.answered_by(self._schema, outputs)
        if outputs is None or targets is None:
            self._is_readable = False
            return
        self._has_rows = True
        scored = Batch(outputs.float().cpu(), targets.cpu(), None, len(targets), len(targets))
        if self._divides_rows and not self._tally.adds_up_over_ranks:
            self._held.append(scored)
        else:
            self._add(scored)

    def scores(self) -> dict[str, float]:
        if self._divides_rows:
            self._join_ranks()
        return self._tally.scores() if self._has_rows and self._is_readable else {}

    def draw(self, path: Path | None) -> None:
        if path and self._is_readable:
            self._tally.draw(path)

    def _add(self, batch: Batch) -> None:
        with isolated_randomness(0):  # A user's loss or metric may draw numbers.
            self._tally.add(batch, lambda outputs: outputs)

    def _join_ranks(self) -> None:
        parts: list[Any] = [None] * torch.distributed.get_world_size()
        is_readable = self._has_rows and self._is_readable
        torch.distributed.all_gather_object(parts, self._held if is_readable else None)
        self._divides_rows, self._held = False, []
        if None in parts:
            self._is_readable = False
        elif self._tally.adds_up_over_ranks:
            self._tally.add_other_ranks()
        else:
            for batch in itertools.chain(*parts):
                self._add(batch)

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


def _have_same_inputs(calls: list[Call]) -> bool:
    return all(call.was_given(calls[0].inputs) for call in calls[1:])


def _only_output(calls: list[Call]) -> torch.Tensor | None:
    """Returns the first call's output, unless the calls differ in their inputs."""
    if not calls or not _have_same_inputs(calls):
        return None
    output: torch.Tensor | None = calls[0].output
    return output if output is not None and output.ndim else None
