"""The argument parser that each command starts from."""

import argparse

from pipeline.cli import COMMANDS

RUN_HELP = "a run's folder, its name, its MLflow run ID or `latest`"


def command_parser(command: str, examples: str = "") -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"pipeline {command}",
        description=f"{COMMANDS[command]}.",
        epilog=f"examples:\n{examples}" if examples else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
