"""The contract of a modifier plugin, which changes the step of any optimizer."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from pipeline.core.plugin.spec import Spec

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ModifierContext:
    """Describes one parameter in the update that is being modified."""

    param: Tensor
    """The weights that the step will be added to. Decoupled decay has already shrunk them."""
    grad: Tensor
    """The gradient at the start of the update, after clipping and with any coupled decay."""
    lr: float
    """The learning rate of the parameter's group in this update."""
    count: int
    """The number of this parameter's updates so far, counting this one."""


class ModifierSpec(Spec):
    """Changes the step that an optimizer takes, one parameter at a time."""

    kind: ClassVar[str] = "modifier"

    def init(self, param: Tensor) -> dict[str, Tensor]:
        """Returns the modifier's state for a parameter, before that parameter's first update."""
        return {}

    @abstractmethod
    def modify(
        self, step: Tensor, state: dict[str, Tensor], context: ModifierContext
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the new step and the new state, and changes no argument.

        `step` is what the optimizer, followed by the earlier modifiers, would add to the weights.
        """
