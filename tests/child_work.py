"""What the children in test_processes.py do. A spawned child imports this, so it stays light."""

import os
import resource
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from pipeline.core.processes import Child


def echo(connection):
    connection.send(f"{os.environ['GREETING']} {connection.recv()}")
    print("echoed")


def die(number, connection):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(number)


def start_a_sleeper(connection):
    connection.send(subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)


def sleep(connection):
    connection.send(os.getpid())
    time.sleep(600)


def _sleeping_child():
    child = Child(sleep, fork=False)
    child.connection.recv()
    return child


def start(connection):
    connection.send(_sleeping_child().pid)
    time.sleep(600)


def start_from_a_thread(connection):
    with ThreadPoolExecutor(1) as threads:
        child = threads.submit(_sleeping_child).result()
    time.sleep(0.1)
    connection.send(child.pid)
    time.sleep(600)
