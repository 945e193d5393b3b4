"""The default trainer's keys, and the callbacks and loggers that they name.

The keys mean what they mean in Lightning. Importing this file imports neither Lightning nor torch.
"""

import inspect
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, PositiveInt, field_validator

from pipeline.components.trainers.gradient_spec import GradientTrainer
from pipeline.core.compat.lightning import (
    PACKAGES,
    import_package,
    is_instance,
    package_name,
)
from pipeline.core.errors import UserError
from pipeline.core.machine import import_modules
from pipeline.core.plugin.config import Config, flatten
from pipeline.core.plugin.custom import instantiate, locate

_REFUSED_CALLBACKS = {
    "BatchSizeFinder": "it changes the batch size behind the run's config. Sweep data.batch_size",
    "LearningRateFinder": "it changes the rate behind the run's config. Sweep the rate with -m",
    "ModelPruning": "its checkpoints lose the masks, so a resume would train the pruned weights "
    "again. Prune with torch.nn.utils.prune in your module's __init__, or after training",
}
_PRECISION_ALIASES = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def _count_or_fraction(value: float) -> float:
    if value < 0 or (value > 1 and value % 1):
        raise ValueError("should be a number of batches, or a fraction from 0.0 to 1.0")
    return int(value) if value > 1 else value


Batches = Annotated[int | float, AfterValidator(_count_or_fraction)]
Duration = Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")]
Targets = list[dict[str, Any]] | dict[str, Any] | None


