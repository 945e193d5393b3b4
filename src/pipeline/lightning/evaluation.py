"""Scores a user's LightningModule through its own validation_step or test_step."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch

from pipeline.errors import UserError
from pipeline.evaluation.evaluator import Evaluator, Forward, Loss, build_evaluators, eval_mode
from pipeline.evaluation.sums import Direction
from pipeline.plugin.config import Config
from pipeline.plugin.data import Data, Plan

_STAGE_PREFIX = re.compile(r"^(val|valid|validation|test|train)[_/-]")
_RISES = re.compile(r"acc|f1|auc|auroc|precision|recall|r2|iou|dice|score")
_FALLS = re.compile(r"loss|err|mse|mae|nll|perplexity|ppl")


def evaluators_for(
    config: Config, data: Data, model: torch.nn.Module, loss: Loss
) -> dict[str, Evaluator]:
    """The usual evaluators, or ones that run the model's own steps if it has any."""
    if not _overrides(model, "training_step"):
        return build_evaluators(config, data, loss)
    try:
        usual = build_evaluators(config, data, loss)
    except UserError:
        # The objective may be one that the module logs, which only an evaluation can show.
        objective = f"{config.objective.partition('/')[0]}/loss"
        usual = build_evaluators(config.model_copy(update={"objective": objective}), data, loss)
    return {name: OwnSteps(evaluator) for name, evaluator in usual.items()}


def _overrides(model: torch.nn.Module, method: str) -> bool:
    home = getattr(getattr(type(model), method, None), "__module__", "torch.")
    return not home.startswith(("torch.", "lightning.", "pytorch_lightning.core."))


class OwnSteps(Evaluator):
    """Reports what the module logs, and the usual metrics too where its `forward` gives them."""

    def __init__(self, usual: Evaluator) -> None:
        vars(self).update(vars(usual))
        self._forward_fits: bool | None = None

    def direction(self, metric: str) -> Direction:
        if metric not in self.directions and (_FALLS.search(metric) or _RISES.search(metric)):
            return "min" if _FALLS.search(metric) else "max"
        if metric not in self.directions:
            raise UserError(
                f"{self.name}/{metric}: if your module logs this, make it the objective and say "
                "which way it improves, with direction=max or direction=min."
            )
        return super().direction(metric)

    @torch.no_grad()
    def score(
        self, model: torch.nn.Module, *, forward: Forward | None = None, plot: Path | None = None
    ) -> dict[str, float]:
        usual = super().score(model, forward=forward, plot=plot) if self._fits(model) else {}
        stages = ["test", "validation"] if self.spec.held_out else ["validation"]
        stages += [] if usual else ["training"]
        stage = next((stage for stage in stages if _overrides(model, f"{stage}_step")), None)
        scores = usual | (self._own_scores(model, stage) if stage else {})
        if "loss" not in scores and not self.spec.held_out:
            raise UserError(
                f"{type(model).__name__}.{stage}_step gives no loss. Return it, or log it as "
                "`val_loss`; or train without validation by data.validation=0."
            )
        return scores

    def _fits(self, model: torch.nn.Module) -> bool:
        """Whether `forward` maps inputs to what the task's metrics read."""
        if self._forward_fits is None:
            self._forward_fits = False
            batch = next(self.split.batches(Plan(2)), None)
            if batch and self._schema.task and _overrides(model, "forward"):
                # A forward with another purpose is no fault.
                with suppress(Exception), eval_mode(model):
                    shape = model(batch.inputs.to(cast(torch.device, model.device))).shape
                    rows, *_, outputs = shape
                    self._forward_fits = (rows, outputs) == (batch.rows, self._schema.outputs)
        return self._forward_fits

    def _own_scores(self, module: Any, stage: str) -> dict[str, float]:
        from lightning_fabric.utilities import move_data_to_device

        from pipeline.data.custom.idle_trainer import in_stage

        step, log, rows = getattr(module, f"{stage}_step"), EpochLog(), 0
        takes_index = len(inspect.signature(step).parameters) > 1
        plan = Plan(self._batch_size, every_nth=self.spec.sample_1_of_n, device=module.device)
        scoring = in_stage(module.trainer, "test" if self.spec.held_out else "validation")
        with eval_mode(module), log.in_place_of(module), scoring:
            _call_hooks(module, stage, "start", "epoch_start")
            for index, batch in enumerate(self.split.batches(plan)):
                raw = [batch.inputs, batch.targets] if batch.original is None else batch.original
                raw = move_data_to_device(module.on_before_batch_transfer(raw, 0), module.device)
                raw = module.on_after_batch_transfer(raw, 0)
                log.rows, rows = batch.rows, rows + batch.rows
                returned = step(raw, index) if takes_index else step(raw)
                loss = returned.get("loss") if isinstance(returned, Mapping) else returned
                if isinstance(loss, torch.Tensor) and loss.numel() == 1:
                    log("returned", loss)
            _call_hooks(module, stage, "epoch_end", "end")
        logged = log.compute()
        returned_loss = {"loss": logged.pop("returned")} if "returned" in logged else {}
        named = {_STAGE_PREFIX.sub("", name): value for name, value in logged.items()}
        if self.spec.split == stage == "validation" and not self.spec.path:
            # Under their own names too, for the module's schedules and callbacks to find.
            module.trainer.callback_metrics.update({k: torch.tensor(v) for k, v in logged.items()})
            module.logger.log_metrics(
                {k: v for k, v in logged.items() if not k.startswith(f"{self.name}/")}
            )
        return {"rows": rows} | returned_loss | named


