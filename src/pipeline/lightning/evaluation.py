"""The evaluators of a run whose model, callbacks or loggers take part in Lightning's loops."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch

from pipeline.compat.lightning import Callback, is_instance, overrides
from pipeline.errors import UserError
from pipeline.evaluation.evaluator import eval_mode
from pipeline.lightning.batch_hooks import Hooked, forward_needs_hooks
from pipeline.lightning.feed import Feed, limited_count, loaders_of
from pipeline.lightning.logged_names import is_loss, known_direction, without_stage
from pipeline.lightning.options import TrainerOptions
from pipeline.plugin.config import DEFAULT_OBJECTIVE, TRAINING_LOSS, Config
from pipeline.plugin.data import Batch, Data, Plan, Split

_FIRST_LOADER = "/dataloader_idx_0"


def evaluators(
    spec: TrainerOptions,
    config: Config,
    data: Data,
    model: torch.nn.Module,
    build: Callable[[Config, Data], dict[str, Any]],
) -> dict[str, Any]:
    is_own = is_instance(model, "LightningModule")
    splits = dict(data.splits)
    for name in splits.keys() - {"train"}:
        if (limit := spec.batch_limit(name)) == 0:
            del splits[name]
        elif isinstance(limit, int) or limit < 1:
            splits[name] = Limited(splits[name], limit, config.data.batch_size, name)
    limited, asked = dataclasses.replace(data, splits=splits), config
    if config.objective == DEFAULT_OBJECTIVE and spec.batch_limit("validation") == 0:
        asked = config.model_copy(update={"objective": TRAINING_LOSS})
    try:
        usual = build(asked, limited)
    except UserError:
        if not is_own:
            raise
        # The objective may be one that the module logs, which only an evaluation can show.
        objective = f"{asked.objective.partition('/')[0]}/loss"
        usual = build(asked.model_copy(update={"objective": objective}), limited)
    asks_for_loop = spec.sets_validation_times or spec.num_sanity_val_steps
    if not (is_own or spec.callbacks or spec.loggers or asks_for_loop):
        return usual  # The supervisor scores them, which is faster.
    found = {name: LoopEvaluator(e, config, data, model) for name, e in usual.items()}
    for name in [name for name, e in found.items() if not (e.stage or e.forward_fits(model))]:
        is_objective = config.objective.startswith(f"{name}/")
        if name != found.pop(name).spec.split or (is_objective and config.picked("objective")):
            raise UserError(
                f"eval.{name} cannot be scored: {type(model).__name__} has no validation_step, "
                "and its forward does not map the inputs to the targets."
            )
    return found


class Limited(Split):
    """The first batches of a split."""

    rows = None

    def __init__(self, split: Split, limit: float, batch_size: int, name: str) -> None:
        self.split, self.limit, self.batch_size = split, limit, batch_size
        self.count = limited_count(split, Plan(batch_size), limit, name)

    def batches(self, plan: Plan) -> Iterator[Batch]:
        plan = dataclasses.replace(plan, batch_size=self.batch_size)
        return itertools.islice(self.split.batches(plan), self.count)


class LoopEvaluator:
    """An evaluator, with what one of Lightning's loops needs to go over the same rows."""

    def __init__(self, usual: Any, config: Config, data: Data, model: torch.nn.Module) -> None:
        self.usual, self.config, self.data = usual, config, data
        self.is_own = is_instance(model, "LightningModule")
        is_limited = isinstance(usual.split, Limited)
        self.limit: float = usual.split.limit if is_limited else 1.0
        self.loaders = loaders_of(usual.split.split if is_limited else usual.split)
        self.stage = self._stage(model)
        """The loop that scores it. None: the module has no step for these rows."""
        self.loggers: list[Any] = []
        """Those that training used, if that was in this process."""
        self._forward_fits = None if self.is_own else True
        self._needs_hooks = forward_needs_hooks(self.loaders[0], model, data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.usual, name)

    def _stage(self, model: torch.nn.Module) -> Literal["validate", "test"] | None:
        if self.usual.spec.held_out and (not self.is_own or overrides(model, "test_step")):
            return "test"
        if not self.is_own:
            return "validate"
        if not overrides(model, "validation_step"):
            return None
        # A validation_step that is written for several loaders may not take one, nor the reverse.
        code = getattr(model.validation_step, "__code__", None)
        takes_index = code is None or "dataloader_idx" in code.co_varnames
        return "validate" if takes_index or len(self.loaders) == 1 else None

    def direction(self, metric: str) -> Literal["min", "max"]:
        if not self.is_own or metric in self.usual.directions:
            return self.usual.direction(metric)  # type: ignore[no-any-return]
        known = known_direction(metric)
        if known:
            return known
        is_objective = self.config.objective == f"{self.name}/{metric}"
        key = "direction" if is_objective else "monitor.early_stopping.direction"
        raise UserError(
            f"{self.name}/{metric}: nothing says which way this improves. If your module logs it, "
            f"add {key}=max or {key}=min."
        )

    def score(
        self, model: torch.nn.Module, *, forward: Any = None, plot: Path | None = None
    ) -> dict[str, float]:
        """The usual metrics, where the model's `forward` gives them."""
        if not self.forward_fits(model):
            return {}
        usual = copy.copy(self.usual)
        usual.split = self._hooked(usual.split, model)
        return dict(usual.score(model, forward=forward, plot=plot))

    @torch.no_grad()
    def forward_fits(self, model: Any) -> bool:
        if self._forward_fits is None:
            self._forward_fits, schema = False, self.data.schema
            if schema.task and overrides(model, "forward"):
                # A forward with another purpose is no fault.
                with suppress(Exception), eval_mode(model):
                    batch = next(self._hooked(self.loaders[0], model).batches(Plan(2)))
                    inputs = batch.inputs.to(model.device)
                    if isinstance(inputs, torch.Tensor) and inputs.is_floating_point():
                        inputs = inputs.to(next(model.parameters()).dtype)
                    rows, *_, outputs = model(inputs).shape
                    self._forward_fits = (rows, outputs) == (batch.rows, schema.outputs)
        return self._forward_fits

    def _hooked(self, split: Split, model: Any) -> Split:
        return Hooked(split, model, self.data) if self._needs_hooks else split

    def feeds(self, device: torch.device, stock: bool) -> list[Feed]:
        plan = Plan(self.config.data.batch_size, every_nth=self.spec.sample_1_of_n, device=device)
        return [Feed(split, plan, raw=self.is_own, stock=stock) for split in self.loaders]


