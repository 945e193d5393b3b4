"""Times the training loop against a real MLflow server, near and behind a slow network.

    python benchmarks/server_latency.py [--latency 0.2] [--steps 8000] [--repeats 12]

Both sides go through a relay on loopback; one relay holds each request back. The whole run is
timed too, since its start and its last delivery do wait for the server.
"""

import argparse
import contextlib
import functools
import http.client
import io
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from measure import in_turn, show, show_ratio

import pipeline
from pipeline.store.locate import find_run

HOST = "127.0.0.1"


@contextlib.contextmanager
def mlflow_server() -> Iterator[int]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--host={HOST}"]
    server = subprocess.Popen(
        [*command, f"--port={port}", "--backend-store-uri=sqlite:///server.db"],
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
                break
            time.sleep(0.2)
        yield port
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def start_relay(upstream: int, latency: float) -> str:
    class Relay(BaseHTTPRequestHandler):
        def relay(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            time.sleep(latency)
            with contextlib.closing(http.client.HTTPConnection(HOST, upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                answer = response.read()
            self.send_response_only(response.status)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    relay = ThreadingHTTPServer((HOST, 0), Relay)
    multiprocessing.get_context("fork").Process(target=relay.serve_forever, daemon=True).start()
    return f"http://{HOST}:{relay.server_port}"


def timed_run(uri: str, steps: int) -> tuple[float, float]:
    """The seconds of the training loop, and of the whole run."""
    overrides = [f"tracking.uri={uri}", f"trainer.max_steps={steps}", "trainer.threads=1"]
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        pipeline.train([*overrides, "monitor=[]", "exporter=[]"])
    whole, result = time.perf_counter() - started, find_run("latest").read_result()
    if f"/runs/{result.run_id}" not in output.getvalue():
        sys.exit("The run did not reach the server, so its time says nothing.")
    return result.training_seconds, whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=0.2, help="seconds for each request")
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--repeats", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home), mlflow_server() as port:
        sides = {"near": start_relay(port, 0), "slow": start_relay(port, arguments.latency)}
        timed_run(sides["near"], 20)  # Pays for the imports.
        runs = {
            name: functools.partial(timed_run, uri, arguments.steps) for name, uri in sides.items()
        }
        # Each side goes first in half of the rounds, since a run meets what the last one left.
        first = in_turn(runs, arguments.repeats // 2)
        second = in_turn(dict(reversed(runs.items())), arguments.repeats - arguments.repeats // 2)
        times = {name: first[name] + second[name] for name in runs}
    print(f"{arguments.steps:,} steps, {arguments.latency * 1000:.0f} ms for each request; medians")
    for index, (title, target) in enumerate([("The training loop", 1.05), ("The whole run", None)]):
        figures = {name: [both[index] for both in times[name]] for name in times}
        show(title, figures, "s")
        show_ratio(figures, "slow", "near", at_most=target)


if __name__ == "__main__":
    main()
