"""The commands that talk to MLflow: `sync` and `ui`."""

import functools
import os
import shlex
import socket
import sqlite3
import subprocess
import sys
import tempfile
import webbrowser
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pipeline.cli import RUN_HELP, command_parser
from pipeline.core.compat.mlflow import move_artifact_root
from pipeline.core.console import say, short_path
from pipeline.core.credentials import without_credentials
from pipeline.core.errors import RunError, UserError
from pipeline.core.processes import Child, Connection, Signals, wait
from pipeline.store.locate import find_folder
from pipeline.store.tracking import address
from pipeline.store.tracking.mirroring import sync
from pipeline.store.tracking.tracked import TrackedFolder

SYNC_EXAMPLES = """\
  pipeline sync
  pipeline sync latest
  pipeline sync --uri https://user:password@mlflow.example.com
  pipeline sync latest --move --uri https://mlflow.example.com"""


def sync_command(argv: list[str]) -> None:
    parser = command_parser("sync", SYNC_EXAMPLES)
    parser.add_argument("dir", nargs="?", default="runs", help="a run, or a folder of them")
    parser.add_argument("--uri", help="the runs' store, with credentials (or MLFLOW_TRACKING_URI)")
    parser.add_argument("--move", action="store_true", help="make --uri their store from now on")
    arguments = parser.parse_args(argv)

    path = Path(arguments.dir).expanduser()
    if not path.is_dir():
        path = find_folder("latest" if arguments.dir == "runs" else arguments.dir)
    report = sync(path, arguments.uri, move=arguments.move, check=True, long_timeout=True)
    if not (report.sent or report.up_to_date or report.live or report.errors):
        raise UserError(f"There is no run in {path}. Give a run folder, or a folder of them.")
    for folder in (shlex.quote(short_path(killed)) for killed in report.killed):
        say(f"The process of {folder} was killed. To go on: pipeline resume {folder}")
    counts = {"sent": report.sent, "up to date": report.up_to_date, "still running": report.live}
    summary = ", ".join(f"{len(runs)} {label}" for label, runs in counts.items() if runs)
    if summary:
        say(f"Runs: {summary}.")
    if report.errors:
        causes = Counter(report.errors.values())
        lines = [f"  {cause} ({count} of them)" for cause, count in causes.items()]
        advice = (
            "Nothing is lost. Sync again later, give the store's credentials with --uri URI, or "
            "use another store with --move --uri URI."
        )
        raise RunError("\n".join([f"{len(report.errors)} not sent:", *lines, advice]))


HOST = "127.0.0.1"
PORTS = range(5000, 5100)


def ui_command(argv: list[str]) -> None:
    parser = command_parser("ui", "  pipeline ui\n  pipeline ui latest --port 8080")
    parser.add_argument("run", nargs="?", help=f"{RUN_HELP}, to open in its own store")
    parser.add_argument("--port", type=int, help=f"default: the first free one from {PORTS[0]}")
    parser.add_argument("--no-browser", action="store_true", help="only print the link")
    arguments = parser.parse_args(argv)

    uri, page = _locate(arguments.run)
    opens = sys.stdout.isatty() and not arguments.no_browser
    if address.is_http(uri):
        _show(uri.split("?")[0] + page, opens)
    else:
        _serve(uri, _free_port(arguments.port), page, opens)


def _locate(run: str | None) -> tuple[str, str]:
    """Returns the store's URI, and the page to open in it."""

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
    database = address.sqlite_file(uri)
    if database and not database.is_file():
        raise UserError(f"There is no store at {database} yet. Make one with `pipeline train`.")
    # MLflow's job runners take seconds and gigabytes to start, and serve only its LLM features.
    defaults = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    # In the environment, credentials stay out of the process list.
    environment = defaults | dict(os.environ) | {"MLFLOW_BACKEND_STORE_URI": uri}
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers=1"]
    command += [f"--host={HOST}", f"--port={port}"]
    artifacts = address.artifact_root(uri) if database else None
    if database and artifacts:
        with suppress(sqlite3.Error):  # The server says what is wrong with the file.
            move_artifact_root(database, artifacts)
        command += ["--no-serve-artifacts", f"--default-artifact-root={artifacts}"]
    say(f"Starting MLflow's UI on {without_credentials(uri)}. Stop it with Ctrl-C.")
    with tempfile.TemporaryDirectory() as scratch, Signals().handled():
        log = Path(scratch, "server.log")
        with Child(functools.partial(_run_server, command), log, environment) as server:
            try:
                while server.is_alive() and not _is_listening(port):
                    wait([server])
                if server.is_alive():
                    _show(f"http://{HOST}:{port}{page}", opens)
                while server.is_alive():
                    wait([server])
            finally:
                server.stop()  # On Windows, only this reaches the server's own children.
        last_lines = "\n".join(log.read_text("utf-8", "replace").splitlines()[-5:])
    raise RunError(f"MLflow's server stopped:\n{without_credentials(last_lines)}")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _run_server(command: list[str], _parent: Connection) -> None:
    subprocess.run(command, stdin=subprocess.DEVNULL, check=False)
