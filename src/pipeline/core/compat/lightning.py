"""Lightning's two packages, and every private name of theirs that this one uses.

`lightning.pytorch` and `pytorch_lightning` are the same code, refuse each other's classes, and
take seconds each to import. So neither is imported here: our classes derive from the empty
stand-ins below, and `subclass` joins them to the package that a run uses.
"""

from __future__ import annotations

import functools
import importlib
import logging
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

from packaging.specifiers import SpecifierSet

from pipeline.core.errors import UserError

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
    from pytorch_lightning import LightningModule as LightningModule
    from pytorch_lightning.plugins import Precision as Precision
    from pytorch_lightning.plugins import TorchCheckpointIO as TorchCheckpointIO
    from pytorch_lightning.profilers import PassThroughProfiler as PassThroughProfiler
    from pytorch_lightning.strategies import DDPStrategy as DDPStrategy
else:
    Callback = LightningModule = Precision = object
    TorchCheckpointIO = PassThroughProfiler = DDPStrategy = object

PACKAGES = ("pytorch_lightning", "lightning.pytorch")
VERSIONS = ">=2.5.5,<2.7"
"""pip holds `pytorch-lightning` to these, but not `lightning`, which only a user's code needs."""
Ours = TypeVar("Ours")


def package_name(value: object) -> str | None:
    """Returns the name of the Lightning package that a value's class derives from, if any."""
    homes = [base.__module__ for base in type(value).__mro__]
    return next((p for p in PACKAGES for home in homes if home.startswith(f"{p}.")), None)


def is_instance(value: object, *class_names: str) -> bool:
    """Whether it derives from one of these classes, in either package."""
    return is_subclass(type(value), *class_names)


def is_subclass(target: object, *class_names: str) -> bool:
    bases = getattr(target, "__mro__", ())
    return any(b.__module__.startswith(PACKAGES) and b.__name__ in class_names for b in bases)


def overrides(value: object, method: str) -> bool:
    """Whether the value has this method from outside torch's and Lightning's base classes."""
    home = getattr(getattr(value, method, None), "__module__", "torch.")
    return not home.startswith(("torch.", *(f"{package}.core." for package in PACKAGES)))


def makes_layers_late(model: object) -> bool:
    """Whether it has a hook in which Lightning lets a module make its layers."""
    hooks = ("setup", "configure_model")
    return is_instance(model, "LightningModule") and any(overrides(model, hook) for hook in hooks)


def import_package(name: str) -> Any:
    top = name.partition(".")[0]
    installed = importlib.import_module(top).__version__
    if not SpecifierSet(VERSIONS).contains(installed, prereleases=True):
        project = top.replace("_", "-")
        raise UserError(
            f"{project} {installed} is installed, and is not supported. "
            f"Run `pip install '{project}{VERSIONS}'`."
        )
    importlib.import_module(f"{name}.plugins.environments")
    return importlib.import_module(name)


def package_of(value: object) -> Any:
    return import_package(package_name(value) or PACKAGES[0])


def subclass(ours: type[Ours], base: type) -> type[Ours]:
    return cast(type[Ours], _joined(cast(Any, ours), base))


@functools.cache
def _joined(ours: type, base: type) -> type:
    return type(base)(ours.__name__, (ours, base), {"__module__": ours.__module__})


@contextmanager
def quiet() -> Iterator[None]:
    """Hides Lightning's tips, which are about a Trainer that the user did not write."""
    levels = dict.fromkeys([*PACKAGES, "lightning_fabric", "lightning.fabric"], logging.ERROR)
    asked_for = [f"{package}.{part}" for package in PACKAGES for part in ("callbacks", "profilers")]
    levels |= dict.fromkeys(asked_for, logging.INFO)
    before = {name: logging.getLogger(name).level for name in levels}
    _set_levels(levels)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"pytorch_lightning|lightning[._]")
            # torch warns of this when the loss scaler skips the first update, which is normal.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)`")
            yield
    finally:
        _set_levels(before)


def _set_levels(levels: dict[str, int]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).level = level
    # `setLevel` clears the cache of each of thousands of loggers, so it is called only once.
    logging.root.setLevel(logging.root.level)


