"""The contract of a model."""

import copy

import torch

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.models.build import build_model, is_lightning_module
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Plan
from pipeline.run.parts import build
from pipeline.testing.short_runs import RunSuite
from pipeline.testing.suite import Skip, Subject, checks, require


class ModelChecks(RunSuite):
    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        if self.config.picked("data") or not self._refuses_data():
            return
        # A model that takes tokens cannot read the default data, so the built-in text is tried.
        default = self.config, self.data
        self.config = self.shortened(subject.composer.config(["data=text", *subject.overrides]))
        del self.data
        if self._refuses_data():
            self.config, self.data = default

    @checks(
        "fits the data's shapes",
        "Take context.input_shape and give context.outputs, or name other data with data=NAME.",
        vital=True,
    )
    def fits(self) -> str:
        count = sum(p.numel() for p in build(self.config, self.data).model.parameters())
        return f"{count:,} parameters on data={self.config.data.name}"

    @checks(
        "lowers the loss",
        "Return logits, detach nothing, and keep layers in attributes or an nn.ModuleList.",
        vital=True,
    )
    def learns(self) -> str:
        return self.require_learning()

    @checks(
        "scores each row by itself in eval mode",
        "Pass self.training to dropout, and never reduce or reshape over the batch dimension.",
    )
    def rows_apart(self) -> None:
        together = self._outputs(self.whole.parts.model, 8)
        alone = self._outputs(self.whole.parts.model, 1)
        require(alone.shape == together[:1].shape, f"One row gives shape {list(alone.shape)}.")
        gap = float((alone - together[:1]).abs().max())
        require(
            gap <= 1e-4 * together.abs().max(), f"Among others, a row's output is {gap:.3g} off."
        )

    @checks(
        "keeps all its weights in its state_dict",
        "Make each tensor a parameter or a buffer, and keep layers in an nn.ModuleList.",
    )
    def state(self) -> None:
        trained = self.whole.parts.model
        with isolated_randomness(self.config.seed + 1):
            rebuilt = build_model(self.config, self.data.schema, warm_start=False)
        rebuilt.load_state_dict(trained.state_dict())
        gap = float((self._outputs(rebuilt, 8) - self._outputs(trained, 8)).abs().max())
        require(gap == 0, f"A new model with the saved weights answers {gap:.3g} off.")

    @checks("is deterministic", "Draw only from the global generators, which a run seeds.")
    def deterministic(self) -> None:
        self.require_repetition()

    @checks("resumes exactly", "Keep what changes in training, counters too, in buffers.")
    def resumes(self) -> None:
        self.require_exact_resume()

    @checks(
        "exports",
        "Do not branch on a tensor's values in `forward`, or train it with exporter=[].",
    )
    def exports(self) -> str:
        exporters = self.subject.config.exporter
        if not exporters:
            raise Skip("there is no exporter")
        config = self.config.model_copy(update={"exporter": exporters})
        return self.require_exports(config, copy.deepcopy(self.whole.parts.model))

    def _refuses_data(self) -> bool:
        try:
            build(self.config, self.data)
        except Exception as error:  # The first check reports any other error of the plugin's.
            return isinstance(error, UserError)
        return False

    def _outputs(self, model: torch.nn.Module, rows: int) -> torch.Tensor:
        if is_lightning_module(model):
            raise Skip("a LightningModule reads batches in its own way")
        inputs = next(self.data.splits["train"].batches(Plan(8))).inputs[:rows]
        with torch.no_grad(), isolated_randomness(rows):
            outputs: torch.Tensor = model.cpu().eval()(inputs.cpu())
        return outputs
