"""The contract of a trainer plugin."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from pydantic import Field

from pipeline.core.machine import import_modules
from pipeline.core.plugin.spec import Spec

if TYPE_CHECKING:
    import torch

    from pipeline.core.plugin.config import Config
    from pipeline.core.plugin.data import Data
    from pipeline.core.plugin.monitor import EvalReport, StepReport

DEFAULT_EPOCHS = 100


class Supervisor(Protocol):
    """Runs the monitors, evaluations and checkpoints of one run, and says when to stop."""

    steps: int
    epoch: int
    position: int
    """Batches done in this epoch. On a resume, go on from these three."""
    resumed: dict[str, Any] | None
    """On a resume, what `state` returned. The weights are loaded already."""
    direction: Literal["min", "max"]
    """Which way the objective improves."""
    random: AbstractContextManager[Any]
    """Within it, the global generators are this run's. `fit` is called within it."""

    def start(
        self,
        *,
        total_steps: int | None = None,
        state: Callable[[], dict[str, Any]] = ...,
        evaluating: Callable[[], AbstractContextManager[Any]] = ...,
        validating: Callable[[], AbstractContextManager[Any]] = ...,
        on_evaluation: Callable[[EvalReport], None] = ...,
        own_evaluations: Collection[str] = (),
        min_epochs: int = 0,
        distributed: bool = False,
        kept_state: Callable[[], dict[str, Any]] | None = None,
        applies_max_steps: bool = True,
    ) -> None:
        """Call it once, before the first update.

        `state` gives what the trainer needs for an exact resume. `evaluating` is entered whenever
        the weights are scored or kept; `validating`, only for scoring. The eval specs in
        `own_evaluations` are scored only when the trainer calls `evaluate`. A monitor's stop waits
        for `min_epochs`. `distributed` says that there are several ranks, which all make each call.
        `kept_state` gives what to keep beside the latest weights, when those are the kept ones.
        Without `applies_max_steps`, the trainer counts towards `max_steps` in its own way.
        """

    def step(self, report: StepReport, *, save: bool = True) -> bool:
        """Call it after each update. Returns whether to stop.

        With `save=False`, call `save_if_due` before the next update.
        """

    def save_if_due(self) -> None:
        """Writes a checkpoint if one is due. After Ctrl-C it saves and raises KeyboardInterrupt."""

    def evaluate(
        self,
        spec: str,
        scores: Mapping[str, float] | None = None,
        weights: Mapping[str, torch.Tensor] | None = None,
    ) -> bool:
        """Scores an eval spec now, or takes the trainer's `scores`. Returns whether to stop.

        `weights` are copies to keep if they are the best, where the model's were not those scored.
        """

    def complete_best(
        self, make: Callable[[], tuple[Mapping[str, torch.Tensor], dict[str, Any]]]
    ) -> None:
        """If the latest step is the best so far, `make` gives its weights and its further state."""

    def log(self, metrics: Mapping[str, float]) -> None:
        """Records metrics at the latest step."""

    def stop(self, reason: str, by: str = "trainer") -> None:
        """Ends training at the next `step`. The first reason given is the one recorded."""

    def end_training(self) -> None:
        """Call it before changing the weights other than by an update, as averaging does at the
        end. A resume with a higher limit goes on from the weights of this moment."""

    def finish(self, keep_last: bool = False) -> None:
        """Scores the last weights and stores the best, or with `keep_last` the last.

        The run calls it if `fit` did not.
        """


@dataclass(frozen=True, eq=False)
class FitContext:
    path: Path
    """The run folder."""
    config: Config
    data: Data
    model: torch.nn.Module
    """Train it in place: evaluations and checkpoints read its weights."""
    supervisor: Supervisor
    evaluators: Mapping[str, Any] = field(default_factory=dict)
    """What `TrainerSpec.evaluators` gave."""


