"""The commands that look after stored runs: `runs`, `diff` and `remove`."""

import json
import shutil
import sys
from pathlib import Path

from pipeline.cli import RUN_HELP, command_parser
from pipeline.core.console import say, short_path, warn
from pipeline.core.errors import UserError
from pipeline.store.history.listing import (
    Condition,
    aligned,
    column_name,
    format_runs,
    list_runs,
    newest_runs,
    printable,
    require_column,
)
from pipeline.store.locate import (
    RUNS,
    find_folder,
    find_run,
    members_of,
    name_of,
    refuse_registered,
)

SCREENFUL = 30
RUNS_EXAMPLES = """\
  pipeline runs
  pipeline runs optimizer=sgd 'optimizer.lr<0.1' --sort objective
  pipeline runs status=failed 'age<2h'
  pipeline runs --trials tags.team=search --sort test/accuracy --reverse -n 5
  pipeline runs --in latest --csv > trials.csv"""


def runs_command(argv: list[str]) -> None:
    parser = command_parser("runs", RUNS_EXAMPLES)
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
    limit = arguments.limit
    if limit and limit < 0:
        raise UserError("--limit: give a number of rows, or 0 for all.")

    from pipeline.core.files import as_csv

    root = Path(arguments.root or RUNS).expanduser()
    if arguments.root and not root.is_dir():
        root = find_folder(arguments.root)
    is_terminal = sys.stdout.isatty()
    if limit is None and is_terminal and not (arguments.json or arguments.csv):
        limit = SCREENFUL
    if limit and not (arguments.filters or arguments.sort or arguments.reverse or arguments.show):
        rows, total = newest_runs(root, arguments.trials, limit)
    else:
        rows = list_runs(
            root, arguments.filters, arguments.sort, arguments.trials, arguments.reverse
        )
        total = len(rows)
    if arguments.json:
        say("[" + ",\n ".join(json.dumps(row, default=str) for row in rows[: limit or None]) + "]")
    elif arguments.csv:
        say(as_csv(rows[: limit or None]).removesuffix("\n"))
    elif not rows and arguments.filters:
        say("No run matches." + ("" if arguments.trials else " --trials also looks inside sweeps."))
    elif not rows:
        say(f"There is no run under {root}/ yet. Start one with `pipeline train`.")
    else:
        shown = rows[: limit or None]
        columns = [require_column(key, rows) for key in arguments.show]
        columns += [column_name(arguments.sort)] if arguments.sort else []
        columns += [key for key, *_ in map(Condition.parse, arguments.filters) if "/" in key]
        columns = [key for key in columns if key not in ("objective", "folder")]
        width = shutil.get_terminal_size().columns if is_terminal else None
        say("\n".join(format_runs(shown, columns, width)))
        if len(shown) < total:
            say(f"These are {len(shown)} of {total:,}. To see all, add -n 0.")
    for row in rows:
        if row["status"] == "damaged":
            warn(printable(f"{row['folder']} cannot be read: {row['error'][:200]}"))


def diff_command(argv: list[str]) -> None:
    parser = command_parser("diff", "  pipeline diff baseline latest")
    parser.add_argument("runs", nargs=2, metavar="RUN", help=RUN_HELP)
    arguments = parser.parse_args(argv)

    from pipeline.store.history.diff import format_diff

    say("\n".join(format_diff(*map(find_run, arguments.runs))))


REMOVE_EXAMPLES = """\
  pipeline remove latest
  pipeline remove first-try second-try --yes
  pipeline remove runs/2612* --checkpoints"""


def remove_command(argv: list[str]) -> int:
    parser = command_parser("remove", REMOVE_EXAMPLES)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help=f"a sweep, a comparison, a workflow, {RUN_HELP}")
    add("-y", "--yes", action="store_true", help="do not ask")
    add("--checkpoints", action="store_true", help="delete only the checkpoints")
    add("--keep-mlflow", action="store_true", help="leave the MLflow run as it is")
    arguments = parser.parse_intermixed_args(argv)

    from rich.filesize import decimal

    from pipeline.store.history.removal import Dependents, Removal
    from pipeline.store.workflow import shared_stages

    for name in arguments.runs:
        refuse_registered(name, "Delete it in MLflow. To delete its run, name the run's folder.")
    paths = dict.fromkeys(find_folder(name).resolve() for name in arguments.runs)
    inner = {member for path in paths for member in members_of(path)[1:]}
    outermost = [path for path in paths if path not in inner]
    # A run that was put inside another goes first, so that the outer folder can go too.
    outermost.sort(key=lambda path: -sum(parent in paths for parent in path.parents))
    shared = {} if arguments.checkpoints else shared_stages(outermost)
    for stage, user in shared.items():
        say(printable(f"It keeps {short_path(stage)}, which {short_path(user)} uses."))
    removals = [Removal(path, arguments.checkpoints, shared) for path in outermost]
    removals = [removal for removal in removals if removal.paths]
    if not removals:
        say("There is nothing else to delete." if shared else "There are no checkpoints to delete.")
        return 0

    sizes = [removal.size() for removal in removals]
    what = "these, and their MLflow runs" if not arguments.keep_mlflow else "these folders"
    say(f"This deletes {'the checkpoints of these' if arguments.checkpoints else what}:")
    table = []
    for removal, size in zip(removals, sizes, strict=True):
        folder, trials = removal.folder, sum(member.holds_run() for member in removal.members)
        content = f"{trials} trials" if folder.is_group else ""
        table.append([f"  {folder}", name_of(folder.path) or "", content, decimal(size)])
    say("\n".join(aligned(table)))
    removed = [] if arguments.checkpoints else [m for each in removals for m in each.members]
    dependents = Dependents(removed)
    frames = dependents.unused_frames()
    for frame in frames:
        sizes.append(frame.stat().st_size)
        say(printable(f"It deletes {short_path(frame)}, a DataFrame that no other run uses."))
    for path in (path for removal in removals for path in removal.kept if path not in paths):
        say(printable(f"It keeps {short_path(path)}, which the run did not write."))
    for child, parent in dependents.children() if removed else ():
        say(printable(f"{child} was started from {parent}. It stays, but cannot then be rerun."))
    for child, parent in dependents.forks() if removed else ():
        say(printable(f"{child} is a fork of {parent}. It stays, and needs nothing from it."))
    if arguments.checkpoints:
        say("A finished run can then not be trained on, and any other resumes from its start.")
    elif not arguments.keep_mlflow:
        for copy in (removal.folder for removal in removals if removal.folder.is_copy()):
            say(printable(f"{copy} is a copy, so the original's MLflow run stays."))
    if not (arguments.yes or _confirm(f"Delete {decimal(sum(sizes))}? [y/N] ")):
        say("Nothing was deleted.")
        return 1
    for removal in removals:
        removal.carry_out(in_mlflow=not arguments.keep_mlflow)
    dependents.delete_frames(frames)
    say(f"Deleted {decimal(sum(sizes))}.")
    return 0


def _confirm(question: str) -> bool:
    try:
        return input(question).strip().lower() in ("y", "yes")
    except (EOFError, OSError):
        say("")
        raise UserError("There is nobody to ask, so nothing was deleted. Add --yes.") from None
