"""trainer=sdca: stochastic dual coordinate ascent, written against the public API alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from pipeline import FitContext, TrainerSpec, UserError, hookimpl

if TYPE_CHECKING:
    import torch

    from pipeline import Config, Data

DEFAULT_PASSES = 1000


class SDCA(TrainerSpec):
    """Solves a linear model to its optimum, with no learning rate. A step is one pass."""

    implies: ClassVar[dict[str, str]] = {"model": "linear"}
    converges: ClassVar[bool] = True

    max_epochs: int | None = Field(None, ge=1)
    """Stop after this many passes; 1000 when no limit is set."""
    loss: Literal["logistic", "hinge", "smoothed_hinge", "squared"] | None = None
    """Null: logistic for classes, squared for regression."""
    l2: float | None = Field(None, gt=0)
    """Adds l2/2 times the squared weights to the mean loss. Null: 1/rows, scikit-learn's C=1."""
    l1: float = Field(0.0, ge=0)
    """Adds l1 times the absolute weights, which makes some of them zero."""
    tolerance: float = Field(1e-4, ge=0)
    """Stop when the duality gap is at most this fraction of the objective."""

    @property
    def epoch_limit(self) -> int | None:
        return self.max_epochs or (None if self.max_steps or self.max_examples else DEFAULT_PASSES)

    def check(self, config: Config) -> None:
        refusals = {
            f"model={config.model.name}": (config.model.name != "linear", "trains model=linear"),
            "optimizer": (config.picked("optimizer"), "is its own optimizer; see trainer.l2"),
            "scheduler": (config.picked("scheduler"), "has no learning rate"),
            "model.loss": (config.model.loss, "takes its loss from trainer.loss"),
            "model.init_from": (config.model.init_from, "reaches one optimum from any start"),
            "exporter.train_step": ("train_step" in config.exporter, "has no gradient step"),
        }
        problems = [
            f"{key}: trainer=sdca cannot honour this, because it {reason}. Leave it out."
            for key, (is_set, reason) in refusals.items()
            if is_set
        ]
        if problems:
            raise UserError("\n".join(problems))

    def check_fit(self, config: Config, data: Data, model: torch.nn.Module) -> None:
        from .rows import check_rows

        if data.schema.task not in ("classification", "regression"):
            raise UserError(
                f"data={config.data.name}: trainer=sdca needs classes or values to fit."
            )
        if data.schema.task == "regression" and self.loss not in (None, "squared"):
            raise UserError(f"trainer.loss={self.loss} is for classes. Use trainer.loss=squared.")
        check_rows(data)

    def fit(self, context: FitContext) -> None:
        from .training import fit

        fit(self, context)


@hookimpl
def pipeline_components() -> dict[str, type[TrainerSpec]]:
    return {"sdca": SDCA}
