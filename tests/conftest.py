import functools
import gc
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", OMP_NUM_THREADS="1")
os.environ["COLUMNS"] = "200"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Every run syncs its files, which in memory costs nothing.
if Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 2**33:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")

import processes

from pipeline.cli import main
from pipeline.store.tracking import shared_sender

TESTS = Path(__file__).parent
# Drawing and delivery to MLflow would take most of a tiny run's time. So charts are drawn only
# under these paths,
WITH_PLOTS = (
    *("components/evaluation", "compare/test_experiment_results.py", "report"),
    *("api/test_notebook.py", "test_docs.py", "test_plots.py"),
)
# and under these, runs reach MLflow only in tests that are marked `tracked`.
UNTRACKED = (
    *("store/history/test_rerun.py", "store/test_inventory.py", "store/test_stored_forks.py"),
    *("store/test_stored_formats.py", "store/test_stored_loaders.py"),
    *("api", "components", "core", "plugins", "testing", "test_plots.py", "run"),
    *("store/test_code.py", "compare", "sweep", "workflow"),
)
ELSEWHERE = "SLURM_SUBMIT_HOST"
"""A run leaves a SQLite store to the host that this variable names."""


def pytest_configure(config):
    gc.set_threshold(50_000)  # From here on, so that it holds while the libraries are imported.
    # Hides NVIDIA's GPUs from all tests but those of `make test-gpu`, and from their children.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "server_port" in item.fixturenames:
            item.add_marker("service")
        if "children" in item.fixturenames:
            item.add_marker("tracked")


@pytest.fixture(scope="module", autouse=True)
def _small_collections():
    """Keeps the garbage collector off the libraries' objects, which took an eighth of the time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _entry_points_read_once():
    """Each new Lightning Trainer would read the metadata of every installed package again."""
    for package in ("lightning_fabric", "lightning.fabric"):
        registry = sys.modules.get(f"{package}.utilities.registry")
        if registry and not hasattr(registry.entry_points, "cache_info"):
            registry.entry_points = functools.cache(registry.entry_points)


def _is_under(path, names):
    places = [TESTS / name for name in names]
    assert all(place.exists() for place in places)
    return any(path.is_relative_to(place) for place in places)


@pytest.fixture(scope="module", autouse=True)
def _undrawn_and_untracked(request):
    with pytest.MonkeyPatch.context() as patch:
        if not _is_under(request.path, WITH_PLOTS):
            patch.setattr("pipeline.core.charts.draw.save_chart", lambda *_: None)
            patch.setattr("pipeline.core.charts.draw.as_svg", lambda _: "")
            patch.setenv(processes.NO_PLOTS, "1")
        if _is_under(request.path, UNTRACKED):
            patch.setenv(ELSEWHERE, "no-such-host")
        yield


@pytest.fixture(autouse=True)
def _tracked(request, monkeypatch):
    """The tests that `make test` leaves out have the time for it too."""
    if any(map(request.node.get_closest_marker, ("tracked", "slow", "service", "gpu"))):
        monkeypatch.delenv(ELSEWHERE, raising=False)


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    """One MLflow store for most tests, because each new one takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def project(tmp_path, monkeypatch, shared_store):
    """An empty project as the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_store)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in [file.stem for file in tmp_path.glob("*.py")]:
        sys.modules.pop(name, None)


@pytest.fixture
def cli(project, capsys):
    """Runs a command in this process."""

    def run(*argv):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in argv])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def spawn(project):
    """Starts a command as a real process, forked from one that has paid for the imports."""
    started = []

    def start(*argv, **environment):
        started.append(processes.Command(argv, project / f"output-{len(started)}.txt", environment))
        return started[-1]

    with shared_sender():  # One sender to MLflow for them all.
        yield start
    for command in started:
        command.kill_group()
