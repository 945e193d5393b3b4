"""Serves the promoted model with MLflow on this machine, and keeps its answers to a few rows."""

import csv
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil

START_SECONDS = 300


def ask_server(out: Path, model: str, rows: Path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", model]
    command += ["--env-manager=local", "--host=127.0.0.1", f"--port={port}"]
    defaults = {
        "MLFLOW_TRACKING_URI": "sqlite:///runs/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    server = psutil.Popen(command)
    try:
        wait_for(server, port)
        address = f"http://127.0.0.1:{port}/invocations"
        with rows.open(newline="") as file:
            body = json.dumps({"dataframe_records": list(csv.DictReader(file))}).encode()
        request = urllib.request.Request(address, body, {"Content-Type": "application/json"})
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request) as response:
            answers = response.read().decode()
    finally:
        if server.poll() is None:
            for process in [*server.children(recursive=True), server]:
                process.kill()
    (out / "answers.json").write_text(answers)
    print(answers)


def wait_for(server: subprocess.Popen, port: int):
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise RuntimeError("MLflow's server did not start.")
