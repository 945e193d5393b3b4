"""What the fault campaign kills: its commands, their data, and a server that can be lost."""

import contextlib
import os
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))

import numpy as np  # noqa: E402
import tables  # noqa: E402
from PIL import Image  # noqa: E402
from plain_training import save_rows  # noqa: E402


class Setup(NamedTuple):
    command: str
    """With {} for the folder."""
    share: int
    """Of 100 faults. Those that cost the most time get the fewest."""
    parent: str = ""
    """Trains the run `parent` that the command forks. It is never killed."""


_COMMON = (
    "model.dropout=0.2 data.batch_size=8 tracking.log_every_n_steps=5 trainer.threads=1 "
    "trainer.accelerator=cpu exporter=[] +monitor=counter"
)
_ARRAYS = "data=arrays data.path=rows.npz model.hidden=[16]"
_RUN = f"train hydra.run.dir={{}} {_COMMON} trainer.max_steps=120 checkpoint.every_n_steps=17"
_TRIALS = f"{_COMMON} {_ARRAYS} trainer.max_steps=70 checkpoint.every_n_steps=13"
_SWEEP = f"train -m hydra.sweep.dir={{}} {_TRIALS}"
_TRUNKS = _SWEEP.replace("max_steps=70", "max_steps=20,40,80 scheduler=wsd")
_PARENT = f"{_RUN} {_ARRAYS} scheduler=wsd checkpoint.keep_steps=[40]".format("parent")
SETUPS = {
    "workflow": Setup("workflow chain hydra.launcher.n_jobs=2", 6),
    "accumulation": Setup(
        f"{_RUN} {_ARRAYS} trainer.accumulate_grad_batches=3 model.batch_norm=true "
        "scheduler=cosine scheduler.warmup_steps=20",
        6,
    ),
    "early stopping": Setup(
        f"{_RUN} {_ARRAYS} scheduler=plateau eval.validation.every_n_steps=7 optimizer.lr=0.05 "
        "monitor.early_stopping.patience=8",
        7,
    ),
    "augmentation": Setup(
        f"{_RUN} data=images data.path=images data.crop=2 data.flip=true model=cnn", 5
    ),
    "loader workers": Setup(
        f"{_RUN} data=custom data._target_=mine.Noisy data.workers=2 +data.count=800", 5
    ),
    "streamed table": Setup(
        f"{_RUN} data=table data.path=people.csv data.target=label data.stream=true "
        "data.shuffle_pool=100",
        6,
    ),
    "own module": Setup(
        f"{_RUN.replace('model.dropout', '+model.dropout')} model=custom "
        "model._target_=mine.Classifier data=custom data._target_=mine.Loaders "
        "+data.augmented=true".replace(" data.batch_size=8", ""),
        8,
    ),
    "exports": Setup(f"{_RUN} {_ARRAYS} exporter=[torch,onnx]", 2),
    "two ranks": Setup(f"{_RUN} {_ARRAYS} trainer.devices=2 scheduler=one_cycle", 1),
    "grid": Setup(f"{_SWEEP} optimizer.lr=0.01,0.1,0.03 hydra.launcher.n_jobs=2", 10),
    "stacked grid": Setup(
        f"{_SWEEP} trainer=stacked optimizer.lr=0.01,0.1 seed=0,1 hydra.launcher.n_jobs=1", 11
    ),
    # One trial at a time, since what a search asks next depends on what has ended.
    "search": Setup(
        f"{_SWEEP} hydra/sweeper=search hydra.sweeper.n_trials=3 hydra.launcher.n_jobs=1 "
        "optimizer.lr=tag(log,interval(1e-3,1e-1))",
        9,
    ),
    "comparison": Setup(
        f"compare adamw sgd -o {{}} --trials 2 --seeds 2 {_TRIALS} hydra.launcher.n_jobs=2 "
        "adamw.lr=0.01,0.03 sgd.lr=0.03,0.1",
        4,
    ),
    # The fork replays 12 steps first. The sweep of forks starts from a kept checkpoint.
    "fork": Setup("fork parent --at 52 hydra.run.dir={} optimizer.lr=0.01", 7, _PARENT),
    "forks": Setup(
        "fork parent --at 40 -m hydra.sweep.dir={} trainer.max_steps=70,90 hydra.launcher.n_jobs=2",
        5,
        _PARENT,
    ),
    "trunks": Setup(f"{_TRUNKS} trainer=lightning hydra.launcher.n_jobs=2", 7),
    "stacked trunks": Setup(f"{_TRUNKS} trainer=stacked seed=0,1 hydra.launcher.n_jobs=1", 7),
}
COUNTER = '''
"""Counts the steps of all of a command's runs in one file, and waits once they pass a limit."""
import posix, time
from pipeline import Monitor, MonitorSpec, hookimpl

class Counter(Monitor):
    def on_step(self, report):
        with open("steps", "ab") as file:
            file.write(b".")
            count = file.tell()
        # A workflow would start its stage anew if a variable from os.environ had changed.
        if count > int(posix.environ[b"HOLD_AFTER"]):
            time.sleep(3600)

class Spec(MonitorSpec):
    ignores_budget = True

    def build(self, context):
        return Counter()

@hookimpl
def pipeline_components():
    return {"counter": Spec}
'''


def stage_words() -> str:
    """What each of the workflow's stages trains with, apart from its rows."""
    return _TRIALS.replace(" data.path=rows.npz", "")


def make_project() -> None:
    save_rows(rows=300)
    tables.write(Path("people.csv"), tables.people(600))
    shutil.copy(TESTS / "run/users_project.py", "mine.py")
    for index, picture in enumerate(np.random.default_rng(0).integers(256, size=(90, 12, 12))):
        (folder := Path("images", "abc"[index % 3])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture.astype(np.uint8)).save(folder / f"{index}.png")
    Path("plugins").mkdir()
    Path("plugins/counter.py").write_text(COUNTER)


class Line(socketserver.ThreadingTCPServer):
    """Passes connections on to the server. While it is cut, it drops them."""

    daemon_threads, block_on_close = True, False

    def __init__(self, server_port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.uri = f"http://127.0.0.1:{self.server_address[1]}"
        self._server_port, self.is_cut = server_port, False

    def finish_request(self, near: socket.socket, _address: object) -> None:
        with socket.create_connection(("127.0.0.1", self._server_port)) as far:
            threading.Thread(target=self._copy, args=(far, near), daemon=True).start()
            self._copy(near, far)

    def _copy(self, source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while (chunk := source.recv(2**16)) and not self.is_cut:
                target.sendall(chunk)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def server() -> Iterator[Line]:
    """A real `mlflow server` on loopback, and the line to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (home := Path("server").absolute()).mkdir()
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", "--host=127.0.0.1"]
    process = subprocess.Popen(
        [*command, f"--port={port}", f"--backend-store-uri=sqlite:///{home}/server.db"],
        cwd=home,
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        while not _listens(port):
            assert process.poll() is None, "MLflow's server did not start"
            time.sleep(0.2)
        with Line(port) as line:
            threading.Thread(target=line.serve_forever, daemon=True).start()
            yield line
            line.shutdown()
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
