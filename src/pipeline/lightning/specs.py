from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from pipeline.errors import UserError
from pipeline.machine import import_modules, launched_ranks
from pipeline.plugin.hooks import hookimpl
from pipeline.plugin.spec import Spec
from pipeline.plugin.trainer import FitContext, TrainerSpec

if TYPE_CHECKING:
    import torch

    from pipeline.plugin.config import Config
    from pipeline.plugin.data import Data

_PRECISION_ALIASES = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


class Lightning(TrainerSpec):
    """Gradient training under Lightning's Trainer, on CPUs or GPUs."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    """`auto` takes a GPU when there is one."""
    devices: PositiveInt | Literal["auto", -1] | list[int] = 1
    """Ranks on each node: a count, a list of GPU numbers, or `auto` for every GPU."""
    num_nodes: int = Field(1, ge=1)
    """Machines, when started by torchrun or srun."""
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true", "fsdp"] = "auto"
    """How several ranks work together; `auto` is `ddp`."""
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true"
    """Weights, evaluations and exports stay in 32 bits."""
    accumulate_grad_batches: int = Field(1, ge=1)
    """Batches in one update."""
    gradient_clip_val: float | None = Field(None, ge=0)
    """The largest gradient norm, or value."""
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    """What gradient_clip_val limits."""
    callbacks: list[dict[str, Any]] | dict[str, dict[str, Any]] = Field(default_factory=list)
    """Your own Lightning callbacks, each as {_target_: ...}."""
    compile: bool = False
    """Run the model through torch.compile."""

    @field_validator("precision", mode="before")
    @classmethod
    def _expand_alias(cls, value: object) -> object:
        return _PRECISION_ALIASES.get(str(value), value)

    def check(self, config: Config) -> None:
        if self.strategy == "fsdp":
            for name, monitor in config.monitor.items():
                if monitor.reads_parameters:
                    raise UserError(
                        f"monitor.{name} reads whole parameters, which trainer.strategy=fsdp "
                        f"spreads over the ranks. Drop it with ~monitor.{name}."
                    )

    def check_fit(self, config: Config, data: Data, model: torch.nn.Module) -> None:
        import_modules(["pipeline.lightning.fit", "torch._dynamo"])
        from pipeline.lightning.checks import check_fit

        launched, wanted = launched_ranks()[1], self.rank_count()
        by_torchrun = "WORLD_SIZE" in os.environ
        if launched != wanted and (self.num_nodes > 1 or (launched > 1 and by_torchrun)):
            raise UserError(
                f"trainer.devices x trainer.num_nodes is {wanted}, but {launched} process(es) "
                "were started. Start one for each device, with torchrun or srun."
            )
        check_fit(self, config, data, model)

    def device_type(self) -> str:
        import torch

        present = {"cuda": torch.cuda.device_count(), "mps": torch.backends.mps.is_available()}
        if self.accelerator == "cpu":
            return "cpu"
        wanted = list(present) if self.accelerator in ("auto", "gpu") else [self.accelerator]
        found = next((name for name in wanted if present[name]), "cpu")
        if found == "cpu" and self.accelerator != "auto":
            raise UserError(
                f"trainer.accelerator={self.accelerator}, but torch finds no such device here. "
                "Use trainer.accelerator=cpu, or install a build of torch for your GPU."
            )
        return found

    def process_count(self) -> int:
        if isinstance(self.devices, list):
            return len(self.devices)
        if self.devices not in ("auto", -1):
            return int(self.devices)
        import torch

        return torch.cuda.device_count() if self.device_type() == "cuda" else 1

    def rank_count(self) -> int:
        return self.process_count() * self.num_nodes

    def can_use_gpus(self) -> bool:
        return self.accelerator != "cpu"

    def gpu_numbers(self) -> list[int] | None:
        return self.devices if isinstance(self.devices, list) else None

    def gradient_clipping(self) -> tuple[Literal["norm", "value"], float] | None:
        limit = self.gradient_clip_val
        return (self.gradient_clip_algorithm, limit) if limit else None

    def is_compiled(self) -> bool:
        return self.compile

    def is_sharded(self) -> bool:
        return self.strategy == "fsdp" and self.rank_count() > 1

    def preload(self, config: Config) -> None:
        import_modules(["pipeline.lightning.fit", "torch._dynamo"])

    def prepare_model(self, model: torch.nn.Module, datamodule: Any) -> None:
        if hasattr(model, "training_step"):
            from pipeline.lightning.own_module import complete

            complete(model, datamodule, 0)

    def set_progress(self, model: torch.nn.Module, epoch: int, step: int) -> None:
        if hasattr(model, "training_step"):
            from pipeline.lightning.own_module import as_at

            as_at(model, epoch, step)

    def evaluators(self, config: Config, data: Data, model: torch.nn.Module, build: Any) -> Any:
        from pipeline.lightning.evaluation import evaluators_for
        from pipeline.models.loss import build_loss

        return evaluators_for(config, data, model, build_loss(config.model, data.schema))

    def fit(self, context: FitContext) -> None:
        from pipeline.lightning.fit import fit

        fit(self, context)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"lightning": Lightning}
