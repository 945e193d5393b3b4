"""`pipeline report`."""

from pathlib import Path

from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.console import say, short_path
from pipeline.errors import UserError
from pipeline.record.folder import RunFolder
from pipeline.record.locate import COMPARISON_FILE, SWEEP_FILE, find_folder
from pipeline.report.page import REPORT_FILE, Page, write_page


def main(argv: list[str]) -> None:
    parser = command_parser("report", "  pipeline report latest\n  pipeline report DIR -o lr.html")
    parser.add_argument("folder", metavar="DIR", help=f"a sweep, a comparison, {RUN_HELP}")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help=f"default: DIR/{REPORT_FILE}"
    )
    arguments = parser.parse_args(argv)
    path = find_folder(arguments.folder)
    file = (arguments.output or path / REPORT_FILE).expanduser()
    if file.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"-o: '{file}' does not end in .html. Name a file such as report.html.")
    write_page(_page(path), file)
    say(short_path(file))


def _page(path: Path) -> Page:
    if (path / COMPARISON_FILE).is_file():
        from pipeline.compare.page import comparison_page
        from pipeline.compare.record import read_comparison

        return comparison_page(path, read_comparison(path))
    if (path / SWEEP_FILE).is_file():
        from pipeline.report.sweep import sweep_page

        return sweep_page(path)
    from pipeline.report.run import run_page

    return run_page(RunFolder(path))
