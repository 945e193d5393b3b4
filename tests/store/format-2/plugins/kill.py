import os
import signal
from pathlib import Path

from pipeline import Monitor, MonitorSpec, hookimpl


class Killer(Monitor):
    def on_step(self, report):
        countdown = Path("countdown.txt")
        if countdown.exists():
            left = int(countdown.read_text()) - 1
            countdown.write_text(str(left))
            if left == 0:
                countdown.unlink()
                os.kill(int(os.environ["COMMAND_PID"]), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)


class Kill(MonitorSpec):
    """Kills the command after as many steps as countdown.txt says."""

    def build(self, context):
        return Killer()


@hookimpl
def pipeline_components():
    return {"kill": Kill}
