"""Finds each parameter's role from a forward pass, and holds what else an optimizer may ask for."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.data.splits import encode_rows, form_of
from pipeline.core.compat.lightning import is_instance
from pipeline.core.compat.torch import tree_leaves
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Schema
from pipeline.core.plugin.optimizer import OptimizerContext, Role

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
TRACED_ROWS = 3
# What compiling, sharding and activation checkpointing put into parameter names.
_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# These calls look a parameter up, or combine it with the data value by value. All others multiply.
_ELEMENTWISE = {
    *("add", "radd", "iadd", "sub", "rsub", "mul", "rmul", "imul", "div", "truediv", "addcmul"),
    *("cat", "concat", "stack", "where", "getitem", "setitem", "index_select", "gather"),
    *("embedding", "embedding_bag", "layer_norm", "rms_norm"),
}
# These take only a type, a device or a shape from their other arguments.
_CONVERSIONS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


def parameter_names(model: nn.Module) -> dict[Tensor, list[str]]:
    """Returns all names of each parameter. A tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(_WRAPPERS.sub("", name))
    return names


def matching(pattern: str, names: dict[Tensor, list[str]], key: str) -> list[Tensor]:
    """Returns the parameters that the pattern names, directly or through their layer."""
    matched = [
        param
        for param, aliases in names.items()
        if any(fnmatchcase(name, pattern + end) for name in aliases for end in ("", ".*"))
    ]
    if not matched:
        hint = suggest(pattern, [name for aliases in names.values() for name in aliases])
        raise UserError(
            f"{key}: '{pattern}' matches no parameter. {hint} Write * for any text, as in *.bias."
        )
    return matched


class Roles(Mapping[str, Role]):
    """Each parameter's role, by name. The model runs only when a role is first asked for."""

    def __init__(
        self, model: nn.Module, inputs: Callable[[], Any] | None = None, head: str | None = None
    ) -> None:
        self._model, self._inputs, self._head = model, inputs, head

    def __getitem__(self, name: str) -> Role:
        return self._found[name][0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def has(self, name: str, role: Role) -> bool:
        """An embedding that is tied to the head has both roles."""
        return role in self._found[name]

    @functools.cached_property
    def _found(self) -> dict[str, list[Role]]:
        names = parameter_names(self._model)
        layers = [layer for layer in self._model.modules() if isinstance(layer, EMBEDDINGS)]
        tables: set[Tensor] = {param for layer in layers for param in layer.parameters()}
        elementwise: set[Tensor] = set()
        if self._head:
            head = set(matching(self._head, names, "optimizer.head"))
        else:
            head, elementwise = self._trace(names)

        def roles_of(param: Tensor) -> list[Role]:
            if param.ndim < 2:
                return ["vector"]
            if param in tables:
                return ["embedding", "head"] if param in head else ["embedding"]
            if param in elementwise:  # Such as a table of positions, or a gain of shape [1, n, 1].
                return ["vector" if param.numel() == max(param.shape) else "embedding"]
            return ["head" if param in head else "hidden"]

        return {name: roles_of(param) for param, aliases in names.items() for name in aliases}

    def _trace(self, names: dict[Tensor, list[str]]) -> tuple[set[Tensor], set[Tensor]]:
        """Returns the matrices that produce the output, and those that multiply nothing."""
        model = self._model
        if self._inputs is None:
            raise self._unknown("there are no sample rows to run it on")
        matrices = [param for param in names if param.ndim >= 2]
        modes = {layer: layer.training for layer in model.modules()}
        try:
            inputs = _placed_like(self._inputs(), next(iter(names)))
            trace = _Trace(inputs, matrices)
            for layer in modes:
                layer.training = False
            with torch.no_grad(), isolated_randomness(0), trace:
                outputs = model(inputs)
        except Exception as error:  # The user's `forward` may take other arguments, or be missing.
            raise self._unknown(f"`forward` fails on the sample rows ({error})") from error
        finally:
            for layer, training in modes.items():
                layer.training = training
        output = next((leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)), None)
        if id(output) not in trace.last_matrices:
            raise self._unknown("its output cannot be followed back to its input")
        if is_instance(model, "LightningModule"):
            # Its `training_step` may go on from where `forward` ends, as an autoencoder's does.
            for param in matrices:
                if param.requires_grad and param not in trace.used:
                    raise self._unknown(f"`forward` does not use {names[param][0]}")
        return trace.last_matrices[id(output)], trace.used - trace.multiplying

    def _unknown(self, cause: str) -> UserError:
        return UserError(
            f"The optimizer must know which layer of {type(self._model).__name__} is the head, "
            f"but {cause}. Name that layer with optimizer.head=NAME."
        )


def _placed_like(inputs: Any, param: Tensor) -> Any:
    if isinstance(inputs, Tensor) and inputs.is_floating_point() and param.is_floating_point():
        return inputs.to(param.device, param.dtype)
    return inputs.to(param.device)


class _Trace(TorchFunctionMode):
    """Follows the inputs through a forward pass, and notes which matrices last multiplied them."""

    def __init__(self, inputs: Any, matrices: list[Tensor]) -> None:
        super().__init__()
        given = list(inputs.values()) if isinstance(inputs, dict) else [inputs]
        self.last_matrices: dict[int, set[Tensor]] = {id(tensor): set() for tensor in given}
        """For each tensor that depends on the inputs, by its id."""
        self.sources: dict[int, set[Tensor]] = {id(param): {param} for param in matrices}
        """For each tensor that is made from weights alone, such as a transposed matrix."""
        self.used: set[Tensor] = set()
        self.multiplying: set[Tensor] = set()
        self._alive: list[Any] = given  # A freed tensor's id could be given to another.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        made = args[:1] if name == "setitem" else tree_leaves(result)
        made = [value for value in made if isinstance(value, Tensor)]
        if not made:
            return result
        given = tree_leaves(args[:1] if name in _CONVERSIONS else (args, kwargs))
        weights = {param for value in given for param in self.sources.get(id(value), ())}
        earlier = [self.last_matrices[id(v)] for v in given if id(v) in self.last_matrices]
        last = {param for matrices in earlier for param in matrices}
        if earlier:
            self.used |= weights
            if weights and name not in _ELEMENTWISE:
                self.multiplying |= weights
                last = weights
        for value in made:
            if earlier:
                self.last_matrices[id(value)] = last
                self.sources.pop(id(value), None)
            else:
                self.sources[id(value)] = weights
        self._alive += made
        return result


@dataclass(frozen=True, kw_only=True)
class Setup(OptimizerContext):
    """The context that plugins get, and what only the framework reads."""

    roles: Roles
    is_legacy: bool = False
    """A run or a sweep of an earlier release keeps the groups and the decay that it began with."""

    @classmethod
    def of(cls, config: Config, model: nn.Module, schema: Schema, sample: Any) -> Self:
        def inputs() -> Any:
            values = encode_rows(form_of(schema), sample[:TRACED_ROWS])
            is_scaled = (schema.input_mean, schema.input_scale) != ((0.0,), (1.0,))
            return values / 1.0 if is_scaled and isinstance(values, Tensor) else values

        roles = Roles(model, None if sample is None else inputs, config.optimizer.head)
        is_legacy = config.origin.has_first_defaults
        return cls(model=model, roles=roles, task=schema.task, is_legacy=is_legacy)

    @classmethod
    def without_data(cls, model: nn.Module, head: str | None) -> Self:
        return cls(model=model, roles=Roles(model, head=head))
