"""The `train_step` format: forward, backward and update as one graph, checked against PyTorch."""

import copy
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.export.torch_program import explained, to_onnx, write_encoder
from pipeline.components.export.verify import Answering, require_sample, to_tensor
from pipeline.components.models.check import is_lightning_module
from pipeline.components.models.loss import build_loss
from pipeline.components.optim.groups import parameter_groups
from pipeline.components.optim.roles import Setup
from pipeline.components.optim.rule import apply_rule, initial_state
from pipeline.components.optim.rule_spec import UpdateRuleSpec
from pipeline.components.optim.update import Update, clipper
from pipeline.components.serving.route import Served
from pipeline.core.compat.torch import decompositions
from pipeline.core.console import warn
from pipeline.core.errors import RunError
from pipeline.core.plugin.exporter import ExportContext

Tensors = dict[str, Tensor]
Runner = Callable[[Tensors], Tensors]
CHECKED_BATCH_SIZES = (11, 37, 4)
_FIX = "Leave this format out with '~exporter.train_step'."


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
        setup = Setup.of(config, self.model, context.schema, context.sample)
        self.groups = parameter_groups(rule, self.model, setup)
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
        """Returns a batch of real inputs with made-up targets, and the configured rates."""
        values = to_tensor(self.context.schema, self.context.sample)
        batch = {"inputs": values[torch.arange(rows) % len(values)]}
        batch["targets"] = self.task.unscale(self.task.example_targets(rows))
        if self.row_weights:
            batch["weights"] = torch.linspace(1, 2, rows)
        return batch | {"lr": torch.tensor([group["lr"] for group in self.groups])}

    def __call__(self, given: Tensors) -> Tensors:
        # The state is copied, since batch norm updates its buffers in place.
        new = {name: given[name].detach().clone() for name in self.state}
        new["step"] = given["step"] + 1
        optimizer: Any = _Rule(self, new, given["lr"].double())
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
        """Does nothing, since the parameters are new copies without gradients."""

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


def _trace(step: Step) -> torch.export.ExportedProgram:
    """Traces the step. `make_fx` first unrolls the backward pass, which torch.export cannot."""
    # `make_fx` takes equal sizes for the same size, so the batch gets one that nothing else has.
    taken = {size for value in (step.state | step.example(2)).values() for size in value.shape}
    given = step.state | step.example(next(n for n in itertools.count(5) if n not in taken))
    graph = make_fx(lambda given: step(given), None, "symbolic", _allow_non_fake_inputs=True)(given)
    rows = {0: torch.export.Dim.DYNAMIC}
    shapes = {name: None if name in (*step.state, "lr") else rows for name in given}
    program = torch.export.export(graph, (given,), dynamic_shapes=(shapes,), strict=False)
    # The ONNX converter takes batch norm to be in eval mode, and the rows that cross-entropy
    # averages over to be one. ONNX Runtime removes a dropout whose mask no gradient needs.
    # So they get the plain arithmetic of all three.
    losses = ["nll_loss_forward", "nll_loss2d_forward"]
    table = decompositions(["_native_batch_norm_legit_functional", "native_dropout", *losses])
    plain: torch.export.ExportedProgram = program.run_decompositions(table)
    for node in plain.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return plain


def write(context: ExportContext, onnx: bool | None, row_weights: bool) -> Path:
    require_sample(context)
    if is_lightning_module(context.model) or isinstance(context.model, Served):
        raise RunError(
            "a LightningModule's own training_step cannot be traced, nor can a DataModule's "
            f"batch hooks. {_FIX}"
        )
    if context.schema.named_inputs:
        raise RunError(f"the training step takes one input tensor, and not named ones. {_FIX}")
    folder = context.path / "train_step"
    folder.mkdir()
    step = Step(context, row_weights)
    with explained("the training step cannot be traced", _FIX):
        program = _trace(step)
    if onnx is not False:
        try:
            converted = _write_onnx(program, step, folder / "step.onnx")
        except RunError as error:
            if onnx:
                raise
            (folder / "step.onnx").unlink(missing_ok=True)
            warn(f"exporter=train_step writes step.pt2 alone: {str(error).splitlines()[0]}")
        else:
            _verify(converted, step)
    with explained("the training step cannot be saved", _FIX):
        program.example_inputs = None  # They hold training rows, and would be stored as a pickle.
        torch.export.save(program, folder / "step.pt2")
        reloaded = torch.export.load(folder / "step.pt2").module()
    _verify(reloaded, step)

    np.savez(folder / "state.npz", allow_pickle=False, **_arrays(step.state))
    groups = [{"lr": group["lr"], "parameters": group["param_names"]} for group in step.groups]
    description = {"groups": groups, "labels": context.schema.labels}
    (folder / "step.json").write_text(json.dumps(description, indent=2) + "\n")
    write_encoder(context.schema, folder)
    return folder


def _write_onnx(program: torch.export.ExportedProgram, step: Step, path: Path) -> Runner:
    import onnxruntime

    outputs = list(program.call_spec.out_spec.context)
    with explained("the step cannot be converted to ONNX", "Set exporter.train_step.onnx=false."):
        inputs = [*step.state, *step.example(2)]
        model = to_onnx(program, input_names=inputs, output_names=outputs)
        path.write_bytes(model.SerializeToString())
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(given: Tensors) -> Tensors:
        results = session.run(outputs, _arrays(given))
        return dict(zip(outputs, map(torch.from_numpy, results), strict=True))

    return run


def _arrays(tensors: Tensors) -> dict[str, np.ndarray]:
    return {name: value.numpy() for name, value in tensors.items()}


def _verify(exported: Runner, step: Step) -> None:
    """Raises RunError unless the exported step agrees with PyTorch.

    The trained weights are not compared, since Adam magnifies the rounding of a zero gradient. An
    error in them shows in the next step's loss, as each side goes on from its own state.
    """
    with explained("the exported step does not run", _FIX):
        given = _loop(exported, step, seed=0)
        expected, again = (_loop(step, step, seed) for seed in (0, 1))
    for name, value in expected.items():
        if np.array_equal(value, again[name]):
            allowed = 1e-5 + 1e-3 * np.abs(value).max(initial=0)
            agrees = np.allclose(given[name], value, rtol=0, atol=allowed)
        else:  # Dropout draws other masks in another runtime.
            agrees = np.array_equal(np.isfinite(given[name]), np.isfinite(value))
        if not agrees:
            raise RunError(f"the exported step differs from PyTorch in {name}.")


def _loop(run: Runner, step: Step, seed: int) -> dict[str, np.ndarray]:
    """Runs a few steps, and returns the state after the first and the loss of each."""
    state, seen = step.state, {}
    with isolated_randomness(seed):
        for count, rows in enumerate(CHECKED_BATCH_SIZES, 1):
            results = run(state | step.example(rows))
            state = {name: results[f"new/{name}"] for name in state}
            if count == 1:
                seen = {
                    n: v for n, v in state.items() if n.removeprefix("model/") not in step.slots
                }
            seen[f"the loss of step {count}"] = results["loss"]
    return _arrays({name: value.double() for name, value in seen.items()})
