"""FSDP by torch's `fully_shard`, under which clipping and evaluation need no special case."""

from typing import Any

import torch
from torch import nn

from pipeline.compat.lightning import DDPStrategy


class ShardedStrategy(DDPStrategy):
    def model_to_device(self) -> None:
        """`fully_shard` moves one block at a time, and keeps only this rank's part of it."""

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
        """A checkpoint holds whole state. It is cut tensor by tensor, before any is loaded."""
        from torch.distributed.tensor import distribute_tensor

        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for index, state in saved["state"].items():
                like = parameters[index]
                for key, value in state.items():
                    if isinstance(value, torch.Tensor) and value.shape == like.shape:
                        state[key] = distribute_tensor(value, like.device_mesh, like.placements)
            optimizer.load_state_dict(saved)
