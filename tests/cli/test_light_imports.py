import subprocess
import sys

from repository import ROOT

PROGRAM = """
import contextlib, sys
from pipeline.cli import COMMANDS, main

for argv in [["--help"], ["plugins"], ["plugins", "optimizer=sgd"], ["train", "--cfg", "job"]]:
    assert main(argv) == 0, argv
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
for mistake in [["optimizer.lrr=1"], ["objective=test/loss"], ["-m", "optimizer.lr=1,-1"]]:
    assert main(["train", *mistake]) == 2, mistake
heavy = {"torch", "pytorch_lightning", "mlflow", "numba", "sklearn"} & set(sys.modules)
assert not heavy, heavy
"""


def test_help_listings_and_config_errors_import_nothing_heavy(project):
    (project / "plugins").symlink_to(ROOT / "plugins")  # They load beside the built-in ones.
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
