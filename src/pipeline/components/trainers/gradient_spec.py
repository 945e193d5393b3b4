"""The options that all gradient descent trainers share."""

from typing import ClassVar, Literal

from pydantic import Field

from pipeline.core.console import warn_once
from pipeline.core.errors import UserError
from pipeline.core.machine import cuda_gpu_count, old_driver_problem
from pipeline.core.plugin.trainer import TrainerSpec


def present_gpus() -> list[str]:
    """Returns the kinds of GPU that this process can use, the preferred one first."""
    import torch

    found = {"cuda": cuda_gpu_count() > 0, "mps": torch.backends.mps.is_available()}
    return [kind for kind, is_present in found.items() if is_present]


def find_device(accelerator: str, key: str = "trainer.accelerator") -> str:
    """Returns the type of device to use. An error names `key` as the setting to change."""
    if accelerator == "cpu":
        return "cpu"
    for kind in present_gpus():
        if accelerator in ("auto", "gpu", kind):
            return kind
    problem = old_driver_problem()
    if accelerator != "auto":
        advice = problem or f"Use {key}=cpu, or install a build of torch for your GPU."
        raise UserError(f"{key}={accelerator}, but torch finds no such device here. {advice}")
    if problem:
        warn_once(f"the CPU is used. {problem}")
    return "cpu"


class GradientTrainer(TrainerSpec):
    applies_modifiers: ClassVar[bool] = True
    fork_keys: ClassVar[tuple[str, ...]] = (
        *("optimizer", "modifier", "scheduler", "data.batch_size"),
        *("trainer.gradient_clip_val", "trainer.gradient_clip_algorithm"),
        "trainer.accumulate_grad_batches",
    )

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    """`auto` takes a GPU when there is one."""
    gradient_clip_val: float | None = Field(None, ge=0)
    """The largest gradient norm, or value."""
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    """What gradient_clip_val limits."""

    def device_type(self) -> str:
        return find_device(self.accelerator)

    def rules_out_gpus(self) -> bool:
        return self.accelerator in ("auto", "cpu") and self.device_type() == "cpu"

    def can_use_gpus(self) -> bool:
        return self.accelerator != "cpu"

    def gradient_clipping(self) -> tuple[Literal["norm", "value"], float] | None:
        limit = self.gradient_clip_val
        return (self.gradient_clip_algorithm, limit) if limit else None

    def other_keys(self) -> list[str]:
        """Returns the subclass's own keys that are not at their defaults."""
        return list(self.model_dump(exclude_defaults=True, exclude={*GradientTrainer.model_fields}))
