"""Scores a model through Lightning's validation and test loops.

A user's module is tested by the Trainer that trained it, and keeps the validation scores that
chose it. A new Trainer scores it only where that one is gone, as under `pipeline eval`.
"""

import copy
import dataclasses
import inspect
import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch

from pipeline.components.data.custom.loaders import LoaderSplit
from pipeline.components.data.custom.splits import row_count
from pipeline.components.data.randomness import set_random_state
from pipeline.components.models.loss import build_loss
from pipeline.components.serving.check import find_route, learns_given_targets
from pipeline.components.serving.watch import UsualMetrics
from pipeline.components.trainers.lightning.kept import Session, session_of
from pipeline.components.trainers.lightning.logs import silent_logger
from pipeline.components.trainers.lightning.module import (
    Feed,
    Supervised,
    limited_count,
    loaders_of,
)
from pipeline.components.trainers.lightning.objective import is_loss, known_direction, without_stage
from pipeline.components.trainers.lightning.options import (
    TrainerOptions,
    build_callbacks,
    choose_package,
)
from pipeline.components.trainers.lightning.trainer import (
    attached,
    build_trainer,
    precision_plugin,
    running,
)
from pipeline.components.trainers.lightning.user_data import UserData, lightning_reads_loaders
from pipeline.core.compat import lightning as compat
from pipeline.core.compat.lightning import is_instance, overrides
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import DEFAULT_OBJECTIVE, TRAINING_LOSS, Config
from pipeline.core.plugin.data import Batch, Data, Plan, Split
from pipeline.store.folder import RunFolder

_FIRST_LOADER = "/dataloader_idx_0"


def evaluators(
    spec: TrainerOptions,
    config: Config,
    data: Data,
    model: torch.nn.Module,
    build: Callable[[Config, Data], dict[str, Any]],
) -> dict[str, Any]:
    """Returns the evaluators by name, as LoopEvaluators if Lightning's loops must run them."""
    is_own = is_instance(model, "LightningModule")
    splits = dict(data.splits)
    for name in splits.keys() - {"train"}:
        limit = spec.batch_limit(name)
        if limit == 0:
            del splits[name]
        elif isinstance(limit, int) or limit < 1:
            splits[name] = _Limited(splits[name], limit, config.data.batch_size, name)
            if not lightning_reads_loaders(config, data, model):
                limited_count(data.splits[name], Plan(config.data.batch_size), limit, name)
    limited, asked = dataclasses.replace(data, splits=splits), config
    if config.objective == DEFAULT_OBJECTIVE and spec.batch_limit("validation") == 0:
        asked = config.model_copy(update={"objective": TRAINING_LOSS})
    try:
        usual = build(asked, limited)
    except UserError:
        if not is_own:
            raise
        # The objective may be one that the module logs, which only an evaluation can show.
        objective = f"{asked.objective.partition('/')[0]}/loss"
        usual = build(asked.model_copy(update={"objective": objective}), limited)
    asks_for_loop = spec.sets_validation_times or spec.num_sanity_val_steps
    if not (is_own or spec.callbacks or spec.loggers or asks_for_loop):
        return usual  # The supervisor scores them, which is faster.
    found = {name: LoopEvaluator(e, config, data, model) for name, e in usual.items()}
    for name in [name for name, e in found.items() if not (e.stage or e.forward_fits(model))]:
        is_objective = config.objective.startswith(f"{name}/")
        if name != found.pop(name).spec.split or (is_objective and config.picked("objective")):
            raise UserError(
                f"eval.{name} cannot be scored: {type(model).__name__} has no validation_step, "
                "and its forward does not map the inputs to the targets."
            )
    return found


class _Limited(Split):
    """The first batches of a split."""

    rows = None

    def __init__(self, split: Split, limit: float, batch_size: int, name: str) -> None:
        self.split, self.limit, self.batch_size = split, limit, batch_size
        self.name = name

    def batches(self, plan: Plan) -> Iterator[Batch]:
        plan = dataclasses.replace(plan, batch_size=self.batch_size)
        count = limited_count(self.split, Plan(self.batch_size), self.limit, self.name)
        return itertools.islice(self.split.batches(plan), count)


