"""The contract of an exporter."""

import copy
from typing import cast

import torch

from pipeline.components.export.verify import BATCH_SIZES, verify
from pipeline.components.export.write import export_context
from pipeline.core.plugin.exporter import ExportContext, ExporterSpec
from pipeline.testing.short_runs import RunSuite
from pipeline.testing.suite import Skip, checks, require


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
