"""Points a user's own `mlflow.log_*` calls at the run, without importing or calling MLflow."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# MLflow's public ways to change these all call the store, which may be down.
FLUENT = "mlflow.tracking.fluent"
SETTINGS = (
    (FLUENT, "_active_experiment_id"),
    ("mlflow.tracking._tracking_service.utils", "_tracking_uri"),
)


@contextmanager
def lend_run(uri: str, run_id: str | None) -> Iterator[None]:
    """MLflow takes the run from the environment at the first call. All is put back after."""
    with ExitStack() as restore:
        for name, value in (("MLFLOW_TRACKING_URI", uri), ("MLFLOW_RUN_ID", run_id)):
            restore.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        for module, name in SETTINGS:
            restore.callback(_swap_setting, module, name, _swap_setting(module, name, None))
        # Left active, the run would take the next run's calls and be marked FINISHED at exit.
        restore.callback(_swap_active_runs, _swap_active_runs([]))
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _swap_setting(module: str, name: str, value: object) -> object:
    old = getattr(sys.modules.get(module), name, None)
    if module in sys.modules:
        setattr(sys.modules[module], name, value)
    return old


def _swap_active_runs(runs: list[Any]) -> list[Any]:
    if (stack := getattr(sys.modules.get(FLUENT), "_active_run_stack", None)) is None:
        return []
    old = list(stack.get())
    stack.get()[:] = runs
    return old
