"""`pipeline resume`."""

import argparse
from pathlib import Path

from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.core.config.overrides import quote_plain_text
from pipeline.core.errors import UserError
from pipeline.core.machine import import_modules, launched_ranks
from pipeline.store import tracking
from pipeline.store.folder import RunFolder
from pipeline.store.locate import COMPARISON_FILE, SWEEP_FILE, find_folder
from pipeline.store.trust import trusting

EXAMPLES = """\
  pipeline resume latest
  pipeline resume latest trainer.max_epochs=200
  pipeline resume latest --trust
  pipeline resume COMPARISON --seeds 10"""


def main(argv: list[str]) -> int | None:
    parser = command_parser("resume", EXAMPLES)
    parser.add_argument("folder", metavar="DIR", help=f"a sweep, a comparison, {RUN_HELP}")
    parser.add_argument("overrides", nargs="*", help="changed settings, such as a raised limit")
    parser.add_argument("--seeds", type=int, metavar="K", help="extend a comparison to K seeds")
    parser.add_argument("--trials", type=int, metavar="N", help="extend it to N trials on each")
    parser.add_argument(
        "--trust", action="store_true", help="load checkpoints that hold objects, which runs code"
    )
    parser.add_argument(
        "--changed-code",
        action="store_true",
        help="extend a sweep or a comparison although the code that its trials used has changed",
    )
    arguments = parser.parse_intermixed_args(argv)
    path = find_folder(arguments.folder)
    with trusting(path if arguments.trust else None):
        return _resume(path, arguments)


def _resume(path: Path, arguments: argparse.Namespace) -> int | None:
    overrides = [quote_plain_text(text) for text in arguments.overrides]
    if (path / COMPARISON_FILE).is_file():
        from pipeline.compare.start import resume_comparison

        resume_comparison(
            path,
            overrides,
            seeds=arguments.seeds,
            trials=arguments.trials,
            changed_code=arguments.changed_code,
        )
        return None
    if arguments.seeds is not None or arguments.trials is not None:
        raise UserError(f"--seeds and --trials extend a comparison, and {RunFolder(path)} is none.")
    if (path / SWEEP_FILE).is_file():
        from pipeline.sweep.start import resume_sweep

        return resume_sweep(path, overrides, changed_code=arguments.changed_code)
    folder = RunFolder(path)
    config = folder.read_config(overrides)  # A mistake shows before the slow imports.
    if launched_ranks()[0] == 0:
        tracking.warm_up(config.tracking)
    import_modules(["pipeline.run"])
    from pipeline import run

    run.resume(folder, overrides)
    return None
