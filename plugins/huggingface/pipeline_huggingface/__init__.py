"""`model=huggingface` fine-tunes a pretrained model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field

from pipeline import (
    Batch,
    Config,
    InputPath,
    ModelContext,
    ModelPreprocessing,
    ModelSpec,
    NamedTensors,
    UserError,
    hookimpl,
)

if TYPE_CHECKING:
    from torch import nn

HEAD_RATE = 3e-3
HEAD_DECAY = 1.0
# The frozen features are centred, so only the bias can learn how rare each class is.
HEAD_BIAS = "head.output.bias"
HEAD_BIAS_RATE = 0.1
# The rate, the epochs and the batch size, by the data's form and model.tune.
RECIPES = {
    ("table", "all"): (1e-4, 3, 32),
    ("table", "lora"): (5e-4, 5, 32),
    ("table", "head"): (HEAD_RATE, 30, 128),
    ("image", "all"): (3e-5, 5, 16),
    ("image", "lora"): (3e-4, 5, 16),
    ("image", "head"): (HEAD_RATE, 30, 32),
    ("text", "all"): (5e-5, 3, 8),
    ("text", "lora"): (5e-4, 3, 8),
}


class HuggingFace(ModelSpec):
    """A pretrained model, for text in a table, image folders or a text file."""

    reads_category_codes: ClassVar[bool] = True
    rebuilds_frozen: ClassVar[bool] = True
    preprocessing_options: ClassVar[tuple[str, ...]] = (
        "pretrained",
        "revision",
        "max_length",
        "tune",
    )

    pretrained: InputPath = Field(min_length=1)
    """A name on the Hugging Face hub, or a folder that `save_pretrained` wrote."""
    revision: str | None = None
    """A branch, tag or commit. The run records the commit, or a digest of a folder's weights."""
    tune: Literal["all", "head", "lora"] = "all"
    """What trains: every weight, only a new output layer, or that layer and low-rank adapters."""
    max_length: int | None = Field(None, ge=4)
    """The tokens that a row of text is cut to. Null: as many as the model takes, up to 512."""
    lora_rank: int = Field(8, ge=1)
    """The rank of each adapter."""

    def check(self, config: Config) -> None:
        if (config.data.form, "all") not in RECIPES:
            raise UserError(
                f"model=huggingface cannot read data={config.data.name}. Choose data=table with a "
                "column of text, data=images or data=text; or build the model yourself with "
                "model=custom."
            )
        if (config.data.form, self.tune) not in RECIPES:
            raise UserError(
                "model.tune=head: a language model gets no new output layer. "
                "Choose model.tune=lora or model.tune=all."
            )

    def suggest(self, config: Config) -> dict[str, Any]:
        if (recipe := RECIPES.get((config.data.form, self.tune))) is None:
            return {}
        rate, epochs, batch_size = recipe
        settings: dict[str, Any] = {"scheduler": "linear", "data.batch_size": batch_size}
        if not (config.picked("trainer.max_steps") or config.picked("trainer.max_examples")):
            settings["trainer.max_epochs"] = epochs
        if config.optimizer.name in ("adam", "adamw"):
            settings["optimizer.lr"] = rate
        # Under an optimizer that the user chose, a group's own rate would skew a comparison.
        is_chosen = "optimizer" in config.origin.picked
        if config.optimizer.name == "adamw" and self.tune == "head":
            bias = {"pattern": HEAD_BIAS, "weight_decay": 0}
            settings["optimizer.weight_decay"] = HEAD_DECAY
            settings["optimizer.groups"] = [bias if is_chosen else bias | {"lr": HEAD_BIAS_RATE}]
        has_head = (config.data.form, "head") in RECIPES
        if has_head and self.tune != "head" and not is_chosen:
            settings["optimizer.groups"] = [{"pattern": "head", "lr": HEAD_RATE}]
        return settings

    def pinned(self) -> Self:
        from .hub import find_revision

        return self.model_copy(update={"revision": find_revision(self.pretrained, self.revision)})

    def preprocessing(self, form: str) -> ModelPreprocessing:
        from .preprocessing import read_preprocessing

        return read_preprocessing(self.pretrained, self.revision, form, self.max_length)

    def build(self, context: ModelContext) -> nn.Module:
        from .build import build

        rank = self.lora_rank if self.tune == "lora" else None
        source = None if context.weights_follow else (self.pretrained, self.revision)
        return build(context.schema, source, frozen=self.tune == "head", lora_rank=rank)

    def frozen_features(self, model: Any) -> Callable[[Any], NamedTensors] | None:
        return model.embed if self.tune == "head" else None

    def calibration(self, model: Any) -> Callable[[Iterator[Batch]], None] | None:
        return model.calibrate if self.tune == "head" else None


@hookimpl
def pipeline_components() -> dict[str, type[ModelSpec]]:
    return {"huggingface": HuggingFace}
