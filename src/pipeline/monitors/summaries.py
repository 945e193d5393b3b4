"""Norms of the gradient, the weights and the update."""

from typing import Any

import torch

from pipeline.plugin.monitor import Monitor, MonitorContext, StepReport


def gradients(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Each gradient by its parameter's name; of a sparse one, the stored values."""
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: g.coalesce().values() if g.is_sparse else g for name, g in found.items()}


class SummariesMonitor(Monitor):
    def __init__(self, context: MonitorContext, interval: int, per_parameter: bool) -> None:
        self._context = context
        self._interval = interval
        self._per_parameter = per_parameter
        self._before: dict[str, torch.Tensor] = {}
        """The weights before the update that is next to be summarised; held for one step."""

    def on_start(self, step: int) -> None:
        if (step + 1) % self._interval:
            self._before = {}
        elif not self._before:
            self._remember()

    def on_step(self, report: StepReport) -> None:
        if report.step % self._interval == 0:
            self._summarise()
        if (report.step + 1) % self._interval == 0:
            self._remember()

    def _weights(self) -> dict[str, torch.Tensor]:
        return {name: value.detach() for name, value in self._context.model.named_parameters()}

    def _remember(self) -> None:
        self._before = {name: value.clone() for name, value in self._weights().items()}

    def _summarise(self) -> None:
        weights = self._weights()
        updates = {n: weights[n] - old.to(weights[n].device) for n, old in self._before.items()}
        self._before = {}
        kinds = {"gradient": gradients(self._context.model), "weight": weights, "update": updates}
        metrics = {}
        for kind, tensors in kinds.items():
            if tensors:
                norms = torch.stack([value.float().norm() for value in tensors.values()]).cpu()
                key = f"summaries/{kind}_norm"
                metrics[key] = float(norms.norm())
                if self._per_parameter:
                    named = zip(tensors, norms.tolist(), strict=True)
                    metrics |= {f"{key}/{name}": norm for name, norm in named}
        self._context.log(metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"before": self._before}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._before = state["before"]
