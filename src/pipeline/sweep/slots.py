"""Shares this machine's cores and GPUs among the trials that run at one time."""

import os
from collections import Counter
from dataclasses import dataclass

from pipeline.config.sweeping import LocalOptions
from pipeline.plugin.config import Config


@dataclass(frozen=True)
class Slot:
    cores: int
    """For all its ranks."""
    gpus: tuple[str, ...] = ()
    """As CUDA_VISIBLE_DEVICES names them."""
    hides_other_gpus: bool = False


class Slots:
    def __init__(self, options: LocalOptions, trials: int, cores: int, gpus: list[str]) -> None:
        self._n_jobs = options.n_jobs if options.n_jobs and options.n_jobs > 0 else None
        self._per_gpu = options.trials_per_gpu
        self._trials, self._cores, self._gpus = max(1, trials), cores, gpus
        self._taken: list[Slot] = []

    def capacity(self, config: Config) -> int:
        usual = len(self._gpus) * self._per_gpu if self._on_gpus(config) else self._cores
        ranks = max(1, config.trainer.process_count())
        return min(self._n_jobs or max(1, usual // ranks), self._trials)

    def has_room(self, config: Config) -> bool:
        """Whether another trial like this one could start."""
        return self._find(config) is not None

    def take(self, config: Config) -> Slot | None:
        """None while there is no room. A trial too large for the machine runs alone."""
        if slot := self._find(config):
            self._taken.append(slot)
        return slot

    def release(self, slot: Slot) -> None:
        self._taken.remove(slot)

    def _on_gpus(self, config: Config) -> bool:
        return bool(self._gpus) and config.trainer.can_use_gpus()

    def _find(self, config: Config) -> Slot | None:
        ranks = max(1, config.trainer.process_count())
        on_gpus, at_a_time = self._on_gpus(config), self.capacity(config)
        threads = config.trainer.threads or max(1, self._cores // (at_a_time * ranks))

        load = Counter(gpu for slot in self._taken for gpu in slot.gpus)
        named = config.trainer.gpu_numbers()
        if on_gpus and named:
            gpus = [gpu for index, gpu in enumerate(self._gpus) if index in named]
        else:
            gpus = sorted(self._gpus, key=load.__getitem__)[: ranks if on_gpus else 0]

        if self._n_jobs:
            has_room = len(self._taken) < self._n_jobs
        elif on_gpus:
            has_room = all(load[gpu] < self._per_gpu for gpu in gpus)
        else:
            has_room = sum(slot.cores for slot in self._taken) + ranks * threads <= self._cores
        if self._taken and not has_room:
            return None
        return Slot(ranks * threads, tuple(gpus), on_gpus and not named)


def visible_gpus() -> list[str]:
    """Counted through NVML: once CUDA has started, a forked process cannot use it."""
    import torch

    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]