class TrainerSpec(Spec):
    """Fits the model, reporting each step to the supervisor."""

    kind: ClassVar[str] = "trainer"
    converges: ClassVar[bool] = False
    """Set it if the trainer solves to an optimum. Its last weights are then kept unless a
    monitor stopped it, and `early_stopping` acts only when configured."""
    sets_up_modules: ClassVar[bool] = False
    """Whether `fit` calls a LightningModule's `setup`, and loads the weights that wait for it."""
    imports: ClassVar[tuple[str, ...]] = ()
    """Slow modules that `fit` needs, for `preload`."""
    stack_size: ClassVar[int] = 1
    """The most runs that `fit_together` is given."""

    max_steps: int | None = Field(None, ge=1)
    """Stop after this many updates."""
    max_epochs: int | None = Field(None, ge=1)
    """Stop after this many passes; 100 when neither limit is set."""
    threads: int | None = Field(None, ge=1)
    """CPU threads for each process. Null: one for a small dense network, or else the cores."""

    @property
    def epoch_limit(self) -> int | None:
        return self.max_epochs or (None if self.max_steps else DEFAULT_EPOCHS)

    def check_fit(self, config: Config, data: Data, model: torch.nn.Module) -> None:
        """Raises UserError if it cannot train this model on this data here. No run exists yet."""

    def preload(self, config: Config) -> None:
        """A sweep calls it once, before it forks its trials."""
        import_modules(self.imports)

    def prepare_model(self, model: torch.nn.Module, datamodule: Any) -> None:
        """Completes a model that has just been built, before any stored weights are loaded."""

    def set_progress(self, model: torch.nn.Module, epoch: int, step: int) -> None:
        """Tells a rebuilt model when in training its weights were kept."""

    def evaluators(
        self,
        config: Config,
        data: Data,
        model: torch.nn.Module,
        build: Callable[[Config, Data], dict[str, Any]],
    ) -> dict[str, Any]:
        """What scores each eval spec. `build` gives the usual ones."""
        return build(config, data)

    def score(
        self,
        evaluator: Any,
        model: torch.nn.Module,
        *,
        path: Path | None = None,
        plot: Path | None = None,
    ) -> dict[str, float]:
        """Scores the kept weights. `path` is the run folder, or None under `pipeline eval`."""
        return dict(evaluator.score(model, plot=plot))

    def process_count(self) -> int:
        """How many ranks to start on this machine. With one, training stays in this process."""
        return 1

    def rank_count(self) -> int:
        """Ranks over all machines."""
        return self.process_count()

    def device_type(self) -> str:
        """Where the kept weights are scored: `cpu`, `cuda` or `mps`."""
        return "cpu"

    def can_use_gpus(self) -> bool:
        """Whether a sweep should give its trials GPUs, if there are any. Imports no torch."""
        return False

    def gpu_numbers(self) -> list[int] | None:
        """The GPUs that the config names. The kept weights are scored on the first."""
        return None

    def whole_model_device(self) -> str:
        """Where this rank runs the whole model outside `fit`, as it does to score it."""
        if self.is_sharded():  # It may not fit on one GPU.
            return "cpu"
        kind, numbers = self.device_type(), self.gpu_numbers()
        if kind != "cuda" or (not numbers and self.rank_count() == 1):
            return kind
        numbers = numbers or list(range(self.process_count()))
        local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
        return f"cuda:{numbers[local_rank % len(numbers)]}"

    def gradient_clipping(self) -> tuple[Literal["norm", "value"], float] | None:
        """What is limited, and to how much."""
        return None

    def is_compiled(self) -> bool:
        return False

    def is_sharded(self) -> bool:
        """Whether each rank holds only a part of the parameters."""
        return False

    def stack_key(self, config: Config) -> str | None:
        """A sweep's trials with the same key may go to `fit_together`. Imports no torch."""
        return None

    @classmethod
    def in_place_of(cls, config: Config) -> bool:
        """Whether this trainer trains `config` as its own trainer would, and faster."""
        return False

    @classmethod
    def hint(cls, configs: Sequence[Config]) -> str | None:
        """A line for a sweep of these trials under another trainer, if this one would gain much."""
        return None

    @abstractmethod
    def fit(self, context: FitContext) -> None:
        """Calls `supervisor.start` once, then `supervisor.step` after each update until True."""

    def fit_together(
        self, contexts: Sequence[FitContext]
    ) -> Iterator[tuple[FitContext, BaseException | None]]:
        """Fits several runs, and yields each as it ends, with what it raised.

        One run's exception, a KeyboardInterrupt too, must not end the others: on Ctrl-C each
        supervisor saves and raises in its turn.
        """
        for context in contexts:
            try:
                with context.supervisor.random:
                    context.config.trainer.fit(context)
            except (Exception, KeyboardInterrupt) as error:
                yield context, error
            else:
                yield context, None
