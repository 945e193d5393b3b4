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

    from pipeline.config.settings import Config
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
        import_modules(["pipeline.training.lightning", "torch._dynamo"])
        from pipeline.training.checks import check_fit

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

    def fit(self, context: FitContext) -> None:
        from pipeline.training.lightning import fit

        fit(self, context)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"lightning": Lightning}
