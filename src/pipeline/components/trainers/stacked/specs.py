"""The options of `trainer=stacked`, and which trials of a sweep may share a stack."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pydantic import Field

from pipeline.components.models.specs import CNN, MLP, Linear, Transformer
from pipeline.components.optim.rule_spec import UpdateRuleSpec
from pipeline.components.trainers.gradient_spec import GradientTrainer
from pipeline.core.console import say
from pipeline.core.errors import UserError
from pipeline.core.machine import import_modules
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Data
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import Spec
from pipeline.core.plugin.trainer import FitContext, ForkContext

if TYPE_CHECKING:
    from torch import nn

NARROW_WIDTH = 256
"""Batching pays for dense networks up to this width."""


class Stacked(GradientTrainer):
    """Trains a sweep's trials together as one batched model, in a plain loop without Lightning."""

    batched: bool | None = None
    """Compute the trials' gradients in one pass. Null: where that is possible and faster."""
    trials_per_stack: int = Field(16, ge=1)
    """The most trials in one process, which holds all their models at once."""

    @property
    def stack_size(self) -> int:  # type: ignore[override]
        return self.trials_per_stack

    @classmethod
    def in_place_of(cls, config: Config) -> bool:
        return (
            config.trainer.name == "lightning"
            and isinstance(config.trainer, GradientTrainer)
            and not config.trainer.other_keys()
            # A user's model or data may turn out to need Lightning.
            and type(config.model) in (MLP, Linear, CNN, Transformer)
            and not isinstance(config.data, Custom)
        )

    @classmethod
    def options_in_place_of(cls, config: Config) -> dict[str, object]:
        loss = config.model.loss
        loss_name = loss.get("_target_") if isinstance(loss, dict) else loss
        # A stack calls one trial's loss for all of them, and a user's own may keep state.
        has_own_loss = loss is not None and not str(loss_name).startswith("torch.nn.")
        monitors = config.monitor.values()
        if _is_narrow(config) and not has_own_loss and all(m.works_in_stacks for m in monitors):
            return {}
        # Such a trial keeps its own process, clock and forward pass, and only loses Lightning.
        return {"batched": False, "trials_per_stack": 1}

    def stack_key(self, config: Config) -> str | None:
        model = config.model.model_dump(mode="json", exclude={"dropout"})
        shared = [config.data.model_dump(mode="json"), self.accelerator, self.threads]
        return json.dumps([model, *shared, self.stack_size], sort_keys=True)

    def preload(self, config: Config) -> None:
        # Creating a torch optimizer imports torch's compiler. A batched rule does not need it.
        is_batched = self.batched is not False and _is_narrow(config)
        is_plain_rule = isinstance(config.optimizer, UpdateRuleSpec) and not config.modifier
        has_rule = is_batched and is_plain_rule
        import_modules(
            ["pipeline.components.trainers.stacked.fit", *([] if has_rule else ["torch._dynamo"])]
        )

    def check_fit(self, config: Config, data: Data, model: nn.Module) -> None:
        from pipeline.components.models.check import is_lightning_module
        from pipeline.components.optim.refusals import check_optimizer
        from pipeline.components.optim.roles import Setup
        from pipeline.components.trainers.stacked.method import choose_method

        if is_lightning_module(model):
            raise UserError(
                f"trainer=stacked cannot train {type(model).__name__}, which is a "
                "LightningModule. Use trainer=lightning, or give its network as an nn.Module."
            )
        if data.schema.task is None:
            raise UserError("trainer=stacked needs batches that are (input, target) pairs.")
        self.device_type()
        check_optimizer(config, Setup.of(config, model, data.schema, data.sample))
        if self.batched is False:
            return
        reason = choose_method(config, data, model, self.batched).why_alone
        if reason and self.batched:
            raise UserError(f"trainer.batched=true, but {reason}. Leave it out.")
        if reason:
            say(f"note: trainer=stacked trains one trial after another, since {reason}.")

    def adapt_checkpoint(self, fork: ForkContext) -> None:
        from pipeline.components.trainers.stacked.forking import adapt_to_fork

        adapt_to_fork(fork)

    def fit(self, context: FitContext) -> None:
        for _, error in self.fit_together([context]):
            if error:
                raise error

    def fit_together(
        self, contexts: Sequence[FitContext]
    ) -> Iterator[tuple[FitContext, BaseException | None]]:
        from pipeline.components.trainers.stacked.fit import fit_together

        return fit_together(contexts)


def _is_narrow(config: Config) -> bool:
    if isinstance(config.model, MLP):
        return max(config.model.hidden, default=0) <= NARROW_WIDTH
    return isinstance(config.model, Linear)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"stacked": Stacked}
