"""Starts or joins a Ray cluster, and checks that its nodes can train this sweep."""

import contextlib
import functools
import importlib.util
import logging
import os
import secrets
import signal
import site
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.errors import RunError, UserError
from pipeline.machine import allowed_cores

PROBE_SECONDS = 120


def connect(address: str | None) -> None:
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
        except Exception as error:  # Ray raises a bare one when a node is too slow to start.
            if not address:
                raise RunError(f"Ray did not start: {error}") from error
            raise UserError(f"hydra.launcher.address: cannot join {address}: {error}") from error
    if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's would exit without saving.
        signal.signal(signal.SIGTERM, handler)


def offline_settings() -> dict[str, str]:
    """Keeps a local Ray on loopback, and away from every outside address."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        # On any system, this makes it use 127.0.0.1 and not look for a route to a public server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HOME": _home().name,
        "PYTHONUSERBASE": site.getuserbase(),
    }


@functools.cache
def _home() -> TemporaryDirectory[str]:
    """Even with statistics off, Ray asks three clouds' metadata services unless it finds this."""
    home = TemporaryDirectory(prefix="pipeline-ray-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    token = Path(home.name, ".ray", "auth_token")  # Or Ray makes one, and says so.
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


def nodes() -> list[dict[str, Any]]:
    """Those that are alive and take tasks."""
    import ray

    known = ray.nodes()  # type: ignore[no-untyped-call]
    return [node for node in known if node["Alive"] and node["Resources"].get("CPU")]


def check_nodes(project: Path, marker: Path) -> None:
    """`marker` is a file that has just been made in the sweep's folder."""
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
    for node in nodes():
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        answers[probe.options(scheduling_strategy=there).remote()] = node["NodeManagerAddress"]
    for answer, address in answers.items():
        # A node that has just died, or is stuck, gets no trial either.
        with contextlib.suppress(ray.exceptions.RayError):
            if problem := ray.get(answer, timeout=PROBE_SECONDS):
                raise UserError(f"The Ray node {address} {problem}.")
