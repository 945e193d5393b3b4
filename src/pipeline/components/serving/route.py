"""The route from given rows to a model's answers: a batch, the batch hooks, and a step.

`Served` makes those calls itself, so that an export can trace them. The functions after it have
Lightning's own loops make them.
"""

import inspect
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import nn

from pipeline.components.data.custom.batches import inputs_and_targets, target_key
from pipeline.components.data.custom.load import BATCH_HOOKS
from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.models.adapt import CHOSEN_INPUT
from pipeline.components.models.check import is_lightning_module
from pipeline.components.serving.targets import TargetWatch
from pipeline.components.serving.watch import Watch
from pipeline.core.compat import lightning as compat
from pipeline.core.compat.lightning import overrides, replaced
from pipeline.core.plugin.data import NamedTensors, Schema

Layout = dict[str, Any]
"""The structure of a batch, as JSON: where the inputs go, and what fills the other places."""


class Route(BaseModel):
    """How a module is served. A run finds it once, and stores it in result.json as `serving`."""

    step: Literal["predict_step", "forward"] = "forward"
    hooks: bool = False
    """Whether the batch goes through the project's batch hooks first."""
    datamodule: bool = False
    """Whether the hooks or the step need the DataModule, which must then be built again."""
    layout: Layout | None = None
    """If it is None, the batch is the inputs alone."""
    answers: Literal["scores", "probabilities", "classes", "own"] = "scores"
    """What the step returns. Scores are logits or amounts. `own` is passed on as it is."""
    omitted: list[str] = []
    """The outputs that are left out because they depend on the targets."""
    problem: str | None = None
    """Why given rows cannot be served, and what to write."""
    serves_own_loader: bool = True
    """Whether the project's predict_dataloader can be served in spite of a problem."""

    @property
    def is_plain(self) -> bool:
        """Whether calling the module on the inputs is all there is to do."""
        return self.step == "forward" and not (self.hooks or self.datamodule)


class OwnAnswers(dict[str, Any]):
    """What a step returned, by column name, where that is not to be read as logits."""


def layout_of(batch: Any, inputs: Mapping[str, torch.Tensor]) -> Layout:
    """Returns the structure of a batch. `inputs` are the tensors that given rows will replace."""
    if isinstance(batch, torch.Tensor):
        dtype = str(batch.dtype).removeprefix("torch.")
        for name, tensor in inputs.items():
            if tensor is batch:
                return {"input": name, "dtype": dtype}
        return {"filled": list(batch.shape[1:]), "dtype": dtype}
    if isinstance(batch, Mapping):
        items = {str(key): layout_of(value, inputs) for key, value in batch.items()}
        return {"named" if isinstance(batch, NamedTensors) else "dict": items}
    if isinstance(batch, list | tuple):
        if all(isinstance(item, str) for item in batch):  # Such as each row's file name.
            return {"texts": True}
        fields = getattr(batch, "_fields", None)
        return {"list": [layout_of(item, inputs) for item in batch], "fields": fields}
    return {}


def as_batch(layout: Layout | None, inputs: Any, fill: int = 0) -> Any:
    """Returns a batch like the loader's, with `fill` where that has targets or other values."""
    if layout is None:
        return inputs
    named = inputs if isinstance(inputs, dict) else {"": inputs}
    rows = next(iter(named.values())).shape[0]
    if "input" in layout:
        # The inputs are copied, because a hook may change them in place.
        return named[layout["input"]].to(getattr(torch, layout["dtype"]), copy=True)
    if "filled" in layout:
        return torch.full((rows, *layout["filled"]), fill, dtype=getattr(torch, layout["dtype"]))
    if "texts" in layout:
        # While an export is traced, the number of rows is a symbol.
        return [str(fill)] * (1 if torch.compiler.is_compiling() else rows)
    if "list" in layout:
        items = [as_batch(item, inputs, fill) for item in layout["list"]]
        return namedtuple("Batch", layout["fields"])(*items) if layout["fields"] else items
    for kind, build in (("dict", dict), ("named", NamedTensors)):
        if kind in layout:
            return build({key: as_batch(item, inputs, fill) for key, item in layout[kind].items()})
    return None


def forward_inputs(schema: Schema, batch: Any) -> Any:
    """Returns the part of a batch that `forward` takes."""
    if isinstance(batch, Mapping) and schema.named_inputs:  # It may have no targets.
        named = {name: v for name, v in batch.items() if isinstance(v, torch.Tensor)}
        return NamedTensors({name: v for name, v in named.items() if name != target_key(batch)})
    chosen = schema.preprocessing.get(CHOSEN_INPUT) if schema.form == "array" else None
    inputs = inputs_and_targets(batch)[0]
    for holder in (batch, inputs):
        if isinstance(holder, Mapping) and chosen in holder:
            return holder[chosen]
    return inputs


