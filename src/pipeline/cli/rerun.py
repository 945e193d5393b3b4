"""`pipeline rerun`"""

from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.console import warn

EXAMPLES = """\
  pipeline rerun latest
  pipeline rerun baseline optimizer.lr=0.01 tracking.run_name=faster
  pipeline rerun baseline -m seed=1,2,3"""


def main(argv: list[str]) -> int | None:
    parser = command_parser("rerun", EXAMPLES)
    parser.add_argument("run", metavar="RUN", help=f"{RUN_HELP}. A sweep stands for its winner")
    parser.add_argument("overrides", nargs="*", help="what to change, as for `pipeline train`")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep around the run")
    parser.add_argument("--cfg", choices=["job"], help="print the config and stop")
    arguments = parser.parse_intermixed_args(argv)

    from pipeline.api import run_composed
    from pipeline.cli import train
    from pipeline.config.compose import Composer
    from pipeline.config.overrides import override_key
    from pipeline.record.folder import RunFolder
    from pipeline.record.locate import find_run

    source = find_run(arguments.run)
    if flags := ["--multirun"] * arguments.multirun + ["--cfg=job"] * bool(arguments.cfg):
        return train.main([*flags, f"--config-dir={source.path}", *arguments.overrides])
    before = source.read_result().data_fingerprint
    composer = Composer(str(source.path))
    new = RunFolder(run_composed(composer, composer.compose(arguments.overrides)))
    changed = {override_key(text).partition(".")[0] for text in arguments.overrides}
    is_comparable = before and new.holds_run() and not changed & {"data", "model", "experiment"}
    if is_comparable and new.read_result().data_fingerprint != before:
        warn(f"the data has changed since {source} was trained, so the two are not comparable.")
    return None
