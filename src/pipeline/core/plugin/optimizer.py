"""The contracts of optimizer and scheduler plugins."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from pipeline.core.plugin.spec import Options, Spec

if TYPE_CHECKING:
    import torch

    from pipeline.core.plugin.data import Batch


_SEARCH_SPAN = 30
DECAYED = 0.1
"""A schedule that ends at this fraction of its rate, or below, has decayed fully."""
Role = Literal["embedding", "hidden", "head", "vector"]


class ParameterGroup(Options):
    """Selects parameters, and says how they train. Any other key is one of the optimizer's."""

    model_config = ConfigDict(extra="allow")

    pattern: str | None = Field(None, min_length=1)
    """A parameter's or a layer's name, where * stands for any text."""
    role: Role | None = None
    """Selects the parameters that have this role, among those that `pattern` matches."""
    lr: float | None = Field(None, ge=0)
    """The group's learning rate. Null: the optimizer's."""
    lr_scale: float | None = Field(None, ge=0)
    """Multiplies the rate that the group would have."""
    weight_decay: float | None = Field(None, ge=0)
    """The group's weight decay. Null: the optimizer's."""
    optimizer: str | dict[str, Any] | None = None
    """Another optimizer for the group, by its name or its import path."""
    freeze: bool = False
    """Leave these parameters as they are."""

    @model_validator(mode="after")
    def _selects_and_sets(self) -> Self:
        if self.pattern is None and self.role is None:
            raise ValueError("give a group a pattern or a role")
        for key in self.model_extra or {}:
            if key in ("params", "param_names", "sparse", "inherited", "groups", "head"):
                raise ValueError(f"a group cannot set {key}")
        rates = (self.lr, self.lr_scale, self.weight_decay)
        if self.freeze == (self.has_own_keys or any(value is not None for value in rates)):
            raise ValueError(
                "give a group lr or weight_decay, or another setting, or else freeze: true"
            )
        return self

    @property
    def has_own_keys(self) -> bool:
        """Whether it differs from the other groups in more than its rate and its decay."""
        return self.optimizer is not None or bool(self.model_extra)

    @model_serializer(mode="wrap")
    def _without_unset(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # A stored sweep would look edited if its groups gained keys.
        newer = ("role", "lr_scale", "optimizer")
        return {k: v for k, v in serialize(self).items() if v is not None or k not in newer}


@dataclass(frozen=True, kw_only=True)
class OptimizerNeeds:
    """How an optimizer must be stepped. The defaults describe torch's SGD and Adam."""

    gradient_first: bool = False
    """It expects a backward pass before `step`, and may never call the closure."""
    repeats_closure: bool = False
    """It calls the closure for the gradient at weights of its own choosing, as SAM does."""
    reads_loss: bool = False
    """It uses the loss's value, as a line search does."""
    gradient_graph: bool = False
    """It differentiates the gradients, so the backward pass needs `create_graph=True`."""
    applies_decay: bool = True
    """It applies each group's `weight_decay`. If not, the decay is added to the gradients."""
    decoupled_decay: bool | None = None
    """Whether a `custom` class's decay shrinks the weights directly. Only modifiers ask."""


@dataclass(frozen=True, kw_only=True)
class OptimizerContext:
    """What `build` and `after_update` may know of the run."""

    model: torch.nn.Module
    roles: Mapping[str, Role]
    """Each parameter's role, by its name. An embedding that is tied to the head is an embedding."""
    count_steps: Callable[[], int | None] = lambda: None
    """Gives `total_steps`. It is called late, since it may have to open the user's data loader."""
    task: str | None = None
    """Such as classification or regression. None if the data does not say."""
    step: int = 0
    """In `after_update`, the number of updates so far, counting this one."""
    batch: Batch | None = None
    """In `after_update`, the update's last batch, on the model's device."""

    @property
    def total_steps(self) -> int | None:
        """The number of updates in the whole run, or None if the data's length is unknown."""
        return self.count_steps()


class OptimizerSpec(Spec):
    """Builds a torch optimizer."""

    kind: ClassVar[str] = "optimizer"
    decoupled_decay: ClassVar[bool] = False
    """True if decay shrinks the weights directly, as in AdamW. Removes the `regularization` key."""
    needs: ClassVar[OptimizerNeeds | None] = None
    """How to step the optimizer. With None, a few steps on small tensors find that out."""
    from_model: ClassVar[bool] = False
    """True if the model builds its own optimizer, so that `build` is not called."""

    lr: float = Field(0.001, ge=0)
    """The learning rate."""
    weight_decay: float = Field(0.0, ge=0)
    """How strongly weights are pulled towards zero."""
    regularization: Literal["l2", "l1", "l1l2"] = "l2"
    """What is added to the gradient: weight_decay times the weight, times its sign, or both."""
    groups: list[ParameterGroup] = Field(default_factory=list)
    """Settings by role or name, such as [{role: vector, weight_decay: 0}]. The first match wins."""
    head: str | None = None
    """The layer that has the role `head`. Null: a forward pass finds it."""

    @model_serializer(mode="wrap")
    def _without_unset_head(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # Plugins pass their dumped options to a class, which has no such argument.
        return {k: v for k, v in serialize(self).items() if v is not None or k != "head"}

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if cls.decoupled_decay:
            cls.__pydantic_fields__.pop("regularization", None)
        # A subclass that overrides `build` does not inherit `needs`, which may no longer be true.
        nearest = next(base for base in cls.__mro__ if {"build", "needs"} & set(vars(base)))
        if "needs" not in vars(nearest):
            cls.needs = None

    @field_validator("lr", "weight_decay", check_fields=False)
    @classmethod
    def _refuse_negative(cls, value: float | None) -> float | None:
        # A subclass that gives a field a new default drops its range, but not its validators.
        if value is not None and value < 0:
            raise ValueError("should be greater than or equal to 0")
        return value

    @abstractmethod
    def build(self, params: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Builds the optimizer from a list of parameter groups, as torch's optimizers take them.

        Each group carries its `lr`, `weight_decay` and `param_names`. Unless `needs` is declared,
        this is also called on small stand-in tensors before training. Add an argument named
        `context` to be given an `OptimizerContext`; then it only ever gets the real parameters.
        """

    def after_update(self, optimizer: torch.optim.Optimizer, context: OptimizerContext) -> None:
        """Runs after each update, with its gradients still in place. It may run the model again."""

    @property
    def has_after_update(self) -> bool:
        return type(self).after_update is not OptimizerSpec.after_update

    @property
    def stated_decoupled_decay(self) -> bool | None:
        """`decoupled_decay` if a subclass sets it, and None if it is only the default."""
        subclasses = [base for base in type(self).__mro__ if base is not OptimizerSpec]
        is_stated = any("decoupled_decay" in vars(base) for base in subclasses)
        return self.decoupled_decay if is_stated else None

    @property
    def uses_model(self) -> bool:
        """Whether `build` needs the real model, so that it cannot be tried on stand-ins."""
        return "context" in inspect.signature(self.build).parameters

    def search_space(self) -> dict[str, str]:
        """Returns what `compare` tunes: a Hydra sweep for each key, named without `optimizer.`."""
        return {"lr": log_interval(self.lr)}

    @property
    def marks_hidden_matrices(self) -> bool:
        """Whether groups come split in two, with `use_muon` true for the hidden matrices."""
        return False


def log_interval(center: float) -> str:
    return f"tag(log, interval({center / _SEARCH_SPAN:.3g}, {center * _SEARCH_SPAN:.3g}))"


@dataclass(frozen=True)
class SchedulerContext:
    optimizer: torch.optim.Optimizer
    total_steps: int | None
    """The number of updates in the whole run, or None if the data's length is unknown."""
    direction: Literal["min", "max"] = "min"
    """Which way the objective improves."""


class SchedulerSpec(Spec):
    """Builds a learning rate schedule."""

    kind: ClassVar[str] = "scheduler"

    def spans_run(self) -> bool:
        """Returns whether the schedule is planned for the whole run, in which case early stopping
        is off by default. Return False if the run may end at any step."""
        return True

    def ends_decayed(self, total_steps: int) -> bool | None:
        """Returns whether a run of this length ends with a full decay that was planned for it, as
        a speed-up needs. With None, the last rate that the run logged decides."""
        return None if self.spans_run() else False

    def shared_steps(self, total_steps: int) -> int:
        """Returns how many of the first updates have the same rates in every longer run. A sweep
        over budgets trains those once. A subclass must state this again."""
        return 0

    @abstractmethod
    def build(self, context: SchedulerContext) -> torch.optim.lr_scheduler.LRScheduler | None:
        """The scheduler is stepped after each update, or each evaluation if ReduceLROnPlateau."""
