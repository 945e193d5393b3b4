"""The Ray launcher: a Ray task for each process, which Ray starts again if its node dies."""

import contextlib
import functools
import importlib.util
import json
import logging
import math
import os
import pickle
import re
import secrets
import signal
import site
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pipeline.core import processes
from pipeline.core.config.choices import RayOptions
from pipeline.core.config.references import RENEWED
from pipeline.core.config.stored import to_stored
from pipeline.core.console import say
from pipeline.core.errors import Interrupted, RunError, UserError
from pipeline.core.machine import allowed_cores, is_command, tune_process
from pipeline.core.plugin.config import Config
from pipeline.store.folder import SWEEP_FILE
from pipeline.sweep.folder import JobMaker, TrialJob, read_options
from pipeline.sweep.launchers.executor import Executor, Exit
from pipeline.sweep.launchers.hydra import new_lease, unfinished
from pipeline.sweep.preload import DataCache, Portable, import_training
from pipeline.sweep.task import TrialTask

PROBE_SECONDS = 120
WAIT_SECONDS = 0.25
NODES_SECONDS = 2
Value = TypeVar("Value")


class RayExecutor(Executor):
    def __init__(self, task: TrialTask, maker: JobMaker) -> None:
        self._options = read_options(RayOptions, maker.master, "hydra.launcher")
        self._task, self._maker, self._lease = task, maker, new_lease(task.path)
        self.is_remote = self._options.address is not None
        self._running: dict[Any, Sequence[TrialJob]] = {}
        self._nodes: list[dict[str, float]] = []
        self._nodes_read_at = -math.inf

    def prepare(self, configs: Sequence[Config]) -> None:
        _connect(self._options.address)
        self._lease.touch()
        try:
            _check_nodes(self._task.project, self._lease)
            for config in configs:
                self._require_room(config)
        except BaseException:
            self.cancel()
            raise
        finally:
            self._lease.unlink(missing_ok=True)

    def _require_room(self, config: Config) -> None:
        if not self._fitting(config):
            raise _too_large(*self._request(config))

    def capacity(self, config: Config) -> int:
        return max(1, self._fitting(config))

    def has_room(self, config: Config) -> bool:
        return len(self._running) < self.capacity(config)

    def submit(self, jobs: Sequence[TrialJob]) -> None:
        import ray

        cpus, gpus = self._request(jobs[0].config)
        composed = self._maker.composed(jobs[0])
        # Ray leaves every GPU visible to a task that asks for none.
        hidden = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
        work = (self._task, jobs, composed, max(1, int(cpus)), hidden, self._lease)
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
        jobs = [job for jobs in self._running.values() for job in jobs]
        try:
            if self._running:
                say("Saving the trials that are under way. Ctrl-C again stops them at once.")
            # Queued tasks are not awaited, since they may never start on a full cluster.
            while self._task.is_any_running(jobs):
                time.sleep(WAIT_SECONDS)
        finally:
            for task in self._running:
                ray.cancel(task, force=True)
            if not is_command():  # A comparison's next sweep would have to start Ray again.
                ray.shutdown()
        return []

    def _request(self, config: Config) -> tuple[float, float]:
        """Returns the CPUs and GPUs of one trial, for all its ranks."""
        trainer, options = config.trainer, self._options
        ranks = max(1, trainer.process_count())
        on_gpus = trainer.can_use_gpus() and any(node.get("GPU") for node in self._resources())
        gpus = ranks * on_gpus if options.gpus_per_trial is None else options.gpus_per_trial
        return options.cpus_per_trial or ranks * (trainer.threads or 1), gpus

    def _fitting(self, config: Config) -> int:
        """Returns how many such trials the cluster's nodes can hold at a time."""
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
            self._nodes = [node["Resources"] for node in _live_nodes()]
            self._nodes_read_at = time.monotonic()
        return self._nodes


def call_on_ray(
    options: RayOptions,
    function: Callable[[], Value],
    marker: Path,
    variables: Sequence[str],
    uses_gpu: bool,
) -> Value:
    """Calls the function as one task, on a node that has the project and the file `marker`."""
    _connect(options.address)
    import ray

    names = [*variables, *["HOME"] * (options.address is None)]
    environment = {k: v for k, v in os.environ.items() if k in names or k.startswith("MLFLOW_")}

    def call() -> Value:
        os.environ.update(environment)
        return function()

    try:
        _check_nodes(Path.cwd(), marker)
        nodes = [node["Resources"] for node in _live_nodes()]
        cpus, gpus = options.cpus_per_trial or 1, options.gpus_per_trial
        if gpus is None:
            gpus = int(uses_gpu and any(node.get("GPU") for node in nodes))
        if not any(node["CPU"] >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
            raise _too_large(cpus, gpus)
        task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=options.max_retries)(call)
        value: Value = ray.get(task.remote())
    except ray.exceptions.RayError as lost:
        raise processes.Killed(f"Ray lost its worker: {str(lost).splitlines()[0]}") from lost
    finally:
        ray.shutdown()
    return value


def _too_large(cpus: float, gpus: float) -> UserError:
    return UserError(
        f"A trial asks for {cpus:g} CPU(s) and {gpus:g} GPU(s), and no Ray node has that "
        "many. Lower hydra.launcher.cpus_per_trial or gpus_per_trial, or add a node."
    )


