"""Builds and runs a Lightning Trainer, with our plugins and our FSDP strategy."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.components.optim.update import Update
from pipeline.components.trainers.lightning.options import TrainerOptions
from pipeline.core.compat import lightning as compat
from pipeline.core.console import warn

_NOTHING = nullcontext()
_DATA_HOOKS = ("prepare_data", "setup", "teardown")
_CHANGED_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "PL_GLOBAL_SEED", "PL_SEED_WORKERS")
# These warnings are about how the Trainer was set up or started, which was not the user's doing.
_NOT_ABOUT_USERS_CODE = (
    "[GT]PU available but not used",
    "The `srun` command is available",
    "The number of training batches .* is smaller than the logging interval",
    "(Checkpoint|Experiment logs) directory .* exists and is not empty",
    "Be aware that when using `ckpt_path`",
    "You passed in a `val_dataloader` but have no `validation_step`",
    "You defined a `validation_step` but have no `val_dataloader`",
    "Precision .* is not supported by the model summary",
)


def build_trainer(
    pl: Any, spec: TrainerOptions, folder: Path, callbacks: list[Any], **options: Any
) -> Any:
    shared = {
        "profiler": compat.subclass(NoProfiler, pl.profilers.PassThroughProfiler)(),
        "default_root_dir": folder,
        "max_epochs": spec.epoch_limit or -1,
        "deterministic": spec.deterministic,
        "callbacks": callbacks,
        "enable_checkpointing": any(compat.is_instance(c, "Checkpoint") for c in callbacks),
        "enable_progress_bar": any(compat.is_instance(c, "ProgressBar") for c in callbacks),
        "enable_model_summary": False,
        "inference_mode": False,  # Tensors cached in that mode could not be exported.
    }
    return pl.Trainer(**shared | options)


@contextmanager
def running(pl: Any, spec: TrainerOptions, seed: int, *, shows_warnings: bool) -> Iterator[None]:
    """Restores the process's settings after a Trainer has run, and turns its errors into ours."""
    deterministic, warn_only = _determinism()
    benchmark = torch.backends.cudnn.benchmark
    variables = {name: os.environ[name] for name in _CHANGED_VARIABLES if name in os.environ}
    # Lightning seeds a DistributedSampler and loader workers from what seed_everything sets here.
    os.environ["PL_GLOBAL_SEED"] = str(seed % 2**32)
    if spec.seed_workers:
        os.environ["PL_SEED_WORKERS"] = "1"
    try:
        with compat.plain_errors(pl), compat.quiet():
            if shows_warnings:
                _show_warnings(pl)
            yield
    finally:
        if _determinism() != (deterministic, warn_only):  # The call imports torch's compiler.
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
        for name in _CHANGED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(variables)


def _determinism() -> tuple[bool, bool]:
    is_on = torch.are_deterministic_algorithms_enabled()
    return is_on, torch.is_deterministic_algorithms_warn_only_enabled()


def _show_warnings(pl: Any) -> None:
    """Shows each warning once, and Lightning's as one line. `quiet` undoes this when it ends."""
    show_others, shown = warnings.showwarning, set()
    package = Path(pl.__file__).parent
    homes = (package, package.with_name("fabric"), package.with_name("lightning_fabric"))

    def show(message: Any, category: Any, filename: str, *place: Any) -> None:
        # Python forgets what it has shown whenever any library changes the filters.
        if str(message) in shown:
            return
        shown.add(str(message))
        if any(Path(filename).is_relative_to(home) for home in homes):
            warn(f"Lightning: {message}")
        else:
            show_others(message, category, filename, *place)

    warnings.showwarning = show  # type: ignore[assignment]
    for category in (UserWarning, RuntimeWarning):
        warnings.filterwarnings("always", "", category, r"pytorch_lightning|lightning[._]")
    for text in _NOT_ABOUT_USERS_CODE:
        warnings.filterwarnings("ignore", text)


