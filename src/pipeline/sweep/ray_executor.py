"""`hydra/launcher=ray`: a Ray task for each process, which Ray starts again if its node dies."""

import functools
import json
import math
import os
import pickle
import re
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pipeline import processes
from pipeline.config.references import RENEWED
from pipeline.config.stored import to_stored
from pipeline.config.sweeping import RayOptions
from pipeline.console import say
from pipeline.errors import Interrupted, RunError, UserError
from pipeline.machine import is_command, tune_process
from pipeline.plugin.config import Config
from pipeline.record.folder import SWEEP_FILE
from pipeline.sweep import ray_cluster
from pipeline.sweep.executor import Executor, Exit
from pipeline.sweep.jobs import JobMaker, TrialJob, read_options
from pipeline.sweep.launched import new_lease, unfinished
from pipeline.sweep.portable import Portable
from pipeline.sweep.preload import DataCache, import_training
from pipeline.sweep.task import TrialTask

WAIT_SECONDS = 0.25
NODES_SECONDS = 2


class RayExecutor(Executor):
    def __init__(self, task: TrialTask, maker: JobMaker) -> None:
        self._options = read_options(RayOptions, maker.master, "hydra.launcher")
        self._task, self._maker, self._lease = task, maker, new_lease(task.path)
        self.is_remote = self._options.address is not None
        self._running: dict[Any, Sequence[TrialJob]] = {}
        self._nodes: list[dict[str, float]] = []
        self._nodes_read_at = -math.inf

    def prepare(self, configs: Sequence[Config]) -> None:
        ray_cluster.connect(self._options.address)
        self._lease.touch()
        try:
            ray_cluster.check_nodes(self._task.project, self._lease)
            for config in configs:
                self._require_room(config)
        except BaseException:
            self.cancel()
            raise
        finally:
            self._lease.unlink(missing_ok=True)

    def _require_room(self, config: Config) -> None:
        if not self._fitting(config):
            cpus, gpus = self._request(config)
            raise UserError(
                f"A trial asks for {cpus:g} CPU(s) and {gpus:g} GPU(s), and no Ray node has that "
                "many. Lower hydra.launcher.cpus_per_trial or gpus_per_trial, or add a node."
            )

    def capacity(self, config: Config) -> int:
        return max(1, self._fitting(config))

    def has_room(self, config: Config) -> bool:
        return len(self._running) < self.capacity(config)

    def submit(self, jobs: Sequence[TrialJob]) -> None:
        import ray

        cpus, gpus = self._request(jobs[0].config)
        composed = self._maker.composed(jobs[0])
        work = (self._task, jobs, composed, max(1, int(cpus)), self._lease)
        train = ray.remote(  # type: ignore[call-overload]
            num_cpus=cpus,
            num_gpus=gpus,
            max_calls=0,  # A worker keeps its imports and data; its children use the GPU.
            max_retries=self._options.max_retries,
            retry_exceptions=[processes.Killed],
        )(_train)
        self._lease.touch()
        packed = pickle.dumps(Portable(work))
        environment = _task_variables(jobs, not self.is_remote)
        self._running[train.remote(socket.gethostname(), environment, packed)] = jobs

    def poll(self, tick: Callable[[], None]) -> list[Exit]:
        import ray

        ended, _ = ray.wait(list(self._running), timeout=WAIT_SECONDS)
        return [Exit(self._running.pop(task), _error_of(task)) for task in ended]

    def cancel(self) -> list[Exit]:
        import ray

        self._lease.unlink(missing_ok=True)
        folders = [self._task.folder(job) for jobs in self._running.values() for job in jobs]
        try:
            if self._running:
                say("Saving the trials that are under way. Ctrl-C again stops them at once.")
            # A task that has not begun may never do so, on a cluster that others have filled.
            while any(folder.holds_run() and folder.is_live() for folder in folders):
                time.sleep(WAIT_SECONDS)
        finally:
            for task in self._running:
                ray.cancel(task, force=True)
            if not is_command():  # A comparison's next sweep would have to start Ray again.
                ray.shutdown()
        return []

    def _request(self, config: Config) -> tuple[float, float]:
        """The CPUs and GPUs of one trial, for all its ranks."""
        trainer, options = config.trainer, self._options
        ranks = max(1, trainer.process_count())
        on_gpus = trainer.can_use_gpus() and any(node.get("GPU") for node in self._resources())
        gpus = ranks * on_gpus if options.gpus_per_trial is None else options.gpus_per_trial
        return options.cpus_per_trial or ranks * (trainer.threads or 1), gpus

    def _fitting(self, config: Config) -> int:
        cpus, gpus = self._request(config)

        def count(node: Mapping[str, float]) -> int:
            by_cpus, own = int(round(node["CPU"] / cpus, 6)), node.get("GPU", 0)
            if not gpus:
                return by_cpus
            # A fraction lies within one GPU.
            return min(by_cpus, int(own) * int(round(1 / gpus, 6)) if gpus < 1 else int(own / gpus))

        return sum(map(count, self._resources()))

    def _resources(self) -> list[dict[str, float]]:
        if time.monotonic() - self._nodes_read_at > NODES_SECONDS:
            self._nodes = [node["Resources"] for node in ray_cluster.nodes()]
            self._nodes_read_at = time.monotonic()
        return self._nodes


def _task_variables(jobs: Sequence[TrialJob], is_local: bool) -> dict[str, str]:
    """A node has its own environment. It gets MLflow's settings and those that the config reads."""
    read = re.findall(r"oc\.env:(\w+)", json.dumps([to_stored(job.config) for job in jobs]))
    prefixes = ("MLFLOW_", "PIPELINE_")
    read += ["HOME"] * is_local  # Ray was started with another.
    return {k: value for k, value in os.environ.items() if k in read or k.startswith(prefixes)}


def _error_of(task: Any) -> BaseException | None:
    import ray

    try:
        error: BaseException | None = ray.get(task)
    except ray.exceptions.RayTaskError as raised:
        error = raised.cause
    except ray.exceptions.RayError as lost:
        error = processes.Killed(f"Ray lost its worker: {str(lost).splitlines()[0]}")
    return error


@functools.cache
def _worker_data() -> DataCache:
    tune_process()
    return DataCache()


def _train(host: str, environment: dict[str, str], packed: bytes) -> BaseException | None:
    """In a Ray worker. The trials get a process of their own, as with the local launcher."""
    if host != socket.gethostname():  # Ours name a socket on the sweep's machine.
        environment = {
            name: value
            for name, value in environment.items()
            if name == RENEWED or not name.startswith("PIPELINE_")
        }
    os.environ.update(environment)
    cache = _worker_data()
    task, jobs, composed, cores, lease = pickle.loads(packed).value
    if not (task.path / SWEEP_FILE).exists():  # It joined after the nodes were checked.
        raise RunError(f"The Ray node {socket.gethostname()} does not share {task.path}.")
    os.chdir(task.project)
    if not (jobs := unfinished(task, jobs)):
        return None
    import_training(jobs[0].config)
    data = cache.for_fork(jobs[0].config)
    if not lease.exists():
        return Interrupted()
    with task.start(jobs, composed, cores, data) as child:
        while child.is_alive() and lease.exists():
            processes.wait([child])
        child.stop()
        while child.is_alive():
            processes.wait([child])
    error: BaseException | None = child.error()
    if lease.exists() and isinstance(error, processes.Killed | Interrupted):
        raise processes.Killed(str(error) if isinstance(error, RunError) else "Stopped by Ray.")
    return error
