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
LIMITS = ("trainer.max_steps", "trainer.max_epochs", "trainer.max_examples")


class Supervisor(Protocol):
    """Runs the monitors, evaluations and checkpoints of one run, and says when to stop."""

    steps: int
    epoch: int
    position: int
    """The batches done in this epoch. On a resume, continue from these three counters."""
    examples: int | None
    """The sum of the reports' `rows`. None for a run that began before they were counted."""
    resumed: dict[str, Any] | None
    """On a resume, what `state` returned. The weights are loaded already."""
    direction: Literal["min", "max"]
    """Which way the objective improves."""
    random: AbstractContextManager[Any]
    """Inside this context the global random generators are this run's. `fit` runs inside it."""

    def start(
        self,
        *,
        total_steps: int | None = None,
        state: Callable[[], dict[str, Any]] = ...,
        evaluating: Callable[[], AbstractContextManager[Any]] = ...,
        on_evaluation: Callable[[EvalReport], None] = ...,
        own_evaluations: Collection[str] = (),
        min_epochs: int = 0,
        distributed: bool = False,
        kept_state: Callable[[], dict[str, Any]] | None = None,
        applies_max_steps: bool = True,
        optimizers: Sequence[torch.optim.Optimizer] = (),
    ) -> None:
        """Call it once, before the first update.

        `state` returns what the trainer needs for an exact resume. `evaluating` is entered whenever
        the weights are scored or kept. The eval specs in `own_evaluations` are scored only when the
        trainer calls `evaluate`. A monitor cannot stop training before `min_epochs`. Set
        `distributed` if there are several ranks, which must all make each call. `kept_state`
        returns the state to store with the latest weights, if those are kept. Unset
        `applies_max_steps` if the trainer enforces `max_steps` itself. Monitors can read
        `optimizers`.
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

        If the scores are not those of the model's current weights, pass a copy of the scored ones.
        """

    def complete_best(
        self, make: Callable[[], tuple[Mapping[str, torch.Tensor], dict[str, Any]]]
    ) -> None:
        """If the latest step is the best so far, keeps the weights and state from `make`."""

    def log(self, metrics: Mapping[str, float]) -> None:
        """Records metrics at the latest step."""

    def stop(self, reason: str, by: str = "trainer") -> None:
        """Ends training at the next `step`. The first reason given is the one recorded."""

    def end_training(self) -> None:
        """Call it before a final change of the weights that is not an update, such as averaging. A
        resume with a higher limit continues from the weights as they are now."""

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
    """What `TrainerSpec.evaluators` returned."""


@dataclass(frozen=True, eq=False)
class ForkContext:
    checkpoint: dict[str, Any]
    """The parent's. Its entry `trainer` is what the trainer's `state` returned."""
    before: Config
    """The config that trained the checkpoint."""
    config: Config
    keys: Sequence[str]
    """The keys in which the two configs differ."""
    data: Data
    model: torch.nn.Module

    def changed(self, *groups: str) -> list[str]:
        """Returns the differing keys that are among these, or lie below one of them."""
        return [key for key in self.keys if any(f"{key}.".startswith(f"{g}.") for g in groups)]


