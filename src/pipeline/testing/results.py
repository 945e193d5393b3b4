"""The contracts of the plugins that use a trained model: eval specs and exporters."""

import copy
import math
from typing import cast

import torch

from pipeline.components.export.verify import BATCH_SIZES, verify
from pipeline.components.export.write import export_context
from pipeline.core.plugin.exporter import ExportContext, ExporterSpec
from pipeline.run.parts import build
from pipeline.testing.short_runs import RunSuite
from pipeline.testing.suite import Skip, checks, require

ADD_STATE = "Declare each total with add_state, add to it in `update`, and divide in `compute`."


class EvalChecks(RunSuite):
    @checks(
        "scores a run",
        "Name a split that has rows, and return torchmetrics metrics that give a number each.",
        vital=True,
    )
    def scores(self) -> str:
        scores = self.whole.folder.read_result().metrics.get(self.subject.name, {})
        require(scores, "Its split has no rows in this data.")
        gaps = [name for name, value in scores.items() if value is None]
        require(not gaps, f"{', '.join(gaps)} is NaN or infinite.")
        return ", ".join(name for name in scores if name != "rows")

    @checks("starts afresh in each evaluation", ADD_STATE)
    def resets(self) -> None:
        first, other = build(self.config, self.data), self.whole.parts.model
        evaluator = first.evaluators[self.subject.name]
        before = evaluator.score(first.model)
        evaluator.score(other)
        _require_close(before, evaluator.score(first.model), "after it has scored other weights")

    @checks("does not depend on the batch size", ADD_STATE)
    def batch_size(self) -> None:
        def scores(size: int) -> dict[str, float]:
            data = self.config.data.model_copy(update={"batch_size": size})
            parts = build(self.config.model_copy(update={"data": data}), self.data)
            return parts.evaluators[self.subject.name].score(self.whole.parts.model)

        _require_close(scores(self.config.data.batch_size), scores(7), "in batches of 7")


def _require_close(expected: dict[str, float], found: dict[str, float], when: str) -> None:
    for name, value in expected.items():
        is_close = math.isclose(value, found[name], rel_tol=1e-4, abs_tol=1e-6)
        require(is_close, f"{name} is {value:.6g}, but {found[name]:.6g} {when}.")


class ExporterChecks(RunSuite):
    @checks(
        "writes the trained model",
        "Write under context.path and return that file or folder. `reload` must give back a "
        "function that answers as context.model does, at any batch size.",
        vital=True,
    )
    def writes(self) -> None:
        self.exported = copy.deepcopy(self.whole.parts.model).eval()
        self.require_exports(self.config, self.exported)

    @checks(
        "leaves the model as it is",
        "Change a copy.deepcopy of context.model: the next exporter gets the same one.",
    )
    def unchanged(self) -> None:
        before, after = self.whole.parts.model.state_dict(), self.exported.state_dict()
        require(before.keys() == after.keys(), "It changed the model's layers.")
        for name, value in before.items():
            is_same = value.dtype == after[name].dtype and torch.equal(value.cpu(), after[name])
            require(is_same, f"It changed {name}.")
        require(not self.exported.training, "It left the model in training mode.")

    @checks(
        "reloads what it wrote",
        "Have `reload` read the weights from `path`, and not use those of context.model.",
    )
    def reloads(self) -> str:
        spec, trained = cast(ExporterSpec, self.subject.spec), self._context(self.whole.parts.model)
        trained.path.mkdir()
        # With other weights at hand, only the file can give the trained model's answers.
        reloaded = spec.reload(spec.export(trained), self._context(self.start().parts.model))
        if reloaded is None:
            raise Skip("it has no `reload`, so runs do not compare its files with the model")
        verify(reloaded, trained)
        return f"batch sizes {', '.join(map(str, BATCH_SIZES))}"

    def _context(self, model: torch.nn.Module) -> ExportContext:
        path, data = self.subject.scratch / "reloaded", self.data
        return export_context(path, self.config, data.schema, copy.deepcopy(model), data.sample)
