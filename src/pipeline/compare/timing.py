"""Times each optimizer alone, and measures its state.

The runs' own times will not do. Runs share the machine, a stack or a trunk, and they stop to
evaluate. So a short stretch of each optimizer's winner is trained again, and nothing is kept.
"""

from __future__ import annotations

import itertools
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from pipeline.compare.plan import Workload
from pipeline.compare.record import Experiment, Pace
from pipeline.core.console import say
from pipeline.core.machine import hide_gpus
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.monitor import StepReport
from pipeline.core.plugin.trainer import FitContext, Supervisor
from pipeline.store.result import describe
from pipeline.store.tracking import describe as provenance
from pipeline.sweep.preload import call_in_child, import_training

if TYPE_CHECKING:
    from pipeline.core.plugin.data import Data
    from pipeline.run.parts import RunParts

ROUNDS = 3
UNTIMED_STEPS = 3
"""The first steps allocate the state, and may compile."""
MIN_STEPS, MAX_STEPS = 10, 100
MAX_SECONDS = 2.0
"""A round ends early after this long, once it has had MIN_STEPS."""
_ALONE: dict[str, object] = {
    # A stack of one steps some optimizers by a faster path than others.
    "batched": False,
    # These would write outside the scratch folder.
    "callbacks": [],
    "loggers": [],
    "profiler": None,
    "default_root_dir": None,
    "max_epochs": None,
    "max_examples": None,
}


def time_optimizers(path: Path, workload: Workload, experiments: Sequence[Experiment]) -> None:
    """Times the winners of `workload`, and notes the times in each of its study's experiments."""
    [timed] = [experiment for experiment in experiments if experiment.name == workload.name]
    configs, hosts = {}, set()
    for entry in workload.entries:
        winner = timed.optimizers[entry.label].winner
        if winner:
            configs[entry.label] = entry.config_of(path / winner.folder)
            hosts.add(provenance.read(path / winner.folder).get("host", platform.node()))
    if not configs:
        return
    found: Mapping[str, Pace | str]
    if workload.config.trainer.rank_count() > 1:
        found = dict.fromkeys(configs, "its runs had several ranks")
    elif hosts != {platform.node()}:
        found = dict.fromkeys(configs, "the runs trained on another machine")
    else:
        say(f"Timing each optimizer alone on {workload.study}.")
        steps = max(timed.steps - UNTIMED_STEPS, MIN_STEPS)
        found = _time_in_child(configs, min(steps, MAX_STEPS))
    for experiment, (label, outcome) in itertools.product(experiments, found.items()):
        optimizer = experiment.optimizers[label]
        if isinstance(outcome, str):
            optimizer.why_untimed = outcome
        elif optimizer.pace:
            optimizer.pace = outcome.model_copy(update={"steps": optimizer.pace.steps})


def _time_in_child(configs: dict[str, Config], steps: int) -> Mapping[str, Pace | str]:
    """Uses another process, so that this one starts neither CUDA nor OpenMP's threads."""
    import_training(next(iter(configs.values())))
    with TemporaryDirectory() as scratch:
        # Whatever a user's module logs to MLflow must not start a run in the real store.
        env = {"MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db", "MLFLOW_RUN_ID": ""}
        folder = Path(scratch)
        found = call_in_child(lambda: _time(configs, steps, folder), folder / "log", env)
    return found or dict.fromkeys(configs, "the process that timed it ended without a result")


def _time(configs: dict[str, Config], steps: int, scratch: Path) -> dict[str, Pace | str]:
    """Returns each optimizer's pace, or why it has none."""
    from pipeline.components.models.build import load_data

    first = next(iter(configs.values()))
    if first.trainer.rules_out_gpus():
        hide_gpus()
    data = load_data(first)
    paces = {label: Pace(steps=steps) for label in configs}
    failures = {}
    # The optimizers take turns, so that a change in the machine's load meets them all.
    for number, (_, label) in enumerate(itertools.product(range(ROUNDS), configs)):
        config, pace = configs[label], paces[label]
        try:
            stopwatch = _train(config, data, steps, scratch / str(number))
            pace.rounds.append(statistics.fmean(stopwatch.seconds))
        except Exception as error:  # A plugin may raise anything, and the verdicts still stand.
            failures[label] = config.hide(describe(error))
        else:
            pace.seconds_per_step = statistics.median(pace.rounds)
            pace.state_bytes, pace.device = stopwatch.state_bytes, config.trainer.device_type()
    return {**paces, **failures}


def _train(config: Config, data: Data, steps: int, folder: Path) -> Stopwatch:
    from pipeline.run.parts import build, threads

    changes = _ALONE | {"max_steps": UNTIMED_STEPS + steps}
    known = {key: v for key, v in changes.items() if key in type(config.trainer).model_fields}
    trainer = config.trainer.model_copy(update=known)
    folder.mkdir()
    with threads(config):
        parts = build(config.model_copy(update={"trainer": trainer}), data)
        stopwatch = Stopwatch(parts, steps)
        context = FitContext(
            folder, parts.config, parts.data, parts.model, stopwatch, parts.evaluators
        )
        with parts.random, suppress(_Timed):
            trainer.fit(context)
    return stopwatch


class _Timed(Exception):
    """Leaves the trainer without the scoring and saving that would follow a stop."""


class Stopwatch(Supervisor):
    """A supervisor that only times the updates. It has no monitors, scores or checkpoints."""

    def __init__(self, parts: RunParts, steps: int) -> None:
        self.steps = self.epoch = self.position = self.examples = 0
        self.resumed, self.direction, self.random = None, parts.direction, parts.random
        self.seconds: list[float] = []
        self.state_bytes: int | None = None
        self._wanted, self._since = steps, 0.0

    def start(
        self,
        *,
        state: Callable[[], dict[str, Any]] = dict,
        optimizers: Sequence[Any] = (),
        **_: Any,
    ) -> None:
        self._state, self._optimizers = state, optimizers

    def step(self, report: StepReport, *, save: bool = True) -> bool:
        float(report.raw_loss)  # This waits for the device.
        if report.step > UNTIMED_STEPS:
            self.seconds.append(_clock() - self._since)
        self.steps, self.epoch = report.step, report.epoch + report.ends_epoch
        self.position = 0 if report.ends_epoch else report.position
        is_long = len(self.seconds) >= MIN_STEPS and sum(self.seconds) > MAX_SECONDS
        if is_long or len(self.seconds) == self._wanted:
            if self._optimizers:
                states = [optimizer.state_dict() for optimizer in self._optimizers]
                self.state_bytes = sum(_sizes([states, self._state().get("modifiers")]))
            raise _Timed
        self._since = _clock()
        return False

    def evaluate(self, spec: str, scores: Any = None, weights: Any = None) -> bool:
        self._since = _clock()  # The trainer's own validation is no part of the next update.
        return False

    def _ignore(self, *_: Any, **__: Any) -> None:
        """Stands for the calls that would record or save something."""

    save_if_due = complete_best = log = stop = end_training = finish = _ignore


def _clock() -> float:
    """Returns seconds of wall time, less those that this thread has waited for a free core."""
    now = time.perf_counter()
    with suppress(OSError):  # Only Linux tells.
        return now - int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return now


def _sizes(state: object) -> Iterator[int]:
    """Yields the bytes of each tensor in nested state."""
    import torch

    if isinstance(state, torch.Tensor):
        yield (state.coalesce().values() if state.is_sparse else state).nbytes
    elif isinstance(state, Mapping | list | tuple):
        for value in state.values() if isinstance(state, Mapping) else state:
            yield from _sizes(value)