@contextmanager
def plain_errors(pl: Any) -> Iterator[None]:
    """Turns Lightning's refusals into UserErrors, and its exit on Ctrl-C back into an interrupt."""
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    try:
        yield
    except pl.utilities.exceptions.MisconfigurationException as error:
        raise UserError(f"Lightning: {error}") from error
    except RuntimeError as error:
        # This one refuses `optimizer_idx`, and several optimizers under automatic optimization.
        raised_in = traceback.extract_tb(error.__traceback__)[-1].name
        if raised_in != "_validate_multiple_optimizers_support":
            raise
        raise UserError(f"Lightning: {error}") from error
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        # Lightning has set the process to ignore the next Ctrl-C.
        if signal.getsignal(signal.SIGINT) != on_ctrl_c:
            signal.signal(signal.SIGINT, on_ctrl_c)
        raise stop.__context__ from None


def replaced(owner: Any, **methods: Any) -> ExitStack:
    """Gives one object other methods, until the returned context ends."""
    undo, attributes = ExitStack(), vars(owner)
    for name, method in methods.items():
        if name in attributes:
            undo.callback(attributes.__setitem__, name, attributes[name])
        else:
            undo.callback(attributes.pop, name)
        attributes[name] = method
    return undo


def idle_trainer(pl: Any, datamodule: Any = None, device: str = "cpu") -> Any:
    """Returns a Trainer that never runs, for code that reads `self.trainer` outside a loop."""
    kind, _, number = device.partition(":")
    with quiet():
        trainer = pl.Trainer(
            accelerator=kind,
            devices=[int(number)] if number else 1,
            plugins=[pl.plugins.environments.LightningEnvironment()],
            logger=pl.loggers.logger.DummyLogger(),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    trainer.datamodule = datamodule
    return trainer


def withhold_hyperparameters(trainer: Any) -> None:
    """Stops Lightning from giving the module's hyperparameters to its logger."""
    if hasattr(trainer, "enable_autolog_hparams"):
        trainer.enable_autolog_hparams = False
    elif trainer.logger:  # Lightning 2.5 has no such option.
        trainer.logger.log_hyperparams = lambda *_, **__: None


def set_progress(trainer: Any, epoch: int, step: int = 0) -> None:
    """Sets `current_epoch` and `global_step`."""
    epochs, loop = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop
    updates = loop.automatic_optimization.optim_progress.optimizer.step
    for counter in (epochs, updates, loop.manual_optimization.optim_step_progress):
        counter.reset()
        counter.increment_by(epoch if counter is epochs else step)
    loop._batches_that_stepped = step  # The step that loggers are given.


def watch_epoch_loop(
    trainer: Any, begin: Callable[[Callable[[], None]], None], before_fetch: Callable[[], None]
) -> None:
    """Adds the two moments that an exact resume needs, and for which a callback has no hook.

    `begin` is given the call that makes an epoch's iterator, and must make it. `before_fetch` runs
    when every hook of one batch has run, and the next batch has not been fetched.
    """
    loop = trainer.fit_loop.epoch_loop
    start, advance = loop.on_run_start, loop.advance

    def watched_advance(fetcher: Any) -> None:
        before_fetch()
        advance(fetcher)

    loop.on_run_start = lambda fetcher: begin(functools.partial(start, fetcher))
    loop.advance = watched_advance


def prepare_loaders(trainer: Any, prepare: Callable[[Any], None]) -> None:
    """Calls `prepare` on each loader that Lightning takes, before its workers start."""
    connector = f"{package_name(trainer)}.trainer.connectors.data_connector"
    add_seeding = importlib.import_module(connector)._auto_add_worker_init_fn

    def process(loader: Any) -> Any:
        # Lightning would do this next, but only for a loader with no `worker_init_fn`.
        add_seeding(loader, trainer.global_rank)
        prepare(loader)
        return loader

    trainer.strategy.process_dataloader = process


def training_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def validation_loaders(trainer: Any) -> list[Any]:
    """Returns the validation loaders, or none if Lightning has not asked for them yet."""
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def make_validation_loaders(trainer: Any) -> None:
    """Makes Lightning ask for the validation loaders now, unless it has done so."""
    if trainer.enable_validation:
        stage, trainer.validating = trainer.state.stage, True
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
        trainer.state.stage = stage


def restart_training_loaders(trainer: Any) -> None:
    iter(trainer.fit_loop._data_fetcher)


def batches_fetched(trainer: Any) -> int:
    """Counts this epoch's fetches. From a loader with no length, Lightning fetches one ahead."""
    return int(trainer.fit_loop._data_fetcher.fetched)


def fetch_batch(trainer: Any) -> Any:
    """Returns the next training batch as the loader gives it, or None if there is none."""
    fetcher = trainer.fit_loop._data_fetcher
    # A training_step that takes `dataloader_iter` fetches through this wrapper.
    batches = getattr(fetcher, "iterator_wrapper", fetcher)
    return next(batches, [None])[0]


def has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True


def count_as_fetched(trainer: Any, batches: int) -> None:
    trainer.fit_loop._data_fetcher.fetched += batches


def skip_batches(trainer: Any, in_epoch: int, in_total: int, logged_steps: int) -> None:
    """Counts the batches from before a resume as done. Call it once the epoch has begun."""
    loop = trainer.fit_loop.epoch_loop
    loop.batch_progress.current.increment_by(in_epoch)
    loop.batch_progress.total.increment_by(in_total)
    loop._batches_that_stepped = logged_steps


def batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.ready)


