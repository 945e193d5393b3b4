"""`pipeline remove`"""

from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.core.console import say, short_path
from pipeline.core.errors import UserError

EXAMPLES = """\
  pipeline remove latest
  pipeline remove first-try second-try --yes
  pipeline remove runs/2612* --checkpoints"""


def main(argv: list[str]) -> int:
    parser = command_parser("remove", EXAMPLES)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help=f"a sweep, a comparison, {RUN_HELP}")
    add("-y", "--yes", action="store_true", help="do not ask")
    add("--checkpoints", action="store_true", help="delete only the checkpoints")
    add("--keep-mlflow", action="store_true", help="leave the MLflow run as it is")
    arguments = parser.parse_intermixed_args(argv)

    from rich.filesize import decimal

    from pipeline.store.history.listing import aligned, printable
    from pipeline.store.history.removal import Dependents, Removal
    from pipeline.store.locate import find_folder, members_of, name_of

    paths = dict.fromkeys(find_folder(name).resolve() for name in arguments.runs)
    inner = {member for path in paths for member in members_of(path)[1:]}
    outermost = [path for path in paths if path not in inner]
    # A run that was put inside another goes first, so that the outer folder can go too.
    outermost.sort(key=lambda path: -sum(parent in paths for parent in path.parents))
    removals = [Removal(path, arguments.checkpoints) for path in outermost]
    if not (removals := [removal for removal in removals if removal.paths]):
        say("There are no checkpoints to delete.")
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
