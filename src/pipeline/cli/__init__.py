"""The `pipeline` command.

Each subcommand is a function `NAME_command(argv)`. It parses its arguments before it imports
anything slow, so that `--help` and mistakes are answered at once.
"""

import argparse
import importlib
import signal
import sys
import traceback
from collections.abc import Sequence

from pipeline.core.errors import Interrupted, RunError, UserError, suggest
from pipeline.core.machine import importing, is_command, tune_process

COMMANDS = {
    "train": "Train, evaluate, export and track one run, or a sweep with -m",
    "resume": "Continue a run, a sweep or a comparison",
    "rerun": "Train a new run from a stored run's config",
    "fork": "Train a new run on from any step of another",
    "runs": "List, filter and sort runs, sweeps and comparisons",
    "diff": "Show what differs between two runs",
    "remove": "Delete runs, or only their checkpoints",
    "eval": "Score a run on its eval specs or on new ones",
    "predict": "Write a prediction for each row of a file",
    "export": "Write a run's model in further formats",
    "promote": "Register a run's model, and give it an alias if it beats the holder",
    "plugins": "List the plugins, or one plugin's options",
    "new": "Write a working plugin",
    "check": "Test a plugin against its contract",
    "compare": "Compare optimizers fairly",
    "workflow": "Run a workflow's stages, and reuse those that have not changed",
    "report": "Write one HTML page for a run, a sweep, a comparison or several runs",
    "ui": "Open MLflow's UI on this project's store",
    "sync": "Send MLflow what it missed",
    "completion": "Print the script for tab completion in bash or zsh",
}
_MODULES = {
    "training": ("train", "rerun", "fork", "resume", "compare"),
    "history": ("runs", "diff", "remove"),
    "saved": ("eval", "predict", "export", "promote"),
    "plugins": ("plugins", "new", "check"),
    "tracking": ("sync", "ui"),
    "report": ("report",),
    "completion": ("completion",),
    ".workflow.command": ("workflow",),  # Its stages are the other commands, so it lies above them.
}
RUN_HELP = "a run's folder, its name, its MLflow run ID, `latest` or models:/NAME@ALIAS"


def command_parser(command: str, examples: str = "") -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"pipeline {command}",
        description=f"{COMMANDS[command]}.",
        epilog=f"examples:\n{examples}" if examples else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    if argv is None:
        tune_process()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Interrupted as interruption:
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 1
    except Exception:  # This is the top of the process, so any other error ends here.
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
    for module, commands in _MODULES.items():
        if argv[0] in commands:
            with importing():
                home = importlib.import_module(f".{module}", __name__)
            if is_command() and (module == "training" or argv[0] in ("sync", "workflow")):
                from pipeline.store.tracking import fork_sender

                fork_sender()
            return getattr(home, f"{argv[0]}_command")(argv[1:]) or 0
    raise UserError(f"There is no command '{argv[0]}'. {suggest(argv[0], COMMANDS)}")
