"""`pipeline report`, which writes one HTML page."""

from pathlib import Path

from pipeline.cli import RUN_HELP, command_parser
from pipeline.core.console import say, short_path
from pipeline.core.errors import UserError
from pipeline.report.page import REPORT_FILE, Page, write_page
from pipeline.store.folder import COMPARISON_FILE, SWEEP_FILE, WORKFLOW_FILE, RunFolder
from pipeline.store.inputs import require_not_read
from pipeline.store.locate import RUNS, find_folder, find_run, members_of

SIDE_BY_SIDE_FILE = RUNS / "side-by-side.html"
MAX_RUNS = 50
EXAMPLES = """\
  pipeline report latest
  pipeline report DIR -o lr.html
  pipeline report wide narrow latest"""


def report_command(argv: list[str]) -> None:
    parser = command_parser("report", EXAMPLES)
    parser.add_argument(
        "folders",
        metavar="DIR",
        nargs="+",
        help=f"a sweep, a comparison, a workflow, {RUN_HELP}. Several runs are put side by side, "
        "and a sweep then stands for its winner",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        help=f"default: DIR/{REPORT_FILE}, or {SIDE_BY_SIDE_FILE}",
    )
    arguments = parser.parse_intermixed_args(argv)
    file = arguments.output and arguments.output.expanduser()
    if file and file.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"-o: '{file}' does not end in .html. Name a file such as report.html.")
    if len(arguments.folders) > MAX_RUNS:
        raise UserError(f"Name up to {MAX_RUNS} runs. `pipeline runs` lists any number.")
    paths = list(dict.fromkeys(find_folder(name).resolve() for name in arguments.folders))
    if file:
        runs = [RunFolder(member) for path in paths for member in members_of(path)]
        require_not_read(file, [run for run in runs if run.holds_run()])
    if paths[1:]:
        file = file or SIDE_BY_SIDE_FILE
        write_page(_side_by_side(paths), file)
    elif file:
        write_page(_page(paths[0]), file)
    else:
        _write_own_report(paths[0])
    say(short_path(file or paths[0] / REPORT_FILE))


def _write_own_report(path: Path) -> None:
    """Writes the report as one of the folder's own files. A file named with -o is the user's."""
    with RunFolder(path).inventory.recording():
        if (path / COMPARISON_FILE).is_file():
            from pipeline.compare.record import read_comparison
            from pipeline.compare.report import write_report

            write_report(path, read_comparison(path))
        else:
            write_page(_page(path), path / REPORT_FILE)


def _side_by_side(paths: list[Path]) -> Page:
    from pipeline.report.run import side_by_side_page

    for path in paths:
        if (path / COMPARISON_FILE).is_file():
            raise UserError(
                f"{RunFolder(path)} is a comparison. Report on it alone, or name runs within it."
            )
    return side_by_side_page([find_run(path) for path in paths])


def _page(path: Path) -> Page:
    if (path / COMPARISON_FILE).is_file():
        from pipeline.compare.record import read_comparison
        from pipeline.compare.report import comparison_page

        return comparison_page(path, read_comparison(path))
    if (path / WORKFLOW_FILE).is_file():
        from pipeline.report.workflow import workflow_page
        from pipeline.store.workflow import read_workflow

        return workflow_page(path, read_workflow(path))
    if (path / SWEEP_FILE).is_file():
        from pipeline.report.sweep import sweep_page

        return sweep_page(path)
    from pipeline.report.run import run_page

    return run_page(RunFolder(path))
