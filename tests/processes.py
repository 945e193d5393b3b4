"""Real processes for tests of signals and crashes, without seconds of imports for each."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import time

NO_PLOTS = "TESTS_DRAW_NO_PLOTS"
NO_CHARTS = "TESTS_DRAW_NO_CHARTS"
"""Also leaves out the charts of reports."""
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        "pytorch_lightning",
        "mlflow",
        "sklearn.datasets",
        "torch._dynamo",
        "safetensors.torch",
        "pipeline.run",
        "pipeline.api.commands",
        "pipeline.core.charts.draw",
        "pipeline.components.evaluation.evaluator",
        "pipeline.compare.start",
        "pipeline.components.trainers.lightning.fit",
        "pipeline.run.saved",
        "pipeline.run.fork",
        "pipeline.cli.training",
        "pipeline.components.monitors.progress",
        "pipeline.components.trainers.stacked.fit",
        "optuna",
    ]
)


def _run(argv, output, folder, environment):
    from pipeline.cli import main
    from pipeline.components.evaluation import evaluator as plots
    from pipeline.core.charts import draw

    gc.freeze()  # A collection would copy every page that this shares with the fork server.
    os.setsid()
    multiprocessing.set_start_method(None, force=True)  # As in a new process, for loader workers.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with output.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if NO_PLOTS in environment:
        plots._save = lambda chart, path: None
    if NO_CHARTS in environment:
        draw.save_chart, draw.as_svg = lambda chart, path: None, lambda chart: ""
    sys.exit(main(argv))


class Command:
    def __init__(self, argv, output, environment):
        self._output = output
        output.touch()
        arguments = ([str(a) for a in argv], output, os.getcwd(), {**os.environ, **environment})  # noqa: PTH109
        self._process = _forks.Process(target=_run, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self._output.read_text()

    def wait(self, timeout=240):
        """The exit status; negative after a fatal signal."""
        self._process.join(timeout)
        assert self._process.exitcode is not None, f"still running:\n{self.output}"
        return self._process.exitcode

    def wait_until(self, condition, timeout=240):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self._process.is_alive() or condition(), f"ended early:\n{self.output}"
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            time.sleep(0.01)

    def send(self, number):
        os.kill(self.pid, number)

    def kill_group(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.join(10)