class TrainerOptions(GradientTrainer):
    equivalents: ClassVar[dict[str, str]] = {
        "logger": "Use trainer.loggers; MLflow is always on.",
        "log_every_n_steps": "Use tracking.log_every_n_steps.",
        "max_time": "Use +monitor=time_limit monitor.time_limit.seconds=N.",
        "min_steps": "Use trainer.min_epochs.",
        "enable_checkpointing": "A run always saves; see checkpoint.every_seconds.",
        "enable_progress_bar": "Drop the bar with ~monitor.progress.",
        "enable_model_summary": "Add Lightning's ModelSummary to trainer.callbacks.",
        "ckpt_path": "Use `pipeline resume RUN`, or model.init_from=FILE.ckpt.",
        "resume_from_checkpoint": "Use `pipeline resume RUN`, or model.init_from=FILE.ckpt.",
        "gpus": "Use trainer.devices.",
        "benchmark": "Set torch.backends.cudnn.benchmark in your module.",
        "barebones": "A run with no callbacks or loggers is bare already.",
        "inference_mode": "Evaluations run under torch.no_grad, as with inference_mode=False.",
        "limit_predict_batches": "`pipeline predict` reads the rows that you give it.",
        "enable_autolog_hparams": "MLflow gets the whole config.",
        "model_registry": "Use exporter.mlflow.register_as=NAME.",
        "plugins": "Use trainer.precision, trainer.strategy and trainer.sync_batchnorm.",
        "use_distributed_sampler": "It is always on for your own module's loaders.",
    }

    devices: PositiveInt | Literal["auto", -1] | list[int] = 1
    """Ranks on each node: a count, a list of GPU numbers, or `auto` for every GPU."""
    num_nodes: int = Field(1, ge=1)
    """Machines, when started by torchrun or srun."""
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true", "fsdp"] = "auto"
    """How several ranks work together; `auto` is `ddp`."""
    precision: Literal["32-true", "bf16-mixed", "16-mixed", "bf16-true"] = "32-true"
    """`bf16-true` also holds the weights in 16 bits. Exports stay in 32 bits."""
    accumulate_grad_batches: int = Field(1, ge=1)
    """Batches in one update."""
    callbacks: Targets = Field(default_factory=list)
    """Lightning callbacks, each as {_target_: ...}, in a list or under names."""
    loggers: Targets = Field(default_factory=list)
    """Lightning loggers beside MLflow, written like the callbacks."""
    default_root_dir: str | None = None
    """Where callbacks and loggers write. Null: lightning/ in the run's folder."""
    compile: bool = False
    """Run the model through torch.compile."""
    min_epochs: int | None = Field(None, ge=0)
    """Neither a monitor nor a callback stops training before this many passes."""
    fast_dev_run: bool | Annotated[int, Field(ge=0)] = False
    """Train, validate and test on one batch, or on this many."""
    limit_train_batches: Batches | None = None
    """Batches in an epoch: a count such as 1, or a fraction such as 1.0."""
    limit_val_batches: Batches | None = None
    """Likewise for validation; 0 turns it off."""
    limit_test_batches: Batches | None = None
    """Likewise for the test."""
    overfit_batches: Batches = 0
    """Train and validate on the first batches only, unshuffled: a count or a fraction."""
    check_val_every_n_epoch: PositiveInt | None = 1
    """Validate in every nth epoch. Null: val_check_interval counts across epochs."""
    val_check_interval: Batches | Duration | None = None
    """Validate after this many batches, this fraction of an epoch, or DD:HH:MM:SS."""
    num_sanity_val_steps: int | None = Field(None, ge=-1)
    """Validation batches to try first. Null: 2 for your own module and data, else 0."""
    reload_dataloaders_every_n_epochs: int = Field(0, ge=0)
    """Ask for your own module's loaders again, every nth epoch."""
    deterministic: bool | Literal["warn"] | None = None
    """Use only torch's deterministic algorithms."""
    seed_workers: bool = False
    """Seed your loaders' worker processes as `seed_everything(workers=True)` does."""
    detect_anomaly: bool = False
    """Stop at the operation whose gradient is not a number."""
    profiler: Literal["simple", "advanced", "pytorch"] | dict[str, Any] | None = None
    """Print where the time went. Also {_target_: ...}."""
    sync_batchnorm: bool = False
    """Compute batch statistics over all GPUs."""

    @field_validator("precision", mode="before")
    @classmethod
    def _expand_alias(cls, value: object) -> object:
        return _PRECISION_ALIASES.get(str(value), value)

    @field_validator("max_steps", mode="before")
    @classmethod
    def _accept_no_limit(cls, value: object) -> object:
        return None if value == -1 else value

    @property
    def epoch_limit(self) -> int | None:
        return 1 if self.fast_dev_run else super().epoch_limit

    @property
    def sets_validation_times(self) -> bool:
        return self.val_check_interval is not None or self.check_val_every_n_epoch != 1

    def root_dir(self, run: Path) -> Path:
        return Path(self.default_root_dir or run / "lightning")

    def batch_limit(self, split: str) -> float:
        """Returns a count as an int or a fraction as a float, by Lightning's precedence."""
        if self.overfit_batches and split != "test":
            return self.overfit_batches
        limits = {"train": self.limit_train_batches, "validation": self.limit_val_batches}
        limit = int(self.fast_dev_run) or limits.get(split, self.limit_test_batches)
        return 1.0 if limit is None else limit

    def check(self, config: Config) -> None:
        if self.batch_limit("train") == 0:
            raise UserError("trainer.limit_train_batches=0 leaves nothing to train on.")
        if self.check_val_every_n_epoch is None and not isinstance(
            self.val_check_interval, int | str
        ):
            raise UserError(
                "trainer.check_val_every_n_epoch=null needs a number of batches in "
                "trainer.val_check_interval."
            )
        validation = config.eval.get("validation")
        if self.sets_validation_times and validation and validation.every_n_steps:
            raise UserError(
                "eval.validation.every_n_steps says when to validate, and so do "
                "trainer.val_check_interval and trainer.check_val_every_n_epoch. Set one kind."
            )
        for name, monitor in config.monitor.items():
            if self.strategy == "fsdp" and monitor.reads_parameters:
                raise UserError(
                    f"monitor.{name} reads whole parameters, which trainer.strategy=fsdp "
                    f"spreads over the ranks. Drop it with ~monitor.{name}."
                )

    def process_count(self) -> int:
        if isinstance(self.devices, list):
            return len(self.devices)
        if self.devices not in ("auto", -1):
            return int(self.devices)
        import torch

        return torch.cuda.device_count() if self.device_type() == "cuda" else 1

    def rank_count(self) -> int:
        return self.process_count() * self.num_nodes

    def gpu_numbers(self) -> list[int] | None:
        return self.devices if isinstance(self.devices, list) else None

    def has_16_bit_weights(self) -> bool:
        return self.precision == "bf16-true"

    def is_compiled(self) -> bool:
        return self.compile

    def is_sharded(self) -> bool:
        return self.strategy == "fsdp" and self.rank_count() > 1


