"""The default trainer. It imports Lightning only when it is about to train."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.components.trainers.lightning.options import TrainerOptions, import_users_classes
from pipeline.core.compat.lightning import is_instance, set_progress
from pipeline.core.errors import UserError
from pipeline.core.machine import import_modules, launched_ranks
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import Spec
from pipeline.core.plugin.trainer import FitContext, ForkContext

if TYPE_CHECKING:
    import torch

    from pipeline.core.plugin.config import Config
    from pipeline.core.plugin.data import Data


class Lightning(TrainerOptions):
    """Gradient training under Lightning's Trainer, on CPUs or GPUs."""

    sets_up_modules: ClassVar[bool] = True

    def check_fit(self, config: Config, data: Data, model: torch.nn.Module) -> None:
        from pipeline.components.trainers.lightning.checks import check_fit

        launched, wanted = launched_ranks()[1], self.rank_count()
        by_torchrun = "WORLD_SIZE" in os.environ
        if launched != wanted and (self.num_nodes > 1 or (launched > 1 and by_torchrun)):
            raise UserError(
                f"trainer.devices x trainer.num_nodes is {wanted}, but {launched} process(es) "
                "were started. Start one for each device, with torchrun or srun."
            )
        check_fit(self, config, data, model)

    def preload(self, config: Config) -> None:
        import_users_classes(config)
        import_modules(["pipeline.components.trainers.lightning.fit"])

    def prepare_model(self, model: torch.nn.Module, datamodule: Any) -> None:
        from pipeline.components.trainers.lightning.kept import set_up_untrained

        set_up_untrained(model, datamodule)

    def set_progress(self, model: torch.nn.Module, epoch: int, step: int) -> None:
        if is_instance(model, "LightningModule"):
            set_progress(model.trainer, epoch, step)

    def evaluators(
        self,
        config: Config,
        data: Data,
        model: torch.nn.Module,
        build: Callable[[Config, Data], dict[str, Any]],
    ) -> dict[str, Any]:
        from pipeline.components.trainers.lightning.evaluation import evaluators

        return evaluators(self, config, data, model, build)

    def score(
        self,
        evaluator: Any,
        model: torch.nn.Module,
        *,
        path: Path | None = None,
        plot: Path | None = None,
    ) -> dict[str, float]:
        from pipeline.components.trainers.lightning.evaluation import score

        return score(self, evaluator, model, path, plot)

    def adapt_checkpoint(self, fork: ForkContext) -> None:
        from pipeline.components.trainers.lightning.state import adapt_to_fork

        adapt_to_fork(fork)

    def fit(self, context: FitContext) -> None:
        from pipeline.components.trainers.lightning.fit import fit

        fit(self, context)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"lightning": Lightning}
