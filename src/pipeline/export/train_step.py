"""One training step as a pure function of tensors, and its trace."""

import copy
import itertools

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from pipeline.export.answers import Answering, to_tensor
from pipeline.models.loss import build_loss
from pipeline.optim.groups import parameter_groups
from pipeline.optim.rule import apply_rule, initial_state
from pipeline.optim.rule_spec import UpdateRuleSpec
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
        self.loss = build_loss(config.model, context.schema)
        self.groups = parameter_groups(rule, self.model)
        self.clip: float | None = getattr(config.trainer, "gradient_clip_val", None)
        self.clips_values = getattr(config.trainer, "gradient_clip_algorithm", None) == "value"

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
        schema = self.context.schema
        values = to_tensor(schema, self.context.sample)
        batch = {"inputs": values[torch.arange(rows) % len(values)]}
        if schema.task == "regression":
            targets = self.scaling.target_mean + self.scaling.target_scale
            batch["targets"] = targets.expand(rows, schema.outputs).clone()
        elif schema.task == "next_token":
            batch["targets"] = batch["inputs"].roll(-1, 1)
        else:
            batch["targets"] = torch.arange(rows) % schema.outputs
        if self.row_weights:
            batch["weights"] = torch.linspace(1, 2, rows)
        return batch | {"lr": torch.tensor([group["lr"] for group in self.groups])}

    def __call__(self, given: Tensors) -> Tensors:
        # Copies, since batch norm updates its buffers in place.
        new = {name: given[name].detach().clone() for name in self.state}
        loss, grads = self._gradients(new, given)
        new["step"] = given["step"] + 1
        step, rates = new["step"].double(), given["lr"].double()
        for index, group in enumerate(self.groups):
            for name in filter(grads.__contains__, group["param_names"]):
                keys = {slot: f"optimizer/{name}/{slot}" for slot in self.slots[name]}
                state = {slot: given[key] for slot, key in keys.items()}
                param, decay = given[f"model/{name}"], group["weight_decay"]
                new[f"model/{name}"], state = apply_rule(
                    self.rule, param, grads[name], state, rates[index], step, decay
                )
                new |= {key: state[slot] for slot, key in keys.items()}
        return {f"new/{n}": v.detach().to(given[n].dtype) for n, v in new.items()} | {"loss": loss}

    @torch.enable_grad()
    def _gradients(self, state: Tensors, batch: Tensors) -> tuple[Tensor, Tensors]:
        tensors = {n.removeprefix("model/"): v for n, v in state.items() if n.startswith("model/")}
        params = [tensors[name].requires_grad_() for name in self.trained]
        inputs, targets = self.scaling.normalise(batch["inputs"]), batch["targets"]
        if self.context.schema.task == "regression":
            targets = ((targets - self.scaling.target_mean) / self.scaling.target_scale).float()
        outputs = torch.func.functional_call(self.model, tensors, (inputs,))
        loss = self.loss(outputs, targets, batch.get("weights"))
        found = torch.autograd.grad(loss, params, allow_unused=True)
        grads = {n: g for n, g in zip(self.trained, found, strict=True) if g is not None}
        return loss.detach(), self._clipped(grads)

    def _clipped(self, grads: Tensors) -> Tensors:
        if not self.clip:
            return grads
        if self.clips_values:
            return {name: grad.clamp(-self.clip, self.clip) for name, grad in grads.items()}
        norm = torch.stack([grad.square().sum() for grad in grads.values()]).sum().sqrt()
        factor = (self.clip / (norm + 1e-6)).clamp(max=1)
        return {name: grad * factor for name, grad in grads.items()}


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
    aten = torch.ops.aten
    misread = [aten._native_batch_norm_legit_functional, aten.nll_loss_forward]
    table = get_decompositions([*misread, aten.nll_loss2d_forward])
    plain: torch.export.ExportedProgram = program.run_decompositions(table)
    for node in plain.graph.nodes:
        node.meta.pop("stack_trace", None)  # Paths and source lines of this machine.
    return plain
