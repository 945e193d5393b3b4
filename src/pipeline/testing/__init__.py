"""The checks of `pipeline check`, for plugin authors' own test suites."""

import contextlib
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.config.choices import preserve_hydra_state
from pipeline.core.config.compose import Composer
from pipeline.core.errors import UserError, suggest
from pipeline.core.machine import hide_gpus, is_command
from pipeline.core.plugin.config import LIST_KINDS
from pipeline.core.plugin.registry import KINDS, project_on_path
from pipeline.testing.suite import OptionChecks, Outcome, Report, Subject, Suite

__all__ = ["Outcome", "Report", "assert_passes", "check"]


def check(plugin: str, overrides: Sequence[str] = ()) -> Report:
    """Tests a plugin, given as "KIND=NAME", against its contract. Leaves no run behind."""
    kind, _, name = plugin.lstrip("+").partition("=")
    if kind not in KINDS:
        raise UserError(f"There is no kind of plugin '{kind}'. {suggest(kind, KINDS)}")
    if not name or "," in name:
        raise UserError(
            f"Name one plugin, as in {kind}=NAME. `pipeline plugins {kind}` lists them."
        )
    if isinstance(overrides, str):
        raise UserError('Give the overrides as a list: check("optimizer=sgd", ["optimizer.lr=1"]).')
    choice = f"{'+' if kind in LIST_KINDS else ''}{kind}={name}"
    with project_on_path(), preserve_hydra_state(), tempfile.TemporaryDirectory() as scratch:
        subject = Subject(Composer(), kind, name, [choice, *overrides], Path(scratch))
        trainer, is_picked = subject.config.trainer, subject.config.picked("trainer.accelerator")
        stays_on_cpu = trainer.rules_out_gpus() if is_picked else hasattr(trainer, "accelerator")
        if is_command() and stays_on_cpu:
            hide_gpus()

        from pipeline.sweep.preload import one_thread

        report = Report(f"{kind}={name}")
        # What the plugin prints, over dozens of trials, would bury the report.
        with one_thread(), contextlib.redirect_stdout(io.StringIO()):
            OptionChecks(subject).run(report)
            _suite_for(kind)(subject).run(report)
    return report


def _suite_for(kind: str) -> type[Suite]:
    """Imports the checks, and so torch, only after the config has been found valid."""
    from pipeline.testing.data import DataChecks
    from pipeline.testing.modifier import ModifierChecks
    from pipeline.testing.optimizer import OptimizerChecks
    from pipeline.testing.results import EvalChecks, ExporterChecks
    from pipeline.testing.scheduler import SchedulerChecks
    from pipeline.testing.training import ModelChecks, MonitorChecks, TrainerChecks

    suites: dict[str, type[Suite]] = {
        "data": DataChecks,
        "model": ModelChecks,
        "optimizer": OptimizerChecks,
        "modifier": ModifierChecks,
        "scheduler": SchedulerChecks,
        "trainer": TrainerChecks,
        "monitor": MonitorChecks,
        "eval": EvalChecks,
        "exporter": ExporterChecks,
    }
    return suites[kind]


def assert_passes(plugin: str, overrides: Sequence[str] = ()) -> None:
    """Raises AssertionError, with the whole report, if a check fails."""
    __tracebackhide__ = True
    report = check(plugin, overrides)
    if report.failures:
        raise AssertionError(f"\n{report}")