def _task_variables(jobs: Sequence[TrialJob], is_local: bool) -> dict[str, str]:
    """Returns the variables that a node needs: ours, MLflow's, and those that the config reads."""
    read = re.findall(r"oc\.env:(\w+)", json.dumps([to_stored(job.config) for job in jobs]))
    prefixes = ("MLFLOW_", "PIPELINE_")
    read += ["HOME"] * is_local  # A local Ray was started with another home folder.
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
    """Runs in a Ray worker, and trains the jobs in a process of their own."""
    if host != socket.gethostname():  # Our variables name a socket on the sweep's machine.
        environment = {
            name: value
            for name, value in environment.items()
            if name == RENEWED or not name.startswith("PIPELINE_")
        }
    os.environ.update(environment)
    cache = _worker_data()
    task, jobs, composed, cores, hidden, lease = pickle.loads(packed).value
    if not (task.path / SWEEP_FILE).exists():  # It joined after the nodes were checked.
        raise RunError(f"The Ray node {socket.gethostname()} does not share {task.path}.")
    os.chdir(task.project)
    jobs = unfinished(task, jobs)
    if not jobs:
        return None
    import_training(jobs[0].config)
    data = cache.for_fork(jobs[0].config)
    if not lease.exists():
        return Interrupted()
    with task.start(jobs, composed, cores, data, hidden) as child:
        while child.is_alive() and lease.exists():
            processes.wait([child])
        child.stop()
        while child.is_alive():
            processes.wait([child])
    error: BaseException | None = child.error()
    if lease.exists() and isinstance(error, processes.Killed | Interrupted):
        raise processes.Killed(str(error) if isinstance(error, RunError) else "Stopped by Ray.")
    return error


def _connect(address: str | None) -> None:
    if importlib.util.find_spec("ray") is None:
        raise UserError("hydra/launcher=ray needs Ray: pip install 'experiment-pipeline[ray]'.")
    if address and address.startswith("ray://"):
        raise UserError(
            "hydra.launcher.address: Ray Client (ray://) is not supported. Start the sweep on one "
            "of the cluster's nodes, and give HOST:PORT or auto."
        )
    local: dict[str, Any] = {"num_cpus": allowed_cores(), "include_dashboard": False}
    handler = signal.getsignal(signal.SIGTERM)
    with _with_variables({} if address else offline_settings()):
        import ray

        try:
            ray.init(
                address or "local",
                ignore_reinit_error=True,
                log_to_driver=False,
                logging_level=logging.ERROR,
                **({} if address else local),
            )
        except Exception as error:  # Ray raises a bare Exception if a node is slow to start.
            if not address:
                raise RunError(f"Ray did not start: {error}") from error
            raise UserError(f"hydra.launcher.address: cannot join {address}: {error}") from error
    if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's handler would exit without saving.
        signal.signal(signal.SIGTERM, handler)


def offline_settings() -> dict[str, str]:
    """Returns the variables that keep a local Ray on loopback, and off every outside address."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        # On any system, this makes it use 127.0.0.1 and not look for a route to a public server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HOME": _home().name,
        "PYTHONUSERBASE": site.getuserbase(),
    }


@functools.cache
def _home() -> TemporaryDirectory[str]:
    """Returns a home folder for Ray, with a file that stops it asking clouds' metadata services."""
    home = TemporaryDirectory(prefix="pipeline-ray-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    token = Path(home.name, ".ray", "auth_token")  # Without it, Ray prints a notice.
    token.parent.mkdir(0o700)
    token.touch(0o600)
    token.write_text(secrets.token_hex())
    return home


@contextlib.contextmanager
def _with_variables(values: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update({name: before[name] for name in values if name in before})


def _live_nodes() -> list[dict[str, Any]]:
    """Returns the nodes that are alive and take tasks."""
    import ray

    known = ray.nodes()  # type: ignore[no-untyped-call]
    return [node for node in known if node["Alive"] and node["Resources"].get("CPU")]


def _check_nodes(project: Path, marker: Path) -> None:
    """Refuses a node that lacks the project, this package, or `marker` in the sweep's folder."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # A nested function is sent as code, so it also runs on a node that lacks this package.
    def find_problem() -> str | None:
        if not marker.exists():
            return (
                f"does not share the sweep's folder, {marker.parent}. Mount one file system that "
                "supports flock at the same path on every node, and put the project on it, or at "
                "least set hydra.sweep.dir to a folder on it"
            )
        if not project.is_dir():
            return f"does not have the project, {project}. Mount or copy it there"
        if importlib.util.find_spec("pipeline") is None:
            return "lacks experiment-pipeline. Install it in the Python that runs `ray start`"
        return None

    probe = ray.remote(num_cpus=0)(find_problem)
    answers = {}
    for node in _live_nodes():
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        answers[probe.options(scheduling_strategy=there).remote()] = node["NodeManagerAddress"]
    for answer, address in answers.items():
        # A node that has just died, or is stuck, gets no trial either.
        with contextlib.suppress(ray.exceptions.RayError):
            if problem := ray.get(answer, timeout=PROBE_SECONDS):
                raise UserError(f"The Ray node {address} {problem}.")