def build_callbacks(spec: TrainerOptions) -> list[Any]:
    callbacks = []
    for key, node in _entries(spec.callbacks, "trainer.callbacks").items():
        if str(node["_target_"]).endswith("GradientAccumulationScheduler"):
            # A stored config has strings for keys, where Lightning wants epoch numbers.
            epochs = node.get("scheduling", {})
            node = node | {"scheduling": {int(epoch): n for epoch, n in epochs.items()}}
        callbacks.append(_build(node, key, "Callback"))
    return callbacks


def build_loggers(spec: TrainerOptions, folder: Path) -> list[Any]:
    loggers = []
    for key, node in _entries(spec.loggers, "trainer.loggers").items():
        target = locate(str(node["_target_"]), f"{key}._target_")
        takes_folder = "save_dir" in inspect.signature(target).parameters
        defaults = {"save_dir": str(folder)} if takes_folder else {}
        loggers.append(_build(defaults | node, key, "Logger"))
    return loggers


def refuse_callbacks(spec: TrainerOptions, callbacks: list[Any]) -> None:
    for callback in callbacks:
        name = type(callback).__name__
        for kind, reason in _REFUSED_CALLBACKS.items():
            if is_instance(callback, kind):
                raise UserError(f"The callback {name} cannot run here: {reason}.")
        averages = is_instance(callback, "WeightAveraging", "StochasticWeightAveraging")
        if averages and spec.is_sharded():
            raise UserError(f"{name} copies the whole model, so it needs trainer.strategy=ddp.")


def choose_package(*users_objects: object) -> Any:
    """Returns the Lightning package that these objects come from, or else one already imported."""
    users = {package_name(value): type(value).__name__ for value in users_objects}
    users.pop(None, None)
    if len(users) > 1:
        first, second = (f"{users[name]} comes from `{name}`" for name in PACKAGES)
        raise UserError(
            f"{first}, and {second}. These two packages refuse each other's classes. "
            "Use one of them in all your imports and in each _target_."
        )
    imported = [name for name in PACKAGES if sys.modules.get(name)]
    name = next(filter(None, [*users, *imported]), PACKAGES[0])
    # The compiler goes first, since its import looks up the file of every module that is loaded.
    import_modules(["torch._dynamo", name])
    return import_package(name)


def import_users_classes(config: Config) -> None:
    """Imports the classes that the config names, and then the Lightning package that they use."""
    nodes = {kind: config.as_dict()[kind] for kind in ("model", "data", "trainer")}
    targets = [value for key, value in flatten(nodes).items() if key.endswith("._target_")]
    lists = [node for node in nodes["trainer"].values() if isinstance(node, list)]
    targets += [item.get("_target_") for node in lists for item in node if isinstance(item, dict)]
    for target in targets:
        with suppress(Exception):  # A user's import may raise anything. The trial reports it.
            locate(target, "")
    choose_package()


def _entries(nodes: Targets, key: str) -> dict[str, dict[str, Any]]:
    if isinstance(nodes, dict) and "_target_" in nodes:
        return {key: nodes}
    named = nodes.items() if isinstance(nodes, dict) else enumerate(nodes or ())
    entries = {f"{key}.{name}": node for name, node in named if node is not None}
    for name, node in entries.items():
        if not isinstance(node, dict) or "_target_" not in node:
            raise UserError(f"{name} names no class. Write each as {{_target_: module.Class}}.")
    return entries


def _build(node: dict[str, Any], key: str, kind: str) -> Any:
    built = instantiate(node, key)
    if package_name(built) is None or not is_instance(built, kind):
        raise UserError(f"{key}: {type(built).__name__} is not a Lightning {kind}.")
    return built