class LoopEvaluator:
    """Wraps an evaluator, so that Lightning's validation or test loop can score the same rows."""

    def __init__(self, usual: Any, config: Config, data: Data, model: torch.nn.Module) -> None:
        self.usual, self.config, self.data = usual, config, data
        self.is_own = is_instance(model, "LightningModule")
        is_limited = isinstance(usual.split, _Limited)
        self.limit: float = usual.split.limit if is_limited else 1.0
        self.is_split = usual.spec.path is None and not usual.spec.own_set
        """Whether its rows are one of the three splits. Other rows always come through a feed."""
        self.splits = loaders_of(usual.split.split if is_limited else usual.split)
        # Other rows need the run's own DataModule only for its batch hooks.
        needs_data = self.is_split or bool(getattr(self.splits[0], "hooks", None))
        self.reads_users_loaders = needs_data and lightning_reads_loaders(config, data, model)
        self.stage = self._stage(model)
        """The loop that scores these rows, or None if the module has no step for them."""
        self.loggers: list[Any] = []
        """The loggers that training used, if it ran in this process."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.usual, name)

    def _stage(self, model: Any) -> Literal["validate", "test"] | None:
        if not self.is_own:
            return "test" if self.usual.spec.held_out else "validate"
        if self.usual.spec.held_out and overrides(model, "test_step"):
            return "test"
        if not overrides(model, "validation_step"):
            return None
        if self.usual.name == "validation" or len(self.splits) == 1:
            return "validate"
        # A validation_step that is written for one loader cannot take several.
        parameters = inspect.signature(model.validation_step).parameters.values()
        takes_index = any(
            parameter.name == "dataloader_idx" or parameter.kind is parameter.VAR_POSITIONAL
            for parameter in parameters
        )
        return "validate" if takes_index else None

    def direction(self, metric: str) -> Literal["min", "max"]:
        if not self.is_own or metric in self.usual.directions:
            return self.usual.direction(metric)  # type: ignore[no-any-return]
        known = known_direction(metric)
        if known:
            return known
        is_objective = self.config.objective == f"{self.name}/{metric}"
        key = "direction" if is_objective else "monitor.early_stopping.direction"
        raise UserError(
            f"{self.name}/{metric}: nothing says which way this improves. If your module logs it, "
            f"add {key}=max or {key}=min."
        )

    def score(
        self, model: torch.nn.Module, *, forward: Any = None, plot: Path | None = None
    ) -> dict[str, float]:
        """Returns the usual metrics by calling `forward`, without any step of a user's module."""
        usual = copy.copy(self.usual)
        if self.reads_users_loaders and self.is_split:
            split = session_of(model).open_data(self.config).splits(self.spec.split, model)[0]
            assert isinstance(self.splits[0], LoaderSplit)
            split.convert = self.splits[0].convert
            usual.split = _Limited(split, self.limit, self.config.data.batch_size, self.name)
        return dict(usual.score(model, forward=forward, plot=plot))

    def forward_fits(self, model: Any) -> bool:
        """Whether `forward` alone maps the loaded inputs to the targets. It is tried on a copy."""
        if self.data.schema.task is None or not overrides(model, "forward"):
            return False
        try:
            trial = copy.deepcopy(model)
        except (TypeError, RuntimeError):  # It holds something that cannot be copied.
            return False
        self.config.trainer.prepare_model(trial, self.data.datamodule)
        route = find_route(trial, self.data)
        if route.problem or not route.is_plain or not learns_given_targets(trial, self.data):
            return False
        batch = next(self.splits[0].batches(Plan(2)))
        with torch.no_grad():
            shape: Any = getattr(trial(batch.inputs), "shape", ())
        return len(shape) > 1 and (shape[0], shape[-1]) == (batch.rows, self.data.schema.outputs)

    @property
    def reads_whole_split(self) -> bool:
        return bool(self.is_split and self.spec.split != "train" and self.spec.sample_1_of_n == 1)

    def loaders(self, module: Any, device: torch.device, data: UserData | None) -> Any:
        """Returns the user's own loaders if they hold the right rows, or else feeds."""
        if data and self.reads_whole_split:
            return data.loader(self.spec.split)
        splits: Sequence[Split] = self.splits
        if data and self.is_split:
            splits = data.splits(self.spec.split, module)
        elif data:  # Lightning calls the batch hooks, which must not run twice.
            splits = [LoaderSplit(s.loader) if isinstance(s, LoaderSplit) else s for s in splits]
        plan = Plan(self.config.data.batch_size, every_nth=self.spec.sample_1_of_n, device=device)
        feeds = [Feed(split, plan, raw=self.is_own) for split in splits]
        return feeds[0] if len(feeds) == 1 else feeds


