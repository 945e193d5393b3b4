"""`pipeline rerun`"""

import argparse
from contextlib import nullcontext

from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.core.console import warn
from pipeline.store.folder import RunFolder

EXAMPLES = """\
  pipeline rerun latest
  pipeline rerun baseline optimizer.lr=0.01 tracking.run_name=faster
  pipeline rerun baseline --stored-code
  pipeline rerun baseline -m seed=1,2,3"""


def main(argv: list[str]) -> int | None:
    parser = command_parser("rerun", EXAMPLES)
    parser.add_argument("run", metavar="RUN", help=f"{RUN_HELP}. A sweep stands for its winner")
    parser.add_argument("overrides", nargs="*", help="what to change, as for `pipeline train`")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep around the run")
    parser.add_argument(
        "--stored-code", action="store_true", help="train with the run's copy of the project's code"
    )
    parser.add_argument("--cfg", choices=["job"], help="print the config and stop")
    arguments = parser.parse_intermixed_args(argv)

    from pipeline.store.code import stored_code
    from pipeline.store.locate import find_run

    source = find_run(arguments.run)
    with stored_code(source) if arguments.stored_code else nullcontext():
        return _rerun(source, arguments)


def _rerun(source: RunFolder, arguments: argparse.Namespace) -> int | None:
    from pipeline.api.commands import run_composed
    from pipeline.cli import train
    from pipeline.core.config.compose import Composer
    from pipeline.core.config.overrides import for_hydra, override_key
    from pipeline.store.inputs import differing_input, splits_differ
    from pipeline.store.lineage import require_same_parent
    from pipeline.store.locate import run_folders
    from pipeline.store.result import differing_data
    from pipeline.sweep.start import run_sweep

    overrides = for_hydra(arguments.overrides)
    if arguments.cfg:
        return train.main(["--cfg=job", f"--config-dir={source.path}", *overrides])
    if not {"model", "model.init_from"} & set(map(override_key, overrides)):
        require_same_parent(source)
    composer = Composer(str(source.path))
    if arguments.multirun:
        path = run_sweep(composer, overrides)
    else:
        path = run_composed(composer, composer.compose(overrides))
    changed = {override_key(text).partition(".")[0] for text in overrides}
    runs = [source, *run_folders(path)]
    differing = differing_data(run.read_result() for run in runs)
    if differing_input(runs):
        differing.add("data")
    unasked = {key.partition(".")[0] for key in differing} - changed
    if unasked and not changed & {"data", "model", "experiment"}:
        warn(f"the data has changed since {source} was trained, so the scores are not comparable.")
    elif not changed & {"data", "experiment"} and splits_differ(runs):
        warn(
            f"{source} held out other rows, so the scores are not comparable. Copies of a row now "
            "share a split, and a warm start keeps its parent's."
        )
    return int(RunFolder(path).read_state().status != "finished")
