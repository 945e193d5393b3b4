"""Tells what this process may use and how it was started, without any heavy import."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_CPU_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
# Only CUDA's allocator has an error class of its own. torch's others raise a plain RuntimeError.
_NO_MEMORY = re.compile(
    r"MemoryError|out of memory|can(no|')t allocate memory|not enough memory|bad_alloc", re.I
)
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""With this set to 1, torch.cuda.is_available() does not start CUDA, so a fork can use it."""
_YOUNG_OBJECTS = 10_000
_NEVER = 2**30


_is_command = False


def tune_process() -> None:
    """Sets up the `pipeline` command's process. A program that calls us keeps its settings."""
    global _is_command
    _is_command = True
    # By default idle OpenMP threads spin for milliseconds, which slows a busy machine down.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    os.environ.setdefault(NVML_CHECK, "1")  # This must precede the import of any plugin.
    # Arrow's own allocator keeps 30 MB after a table is read, which nothing else can use.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    atexit.register(gc.freeze)  # Collecting torch's objects at exit would take a second.


def is_command() -> bool:
    return _is_command


def allowed_cores() -> int:
    """Returns how many cores this process's affinity and its container's quota allow."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in _CPU_QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # The file is missing, or says "max".
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def cuda_gpu_count() -> int:
    """Returns how many GPUs CUDA can use, without starting it. This imports torch."""
    import torch

    # torch counts through NVML, which also lists GPUs whose driver is too old for its build.
    count: int = torch.cuda.device_count()
    return 0 if count and old_driver_problem() else count


def old_driver_problem() -> str | None:
    """Says that NVIDIA's driver is too old for this build of torch, or returns None."""
    import torch

    needed = torch.version.cuda
    supported = _driver_cuda_version() if needed else None
    # A driver runs programs of any minor release of its own major version.
    if needed is None or supported is None or supported >= int(needed.partition(".")[0]):
        return None
    return (
        f"NVIDIA's driver supports CUDA {supported}, and this torch needs CUDA {needed}. "
        f"Update the driver, or install a build of torch for CUDA {supported}."
    )


def _driver_cuda_version() -> int | None:
    """Returns the newest major version of CUDA that the driver supports, if there is a driver."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        driver.cuDriverGetVersion(ctypes.byref(version))  # This call does not start CUDA.
    return version.value // 1000 or None


def hide_gpus() -> None:
    """Hides the GPUs from this process for good, so only a process of our own may call it.

    While a GPU is visible, torch's optimizers and Lightning start CUDA even for work on the CPU.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables during the block. None removes one."""

    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    assign(variables)
    try:
        yield
    finally:
        assign(before)


def is_out_of_memory(error: BaseException | str) -> bool:
    """Returns whether the error, or its text, says that memory ran out."""
    return bool(_NO_MEMORY.search(f"{type(error).__name__}: {error}"))


def die_with_parent(parent: int | None = None) -> None:
    """Has Linux kill this process when its parent dies, even by kill -9."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if parent is not None and os.getppid() != parent:
        os._exit(1)


def import_modules(names: Iterable[str]) -> None:
    new = [name for name in names if name not in sys.modules]
    if new:
        with importing():
            for name in new:
                importlib.import_module(name)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Has the garbage collector look at each new object only once, since most of them will stay.

    Its usual passes take a second of a large import. With none, 20 MB of garbage would be left.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS, _NEVER, _NEVER)
    try:
        yield
    finally:
        # This moves the new objects to the oldest generation, which is rarely collected. A fork
        # keeps its parent's objects frozen, so that their pages stay shared.
        if _is_command and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.set_threshold(*thresholds)


def launched_ranks() -> tuple[int, int]:
    """Returns this process's rank and the number of ranks, as torchrun or srun set them."""
    for rank, size in [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1
