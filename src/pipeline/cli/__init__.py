"""The `pipeline` command. Each subcommand is a module here with a `main(argv)`."""

import importlib
import sys
import traceback
from collections.abc import Sequence

from pipeline.core.errors import Interrupted, RunError, UserError, suggest
from pipeline.core.machine import tune_process

COMMANDS = {
    "train": "Train, evaluate, export and track one run, or a sweep with -m",
    "resume": "Continue a run, a sweep or a comparison",
    "rerun": "Train a new run from a stored run's config",
    "runs": "List, filter and sort runs, sweeps and comparisons",
    "diff": "Show what differs between two runs",
    "remove": "Delete runs, or only their checkpoints",
    "eval": "Score a run on its eval specs or on new ones",
    "predict": "Write a prediction for each row of a file",
    "export": "Write a run's model in further formats",
    "plugins": "List the plugins, or one plugin's options",
    "new": "Write a working plugin",
    "check": "Test a plugin against its contract",
    "compare": "Compare optimizers fairly",
    "report": "Write one HTML page for a run, a sweep, a comparison or several runs",
    "ui": "Open MLflow's UI on this project's store",
    "sync": "Send MLflow what it missed",
    "completion": "Print the script for tab completion in bash or zsh",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    if argv is None:
        tune_process()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interrupt:
        return (
            128 + (interrupt if isinstance(interrupt, Interrupted) else Interrupted()).signal_number
        )
    except BrokenPipeError:
        return 1
    except Exception:
        traceback.print_exc()
        return 1


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print("usage: pipeline COMMAND [ARGUMENTS]\n")
        print("\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()))
        print("\n`pipeline COMMAND --help` says more. Start with `pipeline train`.")
        return 0
    if argv[0] == "--version":
        from importlib.metadata import version

        print(f"experiment-pipeline {version('experiment-pipeline')}")
        return 0
    if argv[0] not in COMMANDS:
        raise UserError(f"There is no command '{argv[0]}'. {suggest(argv[0], COMMANDS)}")
    return importlib.import_module(f"pipeline.cli.{argv[0]}").main(argv[1:]) or 0
