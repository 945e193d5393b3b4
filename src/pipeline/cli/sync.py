"""`pipeline sync`"""

import shlex
from collections import Counter
from pathlib import Path

from pipeline.cli.arguments import command_parser
from pipeline.core.console import say, short_path
from pipeline.core.errors import RunError, UserError

EXAMPLES = """\
  pipeline sync
  pipeline sync latest
  pipeline sync --uri https://user:password@mlflow.example.com
  pipeline sync latest --move --uri https://mlflow.example.com"""


def main(argv: list[str]) -> None:
    parser = command_parser("sync", EXAMPLES)
    parser.add_argument("dir", nargs="?", default="runs", help="a run, or a folder of them")
    parser.add_argument("--uri", help="the runs' store, with credentials (or MLFLOW_TRACKING_URI)")
    parser.add_argument("--move", action="store_true", help="make --uri their store from now on")
    arguments = parser.parse_args(argv)

    from pipeline.store.locate import find_folder
    from pipeline.store.tracking.mirroring import sync

    path = Path(arguments.dir).expanduser()
    if not path.is_dir():
        path = find_folder("latest" if arguments.dir == "runs" else arguments.dir)
    report = sync(path, arguments.uri, move=arguments.move, check=True, long_timeout=True)
    if not (report.sent or report.up_to_date or report.live or report.errors):
        raise UserError(f"There is no run in {path}. Give a run folder, or a folder of them.")
    for folder in (shlex.quote(short_path(killed)) for killed in report.killed):
        say(f"The process of {folder} was killed. To go on: pipeline resume {folder}")
    counts = {"sent": report.sent, "up to date": report.up_to_date, "still running": report.live}
    if summary := ", ".join(f"{len(runs)} {label}" for label, runs in counts.items() if runs):
        say(f"Runs: {summary}.")
    if report.errors:
        causes = Counter(report.errors.values())
        lines = [f"  {cause} ({count} of them)" for cause, count in causes.items()]
        advice = (
            "Nothing is lost. Sync again later, give the store's credentials with --uri URI, or "
            "use another store with --move --uri URI."
        )
        raise RunError("\n".join([f"{len(report.errors)} not sent:", *lines, advice]))
