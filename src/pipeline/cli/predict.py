"""`pipeline predict`"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.core.console import say, terminal
from pipeline.core.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

EXAMPLES = """\
  pipeline predict latest new.csv -o predictions.csv --keep customer_id
  pipeline predict latest photos/ -o predictions.parquet"""


def main(argv: list[str]) -> None:
    parser = command_parser("predict", EXAMPLES)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument(
        "input",
        metavar="INPUT",
        nargs="?",
        help="a table, an .npy or .npz file, an image or a folder of them, or lines of text; "
        "without it, your Lightning project's predict_dataloader",
    )
    parser.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="a .csv, .tsv, .parquet or .jsonl file"
    )
    parser.add_argument(
        "--keep",
        metavar="COLUMN",
        action="append",
        default=[],
        help="copy this column of a table to the output; may be given several times",
    )
    arguments = parser.parse_intermixed_args(argv)
    source = None if arguments.input is None else Path(arguments.input).expanduser()
    output = Path(arguments.output).expanduser()

    from pipeline.run.saved.output import check_output, is_present, write_predictions
    from pipeline.store.inputs import require_not_read
    from pipeline.store.locate import find_run

    folder = find_run(arguments.run)
    check_output(output)
    require_not_read(output, [folder], [source] if source else [])
    if source and not is_present(source):
        raise UserError(f"There is no file '{source}'.")

    from rich import progress

    from pipeline.components.data.table.form import TableForm
    from pipeline.run.saved.predict import Predictor

    predictor = Predictor(folder)
    if source and isinstance(predictor.form, TableForm) and _is_part_of(output, source):
        raise UserError(
            f"-o: '{output}' would be a part of the table '{source}'. Name another place."
        )
    bar = progress.Progress(
        progress.BarColumn(),
        "{task.completed:,.0f} rows",
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=terminal(),
        transient=True,
        disable=not sys.stdout.isatty(),
    )
    total = None if bar.disable or not source else predictor.expected_rows(source)
    task = bar.add_task("", total=total)

    def counted() -> Iterator[pa.Table]:
        for table in predictor.tables(source, list(dict.fromkeys(arguments.keep))):
            yield table
            bar.advance(task, len(table))

    with bar:
        write_predictions(output, counted())
    rows = int(bar.tasks[0].completed)
    say(f"Wrote {rows:,} prediction{'s' * (rows != 1)} to {output}")


def _is_part_of(output: Path, table: Path) -> bool:
    is_inside = table.is_dir() and output.resolve().is_relative_to(table.resolve())
    return is_inside or output.absolute().match(str(table.absolute()))
