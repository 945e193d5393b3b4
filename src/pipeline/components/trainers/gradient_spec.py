"""The options that all gradient descent trainers share."""

from typing import Literal

from pydantic import Field

from pipeline.core.errors import UserError
from pipeline.core.plugin.trainer import TrainerSpec


class GradientTrainer(TrainerSpec):
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    """`auto` takes a GPU when there is one."""
    gradient_clip_val: float | None = Field(None, ge=0)
    """The largest gradient norm, or value."""
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    """What gradient_clip_val limits."""

    def device_type(self) -> str:
        import torch

        if self.accelerator == "cpu":
            return "cpu"
        present = {"cuda": torch.cuda.device_count(), "mps": torch.backends.mps.is_available()}
        wanted = list(present) if self.accelerator in ("auto", "gpu") else [self.accelerator]
        found = next((name for name in wanted if present[name]), "cpu")
        if found == "cpu" and self.accelerator != "auto":
            raise UserError(
                f"trainer.accelerator={self.accelerator}, but torch finds no such device here. "
                "Use trainer.accelerator=cpu, or install a build of torch for your GPU."
            )
        return found

    def can_use_gpus(self) -> bool:
        return self.accelerator != "cpu"

    def gradient_clipping(self) -> tuple[Literal["norm", "value"], float] | None:
        limit = self.gradient_clip_val
        return (self.gradient_clip_algorithm, limit) if limit else None

    def other_keys(self) -> list[str]:
        """Returns the subclass's own keys that are not at their defaults."""
        return list(self.model_dump(exclude_defaults=True, exclude={*GradientTrainer.model_fields}))
