"""Runs a trained LightningModule in Lightning's own predict and validation loops, on the CPU."""

import inspect
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from pipeline.compat import lightning as compat
from pipeline.data.randomness import isolated_randomness
from pipeline.errors import UserError
from pipeline.models.adapt import BATCH_HOOKS
from pipeline.serving.route import Served, as_batch
from pipeline.serving.watch import Watch, replaced


class _Enough(Exception):
    """Leaves a loop before its last hooks, which may write the user's files."""


def predict(served: Served, inputs: list[Any]) -> list[Any]:
    """Returns the outputs for each batch of inputs, as calling `served` on it should."""
    batches = [as_batch(served.route.layout, part) for part in inputs]
    return [served.read(outputs) for outputs in step_outputs(served, batches)]


def step_outputs(served: Served, batches: list[Any]) -> list[Any]:
    """Returns what the step gives for each batch.

    The hooks that end a prediction do not run, since these may be only some of the rows.
    """
    found: list[Any] = []

    def stop(*_: Any) -> None:
        raise _Enough

    hooks = {"on_predict_batch_end": _collector(found), "on_predict_epoch_end": stop}
    with (
        _trainer(served.module, **hooks) as trainer,
        _given(served.module, served.datamodule, "predict_dataloader", batches),
        _on_route(served),
        suppress(_Enough),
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
    with _trainer(module, **hooks) as trainer, _on_route(served, datamodule):
        trainer.predict(module, datamodule=datamodule, return_predictions=False)
    return found


def watch_step(module: Any, datamodule: Any, batch: Any, name: str) -> tuple[Watch, Any]:
    """Runs a step once in the validation loop. Returns what it did, and the batch that it got."""
    watch, step = Watch(module), getattr(module, name)
    given: list[Any] = []
    # It may take `batch_idx`, and `dataloader_idx` after that.
    indices = [0] * min(2, len(inspect.signature(step).parameters) - 1)

    def validation_step(batch: Any, batch_idx: int) -> None:
        given.append(batch)
        # Only what it feeds the network matters. It may go on to need a logger or an optimizer.
        with isolated_randomness(0), watch, suppress(Exception):
            step(batch, *indices)
        raise _Enough

    def skip(*_: Any) -> None:
        pass

    with (
        _trainer(module) as trainer,
        _given(module, datamodule, "val_dataloader", [batch]),
        # A hook that is written for several loaders would be refused with one.
        replaced(module, validation_step=validation_step, on_validation_batch_end=skip),
        suppress(_Enough),
    ):
        trainer.validate(module, datamodule=datamodule, verbose=False)
    return watch, given[0]


def _collector(found: list[Any]) -> Callable[..., None]:
    def collect(
        _trainer: Any, _module: Any, outputs: Any, _batch: Any, _: int, loader: int = 0
    ) -> None:
        found.append((loader, outputs))

    return collect


@contextmanager
def _trainer(module: Any, **hooks: Callable[..., None]) -> Iterator[Any]:
    """The module keeps this Trainer, marked as predicting, for `Served` to call it under."""
    pl = compat.package_of(module)
    trainer = compat.idle_trainer(pl)
    # Tensors that a module caches in inference mode could not be exported.
    trainer.predict_loop.inference_mode = trainer.validate_loop.inference_mode = False
    compat.set_progress(trainer, module.current_epoch, module.global_step)
    trainer.callbacks.append(pl.callbacks.LambdaCallback())
    vars(trainer.callbacks[-1]).update(hooks)
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    try:
        with compat.quiet(), torch.inference_mode(False):
            yield trainer
    except pl.utilities.exceptions.MisconfigurationException as error:
        raise UserError(f"Lightning: {error}") from error
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        # Lightning answers Ctrl-C with exit(1), and ignores the next one.
        signal.signal(signal.SIGINT, on_ctrl_c)
        raise stop.__context__ from None
    finally:
        trainer.predicting = True


class _Batches:
    """Lightning would take a list for several loaders."""

    def __init__(self, batches: list[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


@contextmanager
def _given(module: Any, datamodule: Any, loader: str, batches: list[Any]) -> Iterator[None]:
    """Puts the batches in the loader's place. No data is prepared, and no layer is made anew."""

    def skip(stage: str | None = None) -> None:
        pass

    methods = dict.fromkeys(("prepare_data", "setup", "teardown"), skip)
    with ExitStack() as stack:
        stack.enter_context(replaced(module, configure_model=skip, configure_callbacks=skip))
        for owner in [module] if datamodule is None else [module, datamodule]:
            stack.enter_context(replaced(owner, **methods, **{loader: lambda: _Batches(batches)}))
        yield


@contextmanager
def _on_route(served: Served, datamodule: Any = None) -> Iterator[None]:
    """Has Lightning call `forward` on the inputs, and skip the hooks, where the route does."""

    def unchanged(batch: Any, *_: Any) -> Any:
        return batch

    with ExitStack() as stack:
        if served.route.step == "forward":
            stack.enter_context(replaced(served.module, predict_step=served.forward_step))
        for owner in () if served.route.hooks else (served.module, datamodule):
            hooks = {name: unchanged for name in BATCH_HOOKS if compat.overrides(owner, name)}
            if hooks:
                stack.enter_context(replaced(owner, **hooks))
        yield
