"""Real runs of a few steps, in a scratch folder and without MLflow."""

import functools
import signal
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from pipeline.components.export.write import write_exports
from pipeline.components.models.build import load_data
from pipeline.core.errors import Interrupted
from pipeline.core.plugin.config import LIST_KINDS, Config
from pipeline.core.plugin.data import Data
from pipeline.core.plugin.monitor import Monitor, MonitorContext, MonitorSpec, StepReport
from pipeline.core.processes import Signals
from pipeline.run.active import ActiveRun, new_folder
from pipeline.run.parts import build
from pipeline.store.checkpoints import read_checkpoint
from pipeline.store.folder import RunFolder
from pipeline.store.journal import read_history
from pipeline.testing.suite import Skip, Subject, Suite, require

# This is two and a half epochs of the default data.
STEPS = 30
GPU_TOLERANCE = 1e-4
Watch = Callable[[StepReport, MonitorContext, Signals], None]


class _StepWatcher(MonitorSpec):
    on_step: Callable[[StepReport, MonitorContext], None]

    def build(self, context: MonitorContext) -> Monitor:
        monitor = Monitor()
        monitor.on_step = lambda report: self.on_step(report, context)  # type: ignore[method-assign]
        return monitor


class ShortRun:
    def __init__(self, config: Config, data: Data, scratch: str) -> None:
        self.folder, self.parts = RunFolder(scratch), build(config, data)
        self.reports: list[StepReport] = []
        with new_folder(self.folder, self.parts):
            pass

    def fit(self, watch: Watch | None = None) -> "ShortRun":
        signals, limit = Signals(), self.parts.config.trainer.max_steps or STEPS

        def on_step(report: StepReport, context: MonitorContext) -> None:
            self.reports.append(report)
            require(len(self.reports) <= 2 * limit, f"It trains on past max_steps={limit}.")
            if watch:
                watch(report, context, signals)

        run = ActiveRun(self.folder, self.parts, signals, _StepWatcher(on_step=on_step))
        with signals.handled():
            run.fit()
        trained = self.parts.model
        run.score_and_export(export=False)
        self.parts.model = trained  # Scoring frees the model, but the checks go on to examine it.
        return self

    def fit_with_break(self, step: int) -> "ShortRun":
        def interrupt(report: StepReport, _: MonitorContext, signals: Signals) -> None:
            if report.step == step:
                interruptions.append(step)
                signals.received = signal.SIGINT

        interruptions: list[int] = []
        try:
            self.fit(interrupt)
        except Interrupted:
            if not interruptions:  # The user's own Ctrl-C.
                raise
        self.parts = build(self.parts.config, self.parts.data, read_checkpoint(self.folder))
        return self.fit()

    def weights(self) -> dict[str, torch.Tensor]:
        return dict((read_checkpoint(self.folder) or {})["model"])

    def records(self) -> dict[str, Any]:
        """Returns everything that was logged or reported, by a name for messages."""
        result = self.folder.read_result()
        found: dict[str, Any] = {"the step count": result.steps, "the scores": result.metrics}
        history = read_history(self.folder.journal_file)
        found |= {f"the history of {key}": repr(values) for key, values in history.items()}
        for name, summary in result.monitors.items():
            found |= {f"{name}'s {key}": value for key, value in summary.items()}
        return found


def require_same_weights(first: ShortRun, second: ShortRun, fault: str) -> None:
    expected, found = first.weights(), second.weights()
    # A GPU adds numbers up in an order that may differ from one run to the next.
    slack = 0 if first.parts.config.trainer.device_type() == "cpu" else GPU_TOLERANCE
    for name, value in expected.items():
        is_same = torch.allclose(value, found[name], rtol=slack, atol=slack, equal_nan=True)
        require(is_same, f"{fault}, first in {name}.")


class RunSuite(Suite):
    """The base for the kinds of plugin that can be checked only within a run."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.config = self.shortened(subject.config)
        if subject.kind != "data":
            _ = self.data  # Loaded now, so that bad data is not blamed on the plugin.

    def shortened(self, config: Config) -> Config:
        """Returns the config for a few steps on one rank, without other monitors and exporters."""
        subject, trainer = self.subject, config.trainer
        changes: dict[str, Any] = {"monitor": {}, "exporter": {}}
        if subject.kind in LIST_KINDS:
            entries = changes.get(subject.kind, config.eval)
            changes[subject.kind] = entries | {subject.name: subject.spec}
        limits: dict[str, Any] = {"max_steps": trainer.max_steps or STEPS, "max_examples": None}
        limits |= {key: 1 for key in ("devices", "num_nodes") if hasattr(trainer, key)}
        # Only the CPU repeats a run bit for bit, so a GPU is used only on request.
        if hasattr(trainer, "accelerator") and not config.picked("trainer.accelerator"):
            limits["accelerator"] = "cpu"
        return config.model_copy(update=changes | {"trainer": trainer.model_copy(update=limits)})

    @functools.cached_property
    def data(self) -> Data:
        return load_data(self.config)

    @functools.cached_property
    def whole(self) -> ShortRun:
        return self.start().fit()

    @functools.cached_property
    def again(self) -> ShortRun:
        return self.start().fit()

    def start(self, **changes: Any) -> ShortRun:
        scratch = tempfile.mkdtemp(dir=self.subject.scratch)
        return ShortRun(self.config.model_copy(update=changes), self.data, scratch)

    def require_learning(self) -> str:
        untrained = build(self.config, self.data)
        spec = self.config.objective.partition("/")[0]
        if spec not in untrained.evaluators:
            return "no validation rows show whether it learns" if self.whole else ""
        before = untrained.evaluators[spec].score(untrained.model).get("loss")
        result = self.whole.folder.read_result()
        after = result.metrics.get(spec, {}).get("loss")
        if before is None or after is None:
            return "it reports no loss that shows whether it learns"
        change = f"{before:.3g} to {after:.3g} in {result.steps} steps"
        require(after < before, f"The {spec} loss went from {change}.")
        return change

    def require_repetition(self) -> None:
        require_same_weights(self.whole, self.again, "Two runs from one seed differ")

    def require_exact_resume(self) -> None:
        steps = self.whole.folder.read_result().steps
        if steps < 2:
            raise Skip("the run ends after one step")
        cut = steps // 2
        resumed = self.start().fit_with_break(cut)
        require_same_weights(self.whole, resumed, f"After a resume at step {cut} weights differ")
        found, repeated = resumed.records(), self.again.records()
        for name, value in self.whole.records().items():
            # A value that differs between two uninterrupted runs, such as a time, is not compared.
            is_same = found.get(name) == value or repeated.get(name) != value
            require(is_same, f"After a resume at step {cut}, {name} differs.")

    def require_exports(self, config: Config, model: torch.nn.Module) -> str:
        paths, errors = write_exports(self.whole.folder, config, self.data.schema, model, "check")
        require(not errors, "\n".join(f"exporter={key}: {why}" for key, why in errors.items()))
        return ", ".join(paths)
