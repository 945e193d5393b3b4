"""Lightning's precision, strategy, profiler and logger plugins, as this trainer needs them."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision, Precision
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.strategies import DDPStrategy
from torch import nn

from pipeline.training.supervisor import Supervisor

_NOTHING = nullcontext()


class ClippingMixedPrecision(MixedPrecision):
    """Lightning refuses to clip for a fused optimizer, which unscales inside its own step."""

    def clip_gradients(self, optimizer: Any, clip_val: float = 0.0, *args: Any, **kw: Any) -> None:
        fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        if clip_val > 0 and fused and self.scaler is not None:
            self.scaler.unscale_(optimizer)
        Precision.clip_gradients(self, optimizer, clip_val, *args, **kw)


class ShardedStrategy(DDPStrategy):
    """FSDP by torch's `fully_shard`, under which clipping and evaluation need no special case."""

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


def reshard_state(optimizer: torch.optim.Optimizer) -> None:
    """A checkpoint holds whole optimizer state; under FSDP each rank keeps its part."""
    for parameter, state in optimizer.state.items():
        if hasattr(parameter, "device_mesh"):
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = parameter.device_mesh, parameter.placements  # type: ignore[attr-defined]
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                    state[key] = distribute_tensor(value, mesh, placements)


def cluster_environment() -> ClusterEnvironment:
    """Both say that the ranks exist already, so Lightning never replays the command line."""
    return TorchElasticEnvironment() if "RANK" in os.environ else SLURMEnvironment(False)


class NoProfiler(PassThroughProfiler):
    """Lightning enters this two dozen times in a step, and its own makes a generator each time."""

    def profile(self, action_name: str) -> Any:
        return _NOTHING


class JournalLogger(Logger):
    """Takes what users' modules and callbacks pass to `self.log` into the run's journal."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self._supervisor = supervisor
        self._logged: dict[str, int] = {}

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The config holds them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        now = self._supervisor.steps
        fresh = {k: v for k, v in metrics.items() if k != "epoch" and self._logged.get(k) != now}
        self._logged |= dict.fromkeys(fresh, now)
        taken = ("train/loss", "train/lr")
        self._supervisor.log({f"own/{k}" if k in taken else k: v for k, v in fresh.items()})
