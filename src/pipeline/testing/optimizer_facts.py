"""What an optimizer supports and costs, beside AdamW."""

import statistics
import time
from typing import Any

import torch

from pipeline.optim.specs import AdamW
from pipeline.plugin.optimizer import OptimizerSpec
from pipeline.testing.problems import Problem
from pipeline.testing.suite import explain

WIDTH = 256
TIMED_STEPS = 20


def optimizer_facts(spec: OptimizerSpec) -> dict[str, str]:
    undecayed = spec.model_copy(update={"weight_decay": 0.0})
    facts = {
        "bf16 weights": _support(spec, dtype=torch.bfloat16),
        "sparse gradients": _support(undecayed, shape="sparse"),
    }
    try:
        own, adamw = _Cost(spec), _Cost(AdamW())
    except Exception as error:
        return facts | {"step time": f"not measured: {explain(error).splitlines()[0]}"}
    passes = f", and {own.passes:.3g} passes over the batch" if own.passes != 1 else ""
    return facts | {
        "step time": f"{own.seconds * 1000:.2f} ms, {own.seconds / adamw.seconds:.1f}x fused "
        f"AdamW's on {own.parameters:,} parameters{passes}",
        "state size": f"{own.state / own.parameters:.1f} bytes a parameter, "
        f"{own.state / adamw.state:.2f}x AdamW's",
    }


def _support(spec: OptimizerSpec, **setting: Any) -> str:
    try:
        before, after = Problem(spec, **setting).losses_around(50)
    except Exception as error:
        return f"no: {str(error.__cause__ or error).strip().partition(chr(10))[0][:120]}"
    return "yes" if after < before else f"no: the loss went from {before:.3g} to {after:.3g}"


class _Cost:
    """Of one update, without the forward and backward passes that it asks for."""

    def __init__(self, spec: OptimizerSpec) -> None:
        problem, passes, steps = Problem(spec, width=WIDTH).train(2), [], []

        def closure() -> Any:
            began = time.perf_counter()
            problem.optimizer.zero_grad()
            problem.update.backward(loss := problem.loss())
            passes.append(time.perf_counter() - began)
            return loss

        for _ in range(TIMED_STEPS):
            began, earlier = time.perf_counter(), len(passes)
            problem.update.apply(closure)
            steps.append(time.perf_counter() - began - sum(passes[earlier:]))
        self.seconds, self.passes = statistics.median(steps), len(passes) / TIMED_STEPS
        self.parameters = len(problem.weights())
        self.state = _size(problem.optimizer.state_dict())


def _size(state: Any) -> int:
    if isinstance(state, dict | list | tuple):
        return sum(map(_size, state.values() if isinstance(state, dict) else state))
    return state.numel() * state.element_size() if isinstance(state, torch.Tensor) else 0