class Collector(compat.Callback):
    """Gathers what one validation or test loop logs and returns. It must be the first callback."""

    divides_rows = False
    """Whether each rank of this pass gets only some of the rows."""

    def __init__(self, evaluator: LoopEvaluator | None) -> None:
        self.evaluator = evaluator
        self.logged: dict[str, float] = {}
        self.usual_metrics: UsualMetrics | None = None

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before = dict(trainer.callback_metrics)
        self._rows, self._is_test = 0, trainer.testing
        self._returned: list[tuple[torch.Tensor, int]] = []
        self.usual_metrics = None
        evaluator = None if trainer.sanity_checking else self.evaluator
        if evaluator and evaluator.is_own and evaluator.data.schema.task:
            self.usual_metrics = UsualMetrics(
                evaluator.usual, evaluator.data.schema, self.divides_rows
            )

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.usual_metrics and dataloader_idx == 0:
            self.usual_metrics.start_step(pl_module, batch)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx != 0:
            return
        if self.usual_metrics:
            self.usual_metrics.finish_step(pl_module, batch)
        rows = row_count(batch)
        self._rows += rows
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._returned.append((loss.detach(), rows))

    def on_exception(self, *_: Any) -> None:
        if self.usual_metrics:
            self.usual_metrics.close()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.logged = {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if value is not self._before.get(name) and value.numel() == 1
        }

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def scores(self, plot: Path | None = None) -> dict[str, float]:
        """Returns the scores under our names. The first loader also gives the plain names."""
        scores: dict[str, float] = {"rows": self._rows}
        weight = sum(rows for _, rows in self._returned)
        if weight:
            returned = sum(float(loss) * rows for loss, rows in self._returned) / weight
            # In runs of format 2, a returned number counted as the loss under any name.
            is_old = bool(self.evaluator and self.evaluator.config.origin.has_first_defaults)
            if is_loss(returned, self.logged, trusts_unknown=is_old):
                scores["loss"] = returned
        named = without_stage(self.logged, self._is_test, scores)
        first = {name.removesuffix(_FIRST_LOADER): value for name, value in named.items()}
        usual: dict[str, float] = {}
        if self.usual_metrics:
            usual = self.usual_metrics.scores()
            self.usual_metrics.draw(plot)
        return usual | scores | first | named


def score(
    spec: TrainerOptions,
    evaluator: Any,
    model: torch.nn.Module,
    path: Path | None,
    plot: Path | None,
) -> dict[str, float]:
    """Returns the final scores. Callbacks and loggers take part only if the run's `path` is set."""
    if not isinstance(evaluator, LoopEvaluator) or evaluator.stage is None:
        return dict(evaluator.score(model, plot=plot))
    is_test = path is not None and evaluator.stage == "test"
    if not evaluator.is_own:
        scores = evaluator.score(model, plot=plot)
        if is_test and spec.callbacks:
            _run_on_new_trainer(spec, evaluator, model, path)
        named = {f"{evaluator.name}/{key}": v for key, v in scores.items() if key != "rows"}
        for logger in evaluator.loggers if is_test else ():
            logger.log_metrics(named)
            logger.finalize("success")
        return scores
    session = session_of(model)
    recorded = session.state.get("scores", {}).get(evaluator.name)
    if path is not None and recorded and not _code_has_changed(path, session.state["step"]):
        usual = session.usual_by_step.get((evaluator.name, session.state["step"]))
        if usual:
            usual.draw(plot)
        return dict(recorded)
    if is_test and session.trainer:
        return _test(spec, evaluator, session).scores(plot)
    return _run_on_new_trainer(spec, evaluator, model, path if is_test else None).scores(plot)


def _code_has_changed(path: Path, step: int) -> bool:
    """Whether a resume has brought other code since the scores of this step were taken."""
    return any(change["step"] >= step for change in RunFolder(path).read_result().code_changes)