def stop_now(trainer: Any) -> None:
    """Stops training. Unlike `should_stop`, it neither waits for `min_epochs` nor validates."""
    trainer.fit_loop.epoch_loop.max_steps = trainer.global_step


def start_from(trainer: Any, checkpoint: object | None) -> None:
    """Sets the checkpoint of the next stage. With None, Lightning does not look for one itself."""
    trainer.ckpt_path = checkpoint and str(checkpoint)
    trainer._checkpoint_connector._user_managed = True


def dump_checkpoint(trainer: Any, epoch: int | None = None) -> dict[str, Any]:
    """Returns what `save_checkpoint` would write now, or just before `epoch` ended."""
    counter, current = trainer.fit_loop.epoch_progress.current, trainer.current_epoch
    counter.completed = current if epoch is None else epoch
    try:
        return dict(trainer._checkpoint_connector.dump_checkpoint(False))
    finally:
        counter.completed = current


def epoch_sums(trainer: Any) -> dict[str, list[Any]]:
    """Returns what `self.log(..., on_epoch=True)` has added up so far in this training epoch."""
    return {
        key: [result.value, getattr(result, "cumulated_batch_size", 0)]
        for key, result in trainer.fit_loop.epoch_loop._results.items()
        if result.is_tensor and result.meta.on_epoch and not result.has_reset
    }


def add_epoch_sums(trainer: Any, sums: dict[str, list[Any]]) -> None:
    """Adds saved sums to the values that have been logged again, and removes them from `sums`."""
    results = trainer.fit_loop.epoch_loop._results
    for key in sums.keys() & results.keys():
        result, (value, rows) = results[key], sums.pop(key)
        value = value.to(result.value.device)
        if result.meta.is_max_reduction or result.meta.is_min_reduction:
            result.value = result.meta.reduce_fx(result.value, value)
        else:
            result.value = result.value + value
        if result.meta.is_mean_reduction:
            result.cumulated_batch_size = result.cumulated_batch_size + int(rows)


def metric_states(module: Any) -> dict[str, dict[str, Any]]:
    """Returns the state of the module's torchmetrics objects, which `state_dict` leaves out.

    A MetricCollection has no state of its own, and its members are listed one by one.
    """
    from torchmetrics import Metric

    metrics = {name: part for name, part in module.named_modules() if isinstance(part, Metric)}
    return {name: m.metric_state | {"_update_count": m.update_count} for name, m in metrics.items()}


def use_batch_hooks(trainer: Any, datamodule: Any) -> None:
    """Has Lightning call a DataModule's batch hooks, though the loaders are given apart."""
    trainer._data_connector._datahook_selector.datamodule = datamodule


def validate_during_fit(trainer: Any, loaders: Any) -> None:
    """Runs a validation loop over these loaders, and leaves the logged values as they were."""
    epoch_loop, logs = trainer.fit_loop.epoch_loop, trainer._logger_connector
    usual = epoch_loop.val_loop
    loop = type(usual)(trainer, usual._trainer_fn, usual._stage, False, False)
    loop._data_source.instance = loaders
    logged = {name: dict(v) if isinstance(v, dict) else v for name, v in vars(logs).items()}
    epoch_loop.val_loop, trainer.validating = loop, True
    logs.epoch_end_reached()
    try:
        loop.run()
    finally:
        epoch_loop.val_loop, trainer.training = usual, True
        vars(logs).update(logged)


def is_sequential(combined_loader: Any) -> bool:
    return bool(combined_loader._mode == "sequential")


def after_backward(precision: Any, module: Any, optimizer: Any) -> None:
    """Runs the `on_before_optimizer_step` hooks, then clips the gradients."""
    precision._after_closure(module, optimizer)


def unscales_in_step(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))