def by_column(outputs: Any) -> OwnAnswers:
    """Names a step's outputs: by a dict's keys, or as `prediction`, `output_1` and so on."""
    if isinstance(outputs, Mapping):
        # Every format takes an answer named `logits` for the task's own.
        named = {"output_logits" if key == "logits" else str(key): v for key, v in outputs.items()}
        return OwnAnswers({name: value for name, value in named.items() if value is not None})
    if outputs is None:
        return OwnAnswers()
    has_parts = isinstance(outputs, tuple) or (
        isinstance(outputs, list) and any(isinstance(part, torch.Tensor) for part in outputs)
    )
    parts = outputs if has_parts else [outputs]
    names = ["prediction", *(f"output_{number}" for number in range(1, len(parts)))]
    return OwnAnswers({n: part for n, part in zip(names, parts, strict=False) if part is not None})


class Served(nn.Module):
    """A model on its route, as one network from inputs to outputs that an export can trace.

    It makes the calls that Lightning's predict loop makes for one batch, and is checked against
    that loop.
    """

    def __init__(self, module: Any, schema: Schema, route: Route, datamodule: Any = None) -> None:
        super().__init__()
        self.module, self.schema, self.route = module, schema, route
        self.datamodule = datamodule if route.datamodule else None
        self.is_lightning = is_lightning_module(module)
        self.device = "cpu"
        """Where `predict` runs it. Lightning moves its own modules; move any other yourself."""
        if self.datamodule is not None and not self.is_lightning:
            # The hooks may ask their Trainer whether it is training.
            datamodule.trainer = compat.idle_trainer(compat.package_of(datamodule), datamodule)
            datamodule.trainer.predicting = True
        self.eval()

    def hooked_batch(self, inputs: Any, fill: int = 0) -> Any:
        """Returns a batch of these inputs, after the batch hooks."""
        batch = as_batch(self.route.layout, inputs, fill)
        if self.route.hooks:
            batch = self._hook("on_before_batch_transfer")(batch, 0)
            batch = self._hook("transfer_batch_to_device")(batch, torch.device("cpu"), 0)
            batch = self._hook("on_after_batch_transfer")(batch, 0)
        return batch

    def forward(self, inputs: Any) -> Any:
        batch = self.hooked_batch(inputs)
        if self.route.step == "forward":
            return self.read(self.forward_step(batch))
        takes_index = len(inspect.signature(self.module.predict_step).parameters) > 1
        return self.read(self.module.predict_step(batch, *([0] if takes_index else [])))

    def forward_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Calls `forward` on the inputs. Lightning's default step would pass the targets too."""
        inputs = forward_inputs(self.schema, batch)
        # A loader may give doubles or bytes, which the module's steps convert.
        if isinstance(inputs, torch.Tensor) and not (self.route.hooks and self.is_lightning):
            inputs = inputs if self.schema.input_dtype == "int64" else inputs.to(self._precision())
        if self.device != "cpu" and not self.is_lightning:
            inputs = inputs.to(self.device)
        return self.module(inputs)

    def _precision(self) -> torch.dtype:
        floats = (weight.dtype for weight in self.parameters() if weight.is_floating_point())
        return next(floats, torch.float32)

    def read(self, outputs: Any) -> Any:
        """Returns what the step gave, as outputs that the task reads or as answers by column."""
        if self.route.answers == "scores":
            return outputs
        if self.route.answers == "probabilities":
            # The logarithms are logits that have these probabilities.
            return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()
        if self.route.answers == "classes":
            labels = torch.tensor(self.schema.labels)
            return OwnAnswers(prediction=labels.index_select(0, outputs.long()))
        columns = by_column(outputs).items()
        return OwnAnswers({name: v for name, v in columns if name not in self.route.omitted})

    def _hook(self, name: str) -> Any:
        """Returns a batch hook. As in Lightning, the DataModule's replaces the module's."""
        for owner in (self.datamodule, self.module) if self.is_lightning else (self.datamodule,):
            if overrides(owner, name):
                return getattr(owner, name)
        return lambda batch, *_: batch


class _StopLoop(Exception):
    """Ends a Lightning loop before its last hooks, which may write the user's files."""


def predict(served: Served, inputs: list[Any]) -> list[Any]:
    """Returns the outputs for each batch of inputs, through Lightning's loop where it applies."""
    if not served.is_lightning:
        return [served(part) for part in inputs]
    batches = [as_batch(served.route.layout, part) for part in inputs]
    return [served.read(outputs) for outputs in step_outputs(served, batches)]


def step_outputs(served: Served, batches: list[Any]) -> list[Any]:
    """Returns what the step gives for each batch.

    The hooks that end a prediction do not run, since these may be only some of the rows.
    """
    found: list[Any] = []

    def stop(*_: Any) -> None:
        raise _StopLoop

    hooks = {"on_predict_batch_end": _collector(found), "on_predict_epoch_end": stop}
    with (
        _trainer(served.module, served.device, **hooks) as trainer,
        _with_batches(served.module, served.datamodule, "predict_dataloader", batches),
        _on_route(served),
        suppress(_StopLoop),
    ):
        trainer.predict(served.module, datamodule=served.datamodule, return_predictions=False)
    return [outputs for _, outputs in found]


