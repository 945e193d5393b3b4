"""`pipeline runs`"""

import json
import shutil
import sys
from pathlib import Path

from pipeline.cli.arguments import command_parser
from pipeline.core.console import say, warn
from pipeline.core.errors import UserError

SCREENFUL = 30
EXAMPLES = """\
  pipeline runs
  pipeline runs optimizer=sgd 'optimizer.lr<0.1' --sort objective
  pipeline runs status=failed 'age<2h'
  pipeline runs --trials tags.team=search --sort test/accuracy --reverse -n 5
  pipeline runs --in latest --csv > trials.csv"""


def main(argv: list[str]) -> None:
    parser = command_parser("runs", EXAMPLES)
    add = parser.add_argument
    add("filters", nargs="*", metavar="FILTER", help="KEY=VALUE, or with !=, <, <=, > or >=")
    add("--sort", metavar="KEY", help="smallest first, and for `objective` the best; default: age")
    add("--reverse", action="store_true", help="turn the order round")
    add("--show", metavar="KEY", action="append", default=[], help="add a column")
    add("--trials", action="store_true", help="list the trials in place of their sweeps")
    add("--in", dest="root", metavar="DIR", help="a folder of runs, a sweep or a comparison")
    add("-n", "--limit", type=int, metavar="N", help=f"0: all. Default: {SCREENFUL} on a terminal")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="write every column as JSON")
    formats.add_argument("--csv", action="store_true", help="write every column as CSV")
    arguments = parser.parse_intermixed_args(argv)
    if (limit := arguments.limit) and limit < 0:
        raise UserError("--limit: give a number of rows, or 0 for all.")

    from pipeline.core.spreadsheet import as_csv
    from pipeline.store.history.listing import (
        Condition,
        column_name,
        format_runs,
        list_runs,
        printable,
        require_column,
    )
    from pipeline.store.locate import RUNS, find_folder

    root = Path(arguments.root or RUNS).expanduser()
    if arguments.root and not root.is_dir():
        root = find_folder(arguments.root)
    rows = list_runs(root, arguments.filters, arguments.sort, arguments.trials, arguments.reverse)
    if arguments.json:
        say("[" + ",\n ".join(json.dumps(row, default=str) for row in rows[: limit or None]) + "]")
    elif arguments.csv:
        say(as_csv(rows[: limit or None]).removesuffix("\n"))
    elif not rows and arguments.filters:
        say("No run matches." + ("" if arguments.trials else " --trials also looks inside sweeps."))
    elif not rows:
        say(f"There is no run under {root}/ yet. Start one with `pipeline train`.")
    else:
        is_terminal = sys.stdout.isatty()
        shown = rows[: SCREENFUL if limit is None and is_terminal else limit or None]
        columns = [require_column(key, rows) for key in arguments.show]
        columns += [column_name(arguments.sort)] if arguments.sort else []
        columns += [key for key, *_ in map(Condition.parse, arguments.filters) if "/" in key]
        columns = [key for key in columns if key not in ("objective", "folder")]
        width = shutil.get_terminal_size().columns if is_terminal else None
        say("\n".join(format_runs(shown, columns, width)))
        if len(shown) < len(rows):
            say(f"These are {len(shown)} of {len(rows):,}. To see all, add -n 0.")
    for row in rows:
        if row["status"] == "damaged":
            warn(printable(f"{row['folder']} cannot be read: {row['error'][:200]}"))
