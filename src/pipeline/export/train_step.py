"""One training step as a pure function of tensors, and its trace."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from pipeline.compat.torch import decompositions
from pipeline.export.answers import Answering, to_tensor
from pipeline.models.loss import build_loss
from pipeline.optim.groups import parameter_groups
from pipeline.optim.rule import apply_rule, initial_state
from pipeline.optim.rule_spec import UpdateRuleSpec
from pipeline.optim.update import Update, clipper
from pipeline.plugin.exporter import ExportContext

Tensors = dict[str, Tensor]


class Step:
    """Takes the state, a batch and `lr` by name, and gives `new/<name>` and `loss`."""

    def __init__(self, context: ExportContext, row_weights: bool) -> None:
        config, rule = context.config, context.config.optimizer
        assert isinstance(rule, UpdateRuleSpec)
        self.context, self.rule, self.row_weights = context, rule, row_weights
        self.model = copy.deepcopy(context.model).train()
        self.scaling = Answering(self.model, context.schema)
        self.task = self.scaling.task
        self.loss = build_loss(config.model, context.schema)
        self.groups = parameter_groups(rule, self.model)
        self.clip = clipper(config.trainer)

        stored = self.model.state_dict()
        tensors = itertools.chain(self.model.named_parameters(), self.model.named_buffers())
        self.state = {f"model/{n}": v.detach().clone() for n, v in tensors if n in stored}
        self.trained = [name for group in self.groups for name in group["param_names"]]
        self.slots: dict[str, list[str]] = {}
        for name in self.trained:
            first = initial_state(rule, self.state[f"model/{name}"])
            self.slots[name] = list(first)
            self.state |= {f"optimizer/{name}/{slot}": value for slot, value in first.items()}
        self.state["step"] = torch.tensor(0)

    def example(self, rows: int) -> Tensors:
        """A batch of real inputs with made-up targets, and the configured rates."""
        values = to_tensor(self.context.schema, self.context.sample)
        batch = {"inputs": values[torch.arange(rows) % len(values)]}
        batch["targets"] = self.task.unscale(self.task.example_targets(rows))
        if self.row_weights:
            batch["weights"] = torch.linspace(1, 2, rows)
        return batch | {"lr": torch.tensor([group["lr"] for group in self.groups])}

    def __call__(self, given: Tensors) -> Tensors:
        # Copies, since batch norm updates its buffers in place.
        new = {name: given[name].detach().clone() for name in self.state}
        new["step"] = given["step"] + 1
        optimizer = _Rule(self, new, given["lr"].double())
        loss = Update(optimizer, clip=self.clip).step(lambda: self._loss(new, given))
        return {f"new/{n}": v.detach().to(given[n].dtype) for n, v in new.items()} | {"loss": loss}

    def _loss(self, state: Tensors, batch: Tensors) -> Tensor:
        tensors = {n.removeprefix("model/"): v for n, v in state.items() if n.startswith("model/")}
        inputs, targets = self.scaling.normalise(batch["inputs"]), self.task.scale(batch["targets"])
        outputs = torch.func.functional_call(self.model, tensors, (inputs,))
        return self.loss(outputs, targets, batch.get("weights"))


class _Rule:
    """The update rule as an optimizer that replaces the tensors in `state`, for tracing."""

    def __init__(self, step: Step, state: Tensors, rates: Tensor) -> None:
        self.rule, self.slots, self.state = step.rule, step.slots, state
        self.param_groups: list[dict[str, Any]] = []
        for index, group in enumerate(step.groups):
            params = [state[f"model/{name}"].requires_grad_() for name in group["param_names"]]
            self.param_groups.append(group | {"params": params, "lr": rates[index]})

    def zero_grad(self) -> None:
        """The parameters are new copies, without gradients."""

    def step(self, closure: Callable[[], Tensor]) -> None:
        closure()
        count = self.state["step"].double()
        for group in self.param_groups:
            lr, decay = group["lr"], group["weight_decay"]
            for name, param in zip(group["param_names"], group["params"], strict=True):
                if param.grad is not None:
                    keys = {slot: f"optimizer/{name}/{slot}" for slot in self.slots[name]}
                    own = {slot: self.state[key] for slot, key in keys.items()}
                    self.state[f"model/{name}"], own = apply_rule(
                        self.rule, param.detach(), param.grad, own, lr, count, decay
                    )
                    self.state |= {key: own[slot] for slot, key in keys.items()}


def trace(step: Step) -> torch.export.ExportedProgram:
    """torch.export cannot follow a backward pass, so `make_fx` first unrolls it into plain ops."""
    # `make_fx` takes equal sizes for the same size, so the batch gets one that nothing else has.
    taken = {size for value in (step.state | step.example(2)).values() for size in value.shape}
    given = step.state | step.example(next(n for n in itertools.count(5) if n not in taken))
    graph = make_fx(lambda given: step(given), None, "symbolic", _allow_non_fake_inputs=True)(given)
    rows = {0: torch.export.Dim.DYNAMIC}
    shapes = {name: None if name in (*step.state, "lr") else rows for name in given}
    program = torch.export.export(graph, (given,), dynamic_shapes=(shapes,), strict=False)
    # The ONNX converter takes batch norm to be in eval mode, and the rows that cross-entropy
    # averages over to be one. So it gets the plain arithmetic of both.
    table = decompositions(
        ["_native_batch_norm_legit_functional", "nll_loss_forward", "nll_loss2d_forward"]
    )
    plain: torch.export.ExportedProgram = program.run_decompositions(table)
    for node in plain.graph.nodes:
        node.meta.pop("stack_trace", None)  # Paths and source lines of this machine.
    return plain