def predict_own_loader(served: Served, datamodule: Any) -> list[tuple[int, Any]]:
    """Runs a whole `Trainer.predict`, and returns each batch's loader number and outputs."""
    module = served.module
    found: list[Any] = []
    weights = {name: value.clone() for name, value in module.state_dict().items()}

    def restore(*_: Any) -> None:
        module.load_state_dict(weights)  # Its `setup` may have made the layers anew.

    hooks = {"on_predict_start": restore, "on_predict_batch_end": _collector(found)}
    with _trainer(module, served.device, **hooks) as trainer, _on_route(served, datamodule):
        trainer.predict(module, datamodule=datamodule, return_predictions=False)
    return found


def watch_step(
    module: Any, datamodule: Any, batch: Any, name: str
) -> tuple[Watch, TargetWatch, Any]:
    """Runs a step once in the validation loop. Returns what it did, and the batch that it got."""
    watch, step = Watch(module), getattr(module, name)
    given: list[tuple[TargetWatch, Any]] = []
    # It may take `batch_idx`, and `dataloader_idx` after that.
    indices = [0] * min(2, len(inspect.signature(step).parameters) - 1)

    def validation_step(batch: Any, batch_idx: int) -> None:
        targets = TargetWatch(batch)
        given.append((targets, batch))
        # The user's step may fail without a logger or an optimizer, after it has fed the network.
        with isolated_randomness(0), watch, targets, suppress(Exception):
            step(batch, *indices)
        raise _StopLoop

    with (
        _trainer(module) as trainer,
        _with_batches(module, datamodule, "val_dataloader", [batch]),
        # A hook that is written for several loaders would be refused with one.
        replaced(module, validation_step=validation_step, on_validation_batch_end=_skip),
        suppress(_StopLoop),
    ):
        trainer.validate(module, datamodule=datamodule, verbose=False)
    return watch, *given[0]


def _skip(*_: Any, **__: Any) -> None:
    pass


def _collector(found: list[Any]) -> Callable[..., None]:
    def collect(
        _trainer: Any, module: Any, outputs: Any, _batch: Any, _: int, loader: int = 0
    ) -> None:
        move = compat.package_of(module).utilities.move_data_to_device
        found.append((loader, move(outputs, "cpu")))

    return collect


@contextmanager
def _trainer(module: Any, device: str = "cpu", /, **hooks: Callable[..., None]) -> Iterator[Any]:
    """Yields a Trainer that calls the hooks. The module keeps it afterwards, as predicting."""
    pl = compat.package_of(module)
    trainer = compat.idle_trainer(pl, device=device)
    # Tensors that a module caches in inference mode could not be exported.
    trainer.predict_loop.inference_mode = trainer.validate_loop.inference_mode = False
    compat.set_progress(trainer, module.current_epoch, module.global_step)
    trainer.callbacks.append(pl.callbacks.LambdaCallback())
    vars(trainer.callbacks[-1]).update(hooks)
    try:
        with compat.plain_errors(pl), compat.quiet(), torch.inference_mode(False):
            yield trainer
    finally:
        trainer.predicting = True


class _BatchLoader:
    """A loader of ready batches. Lightning would take a plain list for several loaders."""

    def __init__(self, batches: list[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


@contextmanager
def _with_batches(module: Any, datamodule: Any, loader: str, batches: list[Any]) -> Iterator[None]:
    """Has a loader method return these batches, and turns off data and layer set-up."""
    methods = dict.fromkeys(("prepare_data", "setup", "teardown"), _skip)
    with ExitStack() as stack:
        stack.enter_context(replaced(module, configure_model=_skip, configure_callbacks=_skip))
        for owner in [module] if datamodule is None else [module, datamodule]:
            stack.enter_context(
                replaced(owner, **methods, **{loader: lambda: _BatchLoader(batches)})
            )
        yield


@contextmanager
def _on_route(served: Served, datamodule: Any = None) -> Iterator[None]:
    """Has Lightning follow a route that calls `forward` or that skips the batch hooks."""

    def unchanged(batch: Any, *_: Any) -> Any:
        return batch

    def moved(batch: Any, device: torch.device, *_: Any) -> Any:
        return compat.package_of(served.module).utilities.move_data_to_device(batch, device)

    defaults = dict.fromkeys(BATCH_HOOKS, unchanged) | {"transfer_batch_to_device": moved}
    with ExitStack() as stack:
        if served.route.step == "forward":
            stack.enter_context(replaced(served.module, predict_step=served.forward_step))
        for owner in () if served.route.hooks else (served.module, datamodule):
            hooks = {name: hook for name, hook in defaults.items() if compat.overrides(owner, name)}
            if hooks:
                stack.enter_context(replaced(owner, **hooks))
        yield