class TrainerSpec(Spec):
    """Fits the model, reporting each step to the supervisor."""

    kind: ClassVar[str] = "trainer"
    converges: ClassVar[bool] = False
    """Set it if the trainer solves to an optimum. Its last weights are then kept unless a
    monitor stopped it, and `early_stopping` acts only when configured."""
    sets_up_modules: ClassVar[bool] = False
    """Whether `fit` calls a LightningModule's `setup`, and loads the weights that wait for it."""
    applies_modifiers: ClassVar[bool] = False
    """Whether `fit` applies `config.modifier`. If not, a run with a modifier is refused."""
    imports: ClassVar[tuple[str, ...]] = ()
    """The slow modules that `fit` needs, which `preload` imports."""
    stack_size: ClassVar[int] = 1
    """The most runs that `fit_together` is given."""
    fork_keys: ClassVar[tuple[str, ...]] = ()
    """What a fork may change, besides what a resume may. See `adapt_checkpoint`."""

    max_steps: int | None = Field(None, ge=1)
    """Stop after this many updates."""
    max_epochs: int | None = Field(None, ge=1)
    """Stop after this many epochs, or after 100 if no limit is set."""
    max_examples: int | None = Field(None, ge=1)
    """Stop with the update that brings the rows trained on to this many, over all ranks."""
    threads: int | None = Field(None, ge=1)
    """CPU threads for each process. Null: one for a small dense network, or else the cores."""

    @property
    def epoch_limit(self) -> int | None:
        return self.max_epochs or (None if self.max_steps or self.max_examples else DEFAULT_EPOCHS)

    def check_fit(self, config: Config, data: Data, model: torch.nn.Module) -> None:
        """Raises UserError, before a run exists, if it cannot train this model on this data."""

    def adapt_checkpoint(self, fork: ForkContext) -> None:
        """Changes a parent's checkpoint in place, so that `fit` goes on with the fork's settings.

        Raises UserError for a change that cannot apply.
        """

    def preload(self, config: Config) -> None:
        """Imports what `fit` needs. A sweep calls it once, before it forks its trials."""
        import_modules(self.imports)

    def prepare_model(self, model: torch.nn.Module, datamodule: Any) -> None:
        """Completes a model that has just been built, before any stored weights are loaded."""

    def set_progress(self, model: torch.nn.Module, epoch: int, step: int) -> None:
        """Tells a rebuilt model the epoch and the step at which its weights were kept."""

    def evaluators(
        self,
        config: Config,
        data: Data,
        model: torch.nn.Module,
        build: Callable[[Config, Data], dict[str, Any]],
    ) -> dict[str, Any]:
        """Returns an evaluator for each eval spec. `build` returns the usual ones."""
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
        """Returns how many ranks to start on this machine. A single one runs in this process."""
        return 1

    def rank_count(self) -> int:
        """Returns the number of ranks over all machines."""
        return self.process_count()

    def device_type(self) -> str:
        """Returns where the kept weights are scored: `cpu`, `cuda` or `mps`."""
        return "cpu"

    def can_use_gpus(self) -> bool:
        """Returns whether a sweep should give its trials GPUs. It must not import torch."""
        return False

    def rules_out_gpus(self) -> bool:
        """Returns whether the GPUs may be hidden from the run's process."""
        return False

    def has_16_bit_weights(self) -> bool:
        """Returns whether the weights train in bfloat16, in which a GPU then scores them too."""
        return False

    def gpu_numbers(self) -> list[int] | None:
        """Returns the GPUs that the config names. The kept weights are scored on the first."""
        return None

    def whole_model_device(self) -> str:
        """Returns the device on which this rank runs the whole model outside `fit`, to score it."""
        if self.is_sharded():  # It may not fit on one GPU.
            return "cpu"
        kind, numbers = self.device_type(), self.gpu_numbers()
        if kind != "cuda" or (not numbers and self.rank_count() == 1):
            return kind
        numbers = numbers or list(range(self.process_count()))
        local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
        return f"cuda:{numbers[local_rank % len(numbers)]}"

    def gradient_clipping(self) -> tuple[Literal["norm", "value"], float] | None:
        """Returns whether the gradient's norm or its values are clipped, and the limit."""
        return None

    def is_compiled(self) -> bool:
        return False

    def is_sharded(self) -> bool:
        """Returns whether each rank holds only a part of the parameters."""
        return False

    def stack_key(self, config: Config) -> str | None:
        """Returns a key that trials must share for `fit_together`. It must not import torch."""
        return None

    @classmethod
    def in_place_of(cls, config: Config) -> bool:
        """Returns whether this trainer can replace the one in `config`: same result, but faster."""
        return False

    @classmethod
    def options_in_place_of(cls, config: Config) -> dict[str, object]:
        """Returns the options that it needs, to replace the trainer of this trial of a sweep."""
        return {}

    @classmethod
    def hint(cls, configs: Sequence[Config]) -> str | None:
        """A sweep does not call this, since it chooses the faster trainer itself."""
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
            except (Exception, KeyboardInterrupt) as error:  # The run records what it raised.
                yield context, error
            else:
                yield context, None
