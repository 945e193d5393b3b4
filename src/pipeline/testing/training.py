"""The contracts of the plugins that take part in training: models, trainers and monitors."""

import copy

import torch

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.models.build import build_model, is_lightning_module
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Plan
from pipeline.core.plugin.monitor import MonitorContext, StepReport
from pipeline.core.processes import Signals
from pipeline.run.parts import build
from pipeline.testing.short_runs import RunSuite, require_same_weights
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


OBEY = "Return from `fit` as soon as supervisor.step(report) returns True."


class TrainerChecks(RunSuite):
    @checks(
        "trains, and stops at its limit",
        f"Call supervisor.start() once, and train context.model in place. {OBEY}",
        vital=True,
    )
    def trains(self) -> None:
        count, limit = len(self.whole.reports), self.config.trainer.max_steps or 0
        require(count, "It reported no step to the supervisor.")
        require(count <= limit, f"It took {count} steps with max_steps={limit}.")

    @checks("lowers the loss", "Train context.model in place: evaluations read its weights.")
    def learns(self) -> str:
        return self.require_learning()

    @checks("counts its steps from 1", "Report step=supervisor.steps + 1 after each update.")
    def counts(self) -> None:
        for expected, report in enumerate(self.whole.reports, 1):
            require(report.step == expected, f"Update {expected} was reported as {report.step}.")

    @checks("stops when a monitor asks", OBEY)
    def obeys(self) -> None:
        def stop(report: StepReport, context: MonitorContext, _: Signals) -> None:
            context.stop("the check asks")

        if len(self.whole.reports) < 2:
            raise Skip("the run ends after one step")
        count = len(self.start().fit(stop).reports)
        require(count == 1, f"Asked to stop after one step, it took {count}.")

    @checks("is deterministic", "Draw randomness from config.seed, or from the global generators.")
    def deterministic(self) -> None:
        self.require_repetition()

    @checks(
        "resumes exactly",
        "Give supervisor.start a `state` function, restore from supervisor.resumed, and begin at "
        "supervisor.epoch and supervisor.position.",
    )
    def resumes(self) -> None:
        self.require_exact_resume()


class MonitorChecks(RunSuite):
    @checks(
        "watches a whole run",
        "Return a pipeline.Monitor from `build`, log only numbers, and return plain values from "
        "`on_end`.",
        vital=True,
    )
    def watches(self) -> str:
        result = self.whole.folder.read_result()
        stopped = (result.stopped or {}).get("by") == self.subject.name
        return f"it stopped the run at step {result.steps}" if stopped else ""

    @checks(
        "leaves training as it is",
        "Only read the model. To run it, use eval mode under torch.no_grad() and restore the mode. "
        "Draw from a generator of your own.",
    )
    def only_watches(self) -> None:
        def stop_alike(report: StepReport, context: MonitorContext, _: Signals) -> None:
            if report.step == len(self.whole.reports):
                context.stop("as the watched run did")

        alone = self.start(monitor={}).fit(stop_alike)
        require_same_weights(alone, self.whole, "The weights differ from a run without it")

    @checks(
        "resumes exactly",
        "Return all that it remembers from `state_dict`, and restore it in `load_state_dict`.",
    )
    def resumes(self) -> None:
        self.require_exact_resume()