def as_loaders(feeds: list[Feed]) -> Any:
    return feeds[0] if len(feeds) == 1 else feeds


class Collector(Callback):
    """Gathers what one validation or test loop logs and returns. It must be the first callback."""

    trusts_returned_loss = False
    """Set for runs that began when a returned number counted as the loss under any name."""

    def __init__(self, feeds: list[Feed]) -> None:
        self.feeds = feeds
        self.logged: dict[str, float] = {}

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before = dict(trainer.callback_metrics)
        self._rows, self._is_test = 0, trainer.testing
        self._returned: list[tuple[torch.Tensor, int]] = []

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == 0:
            rows = self.feeds[0].sizes.popleft()[0]
            self._rows += rows
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            if isinstance(loss, torch.Tensor) and loss.numel() == 1:
                self._returned.append((loss.detach(), rows))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.logged = {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if value is not self._before.get(name) and value.numel() == 1
        }

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def scores(self) -> dict[str, float]:
        """Under our names. Of several loaders, the first also gives the names without a number."""
        scores: dict[str, float] = {"rows": self._rows}
        if weight := sum(rows for _, rows in self._returned):
            returned = sum(float(loss) * rows for loss, rows in self._returned) / weight
            if is_loss(returned, self.logged, trusts_unknown=self.trusts_returned_loss):
                scores["loss"] = returned
        named = without_stage(self.logged, self._is_test, scores)
        first = {name.removesuffix(_FIRST_LOADER): value for name, value in named.items()}
        return scores | first | named