def _call_hooks(module: Any, stage: str, *moments: str) -> None:
    for moment in moments if stage != "training" else ():
        getattr(module, f"on_{stage}_{moment}")()


class EpochLog:
    """Stands in for `self.log`, and reduces over the epoch as Lightning would."""

    def __init__(self) -> None:
        self.rows = 1
        self._values: dict[str, list[tuple[torch.Tensor, int]]] = {}
        self._reductions: dict[str, str] = {}
        self._metrics: dict[str, Any] = {}

    def __call__(self, name: str, value: Any, *_: Any, **options: Any) -> None:
        if hasattr(value, "compute"):
            self._metrics[name] = value
            return
        rows = options.get("batch_size") or self.rows
        self._values.setdefault(name, []).append((torch.as_tensor(value).reshape(()), rows))
        reduction = options.get("reduce_fx", "mean")
        self._reductions[name] = getattr(reduction, "__name__", reduction)

    @contextmanager
    def in_place_of(self, *holders: Any) -> Iterator[None]:
        originals = [(holder.log, holder.log_dict) for holder in holders]
        for holder in holders:
            holder.log, holder.log_dict = self, self._log_dict
        try:
            yield
        finally:
            for holder, original in zip(holders, originals, strict=True):
                holder.log, holder.log_dict = original

    def _log_dict(self, values: Mapping[str, Any], *_: Any, **options: Any) -> None:
        for name, value in values.items():  # A MetricCollection too.
            self(name, value, **options)

    def compute(self) -> dict[str, float]:
        scores = {}
        for name, entries in self._values.items():
            values = torch.tensor([float(value) for value, _ in entries], dtype=torch.float64)
            rows = torch.tensor([rows for _, rows in entries], dtype=torch.float64)
            if self._reductions[name] in ("sum", "min", "max"):
                scores[name] = float(getattr(values, self._reductions[name])())
            else:
                scores[name] = float(values @ rows / rows.sum())
        for name, metric in self._metrics.items():
            # Every rank has seen every row, so a sync would count each again.
            scores[name] = float(inspect.unwrap(metric.compute)())
        for metric in self._metrics.values():
            metric.reset()
        return scores