def _test(spec: TrainerOptions, evaluator: LoopEvaluator, session: Session) -> Collector:
    """Does what `trainer.test(module, datamodule, ckpt_path="best")` does after `fit`."""
    trainer, module = session.trainer, session.module
    pl, checkpoint = compat.package_of(module), session.checkpoint()
    ours = [compat.subclass(Collector, pl.Callback)(evaluator)]
    if checkpoint is None:
        ours.append(_keeping_weights(pl, module))
    elif "unswapped_weights" in session.state:
        checkpoint["state_dict"] = session.state["unswapped_weights"]
    trainer.callbacks, trainer.limit_test_batches = [*ours, *trainer.callbacks], evaluator.limit
    trainer.strategy.checkpoint_io.offer(trainer, Path("kept"), checkpoint)
    set_random_state(session.random)
    with running(pl, spec, evaluator.config.seed, shows_warnings=True):
        _run_stage(trainer, module, evaluator, session.data)
    trainer.callbacks = [other for other in trainer.callbacks if other not in ours]
    if spec.precision == "bf16-true":
        module.float()
    session.restore()  # The test's hooks may have changed it.
    return ours[0]


def _run_on_new_trainer(
    spec: TrainerOptions, evaluator: LoopEvaluator, model: Any, path: Path | None
) -> Collector:
    config, module, data = evaluator.config, model, None
    callbacks, loggers = (build_callbacks(spec), evaluator.loggers) if path else ([], [])
    pl = choose_package(model, evaluator.data.datamodule, *callbacks, *loggers)
    collector = compat.subclass(Collector, pl.Callback)(evaluator)
    ours = [collector]
    if evaluator.is_own:
        ours.append(_keeping_weights(pl, module))
        data = session_of(model).open_data(config) if evaluator.reads_users_loaders else None
    else:
        loss = build_loss(config.model, evaluator.data.schema)
        module = compat.subclass(Supervised, pl.LightningModule)(model, loss, config.optimizer)
    first_weights = next(model.parameters(), torch.empty(0))
    device, was_16_bit = first_weights.device, first_weights.dtype == torch.bfloat16
    before = model.trainer if evaluator.is_own else None
    with (
        tempfile.TemporaryDirectory() as scratch,
        silent_logger(pl, before and before.logger) as silent,
        running(pl, spec, config.seed, shows_warnings=False),
    ):
        trainer = build_trainer(
            pl,
            spec,
            spec.root_dir(path) if path else Path(scratch),
            [*ours, *callbacks],
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            plugins=[
                precision_plugin(pl, spec.precision, device.type),
                pl.plugins.environments.LightningEnvironment(),
            ],
            logger=loggers or silent,
            limit_val_batches=evaluator.limit,
            limit_test_batches=evaluator.limit,
        )
        if before:
            compat.set_progress(trainer, before.current_epoch, before.global_step)
        _run_stage(trainer, module, evaluator, data)
    if before:
        model.trainer = before
    if spec.precision == "bf16-true" and not was_16_bit:
        model.float()
    model.to(device)
    return collector


def _run_stage(trainer: Any, module: Any, evaluator: LoopEvaluator, data: UserData | None) -> None:
    is_test_stage = evaluator.stage == evaluator.spec.split == "test"
    if data and data.owner is not None and is_test_stage and evaluator.reads_whole_split:
        trainer.test(module, datamodule=data.datamodule, verbose=False)
        return
    loaders = evaluator.loaders(module, trainer.strategy.root_device, data)
    datamodule = data.datamodule if data else evaluator.data.datamodule
    # A feed over the data as it was loaded has called the DataModule's batch hooks itself.
    with attached(trainer, datamodule, with_batch_hooks=data is not None):
        getattr(trainer, str(evaluator.stage))(module, loaders, verbose=False)


def _keeping_weights(pl: Any, module: Any) -> Any:
    """Returns a callback that restores the kept model, since `setup` may make layers anew."""

    def begin(trainer: Any, _: Any) -> None:
        if compat.makes_layers_late(module):
            session_of(module).restore()
        if not trainer.optimizers:
            # Hooks may read the optimizers, but the user's code may fail to build them here.
            with suppress(Exception):
                trainer.strategy.setup_optimizers(trainer)

    return pl.callbacks.LambdaCallback(on_validation_start=begin, on_test_start=begin)
