"""`pipeline ui`"""

import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import webbrowser
from contextlib import suppress
from pathlib import Path

from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.core.console import say
from pipeline.core.errors import Interrupted, RunError, UserError

HOST = "127.0.0.1"
PORTS = range(5000, 5100)


def main(argv: list[str]) -> None:
    parser = command_parser("ui", "  pipeline ui\n  pipeline ui latest --port 8080")
    parser.add_argument("run", nargs="?", help=f"{RUN_HELP}, to open in its own store")
    parser.add_argument("--port", type=int, help=f"default: the first free one from {PORTS[0]}")
    parser.add_argument("--no-browser", action="store_true", help="only print the link")
    arguments = parser.parse_args(argv)

    from pipeline.store.tracking import address

    uri, page = _locate(arguments.run)
    opens = sys.stdout.isatty() and not arguments.no_browser
    if address.is_http(uri):
        _show(uri.split("?")[0] + page, opens)
    else:
        _serve(uri, _free_port(arguments.port), page, opens)


def _locate(run: str | None) -> tuple[str, str]:
    """The store, and the page to open in it."""
    from pipeline.store.locate import find_folder
    from pipeline.store.tracking import address
    from pipeline.store.tracking.tracked import TrackedFolder

    uri = address.resolve(None, Path.cwd())
    if run:
        folder = TrackedFolder(find_folder(run))
        if not (folder.has_notes() and folder.notes().run_id):
            raise UserError(f"MLflow does not have this run. Run `pipeline sync {folder}`.")
        stored = folder.destination()["uri"]
        return address.with_credentials(stored, None), folder.notes().page("")
    with suppress(UserError):
        latest = TrackedFolder(find_folder("latest"))
        notes = latest.notes() if latest.has_notes() else None
        # The project's config may name the store, and its latest run says which.
        if notes and notes.experiment_id:
            stored = address.with_credentials(latest.destination()["uri"], None)
            if stored == uri or not os.environ.get("MLFLOW_TRACKING_URI"):
                return stored, f"/#/experiments/{notes.experiment_id}/runs"
    return uri, "/"


def _show(link: str, opens: bool) -> None:
    from pipeline.core.credentials import without_credentials

    say(f"MLflow is at {without_credentials(link)}")
    # With no display, Python would start a text browser in this terminal.
    has_display = sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
    if opens and has_display:
        webbrowser.open(without_credentials(link))


def _free_port(wanted: int | None) -> int:
    for port in PORTS if wanted is None else [wanted]:
        with suppress(OSError, OverflowError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise UserError(f"Cannot listen on port {port}. Choose another with --port.")


def _serve(uri: str, port: int, page: str, opens: bool) -> None:
    import psutil

    from pipeline.core.compat.mlflow import move_artifact_root
    from pipeline.core.credentials import without_credentials
    from pipeline.store.tracking import address

    if (database := address.sqlite_file(uri)) and not database.is_file():
        raise UserError(f"There is no store at {database} yet. Make one with `pipeline train`.")
    # MLflow's job runners take seconds and gigabytes to start, and serve only its LLM features.
    defaults = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    # In the environment, credentials stay out of the process list.
    environment = defaults | dict(os.environ) | {"MLFLOW_BACKEND_STORE_URI": uri}
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers=1"]
    command += [f"--host={HOST}", f"--port={port}"]
    if database and (artifacts := address.artifact_root(uri)):
        with suppress(sqlite3.Error):  # The server says what is wrong with the file.
            move_artifact_root(database, artifacts)
        command += ["--no-serve-artifacts", f"--default-artifact-root={artifacts}"]
    say(f"Starting MLflow's UI on {without_credentials(uri)}. Stop it with Ctrl-C.")
    with tempfile.TemporaryFile() as log:
        server = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        previous = signal.signal(signal.SIGTERM, _interrupt)
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.2)
            if server.poll() is None:
                _show(f"http://{HOST}:{port}{page}", opens)
            server.wait()
        finally:
            signal.signal(signal.SIGTERM, previous)
            with suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            server.wait()
        log.seek(0)
        last_lines = "\n".join(log.read().decode(errors="replace").splitlines()[-5:])
    raise RunError(f"MLflow's server stopped:\n{without_credentials(last_lines)}")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _interrupt(number: int, _frame: object) -> None:
    raise Interrupted(number)