@contextmanager
def attached(trainer: Any, datamodule: Any, *, with_batch_hooks: bool) -> Iterator[None]:
    """Attaches a DataModule that is set up already, without letting Lightning set it up again."""
    if datamodule is None:
        yield
        return
    done: dict[str, Any] = dict.fromkeys(_DATA_HOOKS, lambda stage=None: None)
    if with_batch_hooks:
        done["setup"] = lambda stage: compat.use_batch_hooks(trainer, datamodule)
    before, datamodule.trainer, trainer.datamodule = datamodule.trainer, trainer, datamodule
    try:
        with compat.replaced(datamodule, **done):
            yield
    finally:
        datamodule.trainer = before


def precision_plugin(pl: Any, precision: str, device: str) -> Any:
    if precision.endswith("mixed"):
        mixed: Any = compat.subclass(Stepping, pl.plugins.MixedPrecision)
        return mixed(precision, device)
    if precision == "bf16-true":
        half: Any = compat.subclass(Stepping, pl.plugins.HalfPrecision)
        return half(precision)
    return compat.subclass(Stepping, pl.plugins.Precision)()


class Stepping(compat.Precision):
    """Steps our optimizers through the one update step, and a module's own as Lightning does."""

    update: Update | None = None

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if self.update is None:
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        scaler = getattr(self, "scaler", None)

        def gradients() -> Any:
            loss = closure()
            if scaler and loss is not None:
                scaler.unscale_(optimizer)
            compat.after_backward(self, model, optimizer)
            return loss

        return self.update.apply(gradients, scaler)

    def clip_gradients(self, optimizer: Any, clip_val: float = 0.0, *args: Any, **kw: Any) -> None:
        """Clips for fused optimizers too, which Lightning refuses under a loss scaler."""
        if clip_val <= 0:
            return
        scaler = getattr(self, "scaler", None)
        if scaler and self.update is None and compat.unscales_in_step(optimizer):
            scaler.unscale_(optimizer)
        by_value = [*args, *kw.values()] == ["value"]
        (self.clip_grad_by_value if by_value else self.clip_grad_by_norm)(optimizer, clip_val)


class LoadedCheckpoint(compat.TorchCheckpointIO):
    """Gives Lightning a checkpoint that the run has read already."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[str, dict[str, Any]] = {}

    def offer(self, trainer: Any, path: Path, checkpoint: dict[str, Any] | None) -> None:
        """Makes the trainer's next stage start from this checkpoint, or from none."""
        self._waiting = {str(path): checkpoint} if checkpoint else {}
        compat.start_from(trainer, path if checkpoint else None)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._waiting.pop(str(path), None) or super().load_checkpoint(path, *args, **kwargs)


class NoProfiler(compat.PassThroughProfiler):
    """Does nothing, faster than Lightning's, which makes two dozen generators in each step."""

    def profile(self, action_name: str) -> Any:
        return _NOTHING


class ShardedStrategy(compat.DDPStrategy):
    """FSDP by torch's `fully_shard`, under which clipping and evaluation need no special case."""

    def model_to_device(self) -> None:
        """Does nothing, since `fully_shard` moves only this rank's part of each block."""

    def configure_ddp(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        assert self.model is not None
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        network = self.model.get_submodule("network")
        owners = [id(p) for _, p in network.named_parameters(remove_duplicate=False)]
        for container in reversed(list(network.modules())):
            if isinstance(container, nn.ModuleList | nn.Sequential):
                for block in container:
                    own = [id(p) for p in block.parameters()]
                    # Tied weights must stay in one unit, the outermost.
                    tied = any(owners.count(parameter) > 1 for parameter in own)
                    if own and not tied and not isinstance(block, nn.ModuleList | nn.ModuleDict):
                        fully_shard(block, mesh=mesh)
        # Resharding at once leaves the same parameters in place after a pass without gradients.
        fully_shard(network, mesh=mesh, reshard_after_forward=True)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        """Shards the checkpoint's whole tensors one by one, and then loads them."""
        from torch.distributed.tensor import distribute_tensor

        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for index, state in saved["state"].items():
                like = parameters[index]
                for key, value in state.items():
                    if isinstance(value, torch.Tensor) and value.shape == like.shape:
                        state[key] = distribute_tensor(value, like.device_mesh, like.placements)
            optimizer.load_state_dict(saved)
