"""What this process may use, and how it was started. Imports nothing heavy."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import re
import signal
import sys
from collections.abc import Iterable
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_CPU_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
# Only CUDA's allocator has an error class of its own. torch's others raise a plain RuntimeError.
_NO_MEMORY = re.compile(
    r"MemoryError|out of memory|can(no|')t allocate memory|not enough memory|bad_alloc", re.I
)
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""At 1, torch.cuda.is_available() leaves CUDA's driver unstarted, so that a fork can use it."""


_is_command = False


def tune_process() -> None:
    """For the `pipeline` command only: a program that calls us keeps its own settings."""
    global _is_command
    _is_command = True
    # OpenMP's idle threads spin for milliseconds, which on a busy machine starves the working one.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    os.environ.setdefault(NVML_CHECK, "1")  # Before any plugin is imported.
    atexit.register(gc.freeze)  # Or Python's last collections take a second, over torch.


def is_command() -> bool:
    return _is_command


def allowed_cores() -> int:
    """The cores within this process's affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in _CPU_QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def is_out_of_memory(error: BaseException | str) -> bool:
    """Whether the error, or the text of one, tells of memory that was refused."""
    return bool(_NO_MEMORY.search(f"{type(error).__name__}: {error}"))


def die_with_parent(parent: int | None = None) -> None:
    """Has Linux kill this process when its parent dies, even by kill -9."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if parent is not None and os.getppid() != parent:
        os._exit(1)


def import_modules(names: Iterable[str]) -> None:
    """Without the collector, which would search the growing heap again and again for nothing."""
    if not (new := [name for name in names if name not in sys.modules]):
        return
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        for name in new:
            importlib.import_module(name)
    finally:
        # This moves all that is new to the oldest generation, unsearched.
        if _is_command:
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def launched_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun or srun gave them."""
    for rank, size in [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1
