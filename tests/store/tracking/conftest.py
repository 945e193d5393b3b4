import contextlib
import http.client
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import yaml

from pipeline.store.folder import RunFolder
from pipeline.store.result import Result


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def wait_until():
    return _wait_until


@contextlib.contextmanager
def _serving(command, home, **options):
    """Runs a server on a free port of loopback, which takes the place of PORT in the command."""
    port = _free_port()
    command = [str(word).replace("PORT", str(port)) for word in command]
    process = subprocess.Popen(
        command, cwd=home, start_new_session=True, stdout=subprocess.DEVNULL, **options
    )

    def listens():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        _wait_until(listens)
        yield port
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


@pytest.fixture(scope="session")
def serving():
    return _serving


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    """Starts a real `mlflow server`."""

    def start(*arguments, python=sys.executable, **environment):
        command = [python, "-m", "mlflow", "server", "--workers=1", "--host=127.0.0.1"]
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | environment
        home = tmp_path_factory.mktemp("server")
        return _serving([*command, "--port=PORT", *arguments], home, env=environment)

    return start


@pytest.fixture(scope="session")
def server_port(mlflow_server):
    with mlflow_server("--backend-store-uri=sqlite:///server.db") as port:
        yield port


class Relay(BaseHTTPRequestHandler):
    def relay(self):
        network = self.server.network
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        network.requests.append((self.path, body))
        if network.hangs:
            self.rfile.read()
            return
        if network.authorization not in (None, self.headers.get("Authorization")):
            self.send_error(401)
            return
        if network.refuses and network.refuses in self.path:
            self.send_error(403)
            return
        if self.command == "PUT" and network.upload_delays:
            time.sleep(network.upload_delays.pop())
        upstream = http.client.HTTPConnection("127.0.0.1", network.upstream)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            answer = response.read()
        if network.loses_answer(self.path, body):
            return
        self.send_response(response.status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def log_message(self, *_):
        pass


class Network:
    """What lies between a run and the server, with its faults."""

    def __init__(self, upstream):
        self.upstream, self.port = upstream, _free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self.requests, self.upload_delays = [], []
        self.hangs = False
        self.refuses = self.authorization = self._relay = None
        self.loses_answer = lambda path, body: False

    def up(self):
        self._relay = ThreadingHTTPServer(("127.0.0.1", self.port), Relay)
        self._relay.network = self
        threading.Thread(target=self._relay.serve_forever, args=(0.02,), daemon=True).start()

    def down(self):
        self._relay.shutdown()
        self._relay.server_close()


@pytest.fixture
def network(server_port, project, monkeypatch):
    network = Network(server_port)
    network.up()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", network.uri)
    yield network
    network.down()


@pytest.fixture
def server(server_port):
    """A client with a sound line to the server."""
    from mlflow import MlflowClient

    return MlflowClient(f"http://127.0.0.1:{server_port}")


@pytest.fixture
def store(project, shared_store, monkeypatch):
    """A client of the SQLite store that runs go to."""
    from mlflow import MlflowClient

    return MlflowClient(shared_store)


@pytest.fixture
def new_run(project):
    """A folder as it stands when training begins."""

    def make(name="one", settings=(), **fields):
        folder = RunFolder(project / "runs" / name)
        folder.path.mkdir(parents=True)
        settings = {"optimizer": {"name": "sgd", "lr": 0.1}, "export_name": "final"} | dict(
            settings
        )
        folder.config_file.write_text(yaml.safe_dump(settings))
        folder.write_result(Result(started_at=time.time(), project=str(project), **fields))
        return folder

    return make


@pytest.fixture
def history():
    def read(client, folder, key="train/loss"):
        found = client.get_metric_history(folder.read_result().run_id, key)
        return sorted((metric.step, metric.value) for metric in found)

    return read


@pytest.fixture
def log_steps():
    """Journals 1 / step as the loss, after cutting the journal back if asked."""
    from pipeline.store.journal import Journal

    def log(folder, steps, keep_bytes=2**60):
        file = folder.inventory.add(folder.journal_file)
        with contextlib.closing(Journal(file, keep_bytes)) as journal:
            for step in steps:
                journal.log(step, {"train/loss": 1 / step})
            return journal.sync()

    return log


@pytest.fixture
def add_model():
    """Gives a run an MLflow export that doubles its input."""
    import mlflow

    class Doubler(mlflow.pyfunc.PythonModel):
        def predict(self, model_input: list[float], params=None):
            return [2 * value for value in model_input]

    def add(folder):
        path = "export/final/mlflow"
        with folder.inventory.recording():
            home = folder.path / path
            mlflow.pyfunc.save_model(home, python_model=Doubler(), pip_requirements=[])
        folder.update(exports={"final": {"mlflow": path}})

    return add
