"""The commands that use a trained model: `eval`, `predict`, `export` and `promote`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cli import RUN_HELP, command_parser
from pipeline.core.console import say, short_path, show_table, terminal
from pipeline.core.errors import UserError
from pipeline.store.locate import find_run

if TYPE_CHECKING:
    import pyarrow as pa

EVAL_EXAMPLES = """\
  pipeline eval latest
  pipeline eval latest +eval.march.path=march.csv
  pipeline eval latest eval=[test] eval.test.metrics=[f1,auroc]"""


def _add_accelerator(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accelerator",
        choices=["auto", "cpu", "gpu"],
        help="where the model runs; by default on a GPU, if the run's trainer would take one",
    )


def eval_parser() -> argparse.ArgumentParser:
    parser = command_parser("eval", EVAL_EXAMPLES)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("overrides", metavar="OVERRIDES", nargs="*", help="changes to eval or data")
    _add_accelerator(parser)
    return parser


def eval_command(argv: list[str]) -> None:
    arguments = eval_parser().parse_intermixed_args(argv)

    from pipeline.run.saved.evaluate import evaluate_run

    evaluate_run(arguments.run, arguments.overrides, arguments.accelerator)


PREDICT_EXAMPLES = """\
  pipeline predict latest new.csv -o predictions.csv --keep customer_id
  pipeline predict latest photos/ -o predictions.parquet"""


def predict_parser() -> argparse.ArgumentParser:
    parser = command_parser("predict", PREDICT_EXAMPLES)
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
    _add_accelerator(parser)
    return parser


def predict_command(argv: list[str]) -> None:
    arguments = predict_parser().parse_intermixed_args(argv)
    source = None if arguments.input is None else Path(arguments.input).expanduser()
    output = Path(arguments.output).expanduser()

    from pipeline.run.saved.output import check_output, is_present, write_predictions
    from pipeline.store.inputs import require_not_read

    folder = find_run(arguments.run)
    check_output(output)
    require_not_read(output, [folder], [source] if source else [])
    if source and not is_present(source):
        raise UserError(f"There is no file '{source}'.")

    from rich import progress

    from pipeline.components.data.table.form import TableForm
    from pipeline.run.saved.predict import Predictor

    predictor = Predictor(folder, arguments.accelerator)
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


EXPORT_EXAMPLES = """\
  pipeline export latest exporter=[onnx]
  pipeline export latest exporter=[mlflow] exporter.mlflow.register_as=churn
  pipeline export latest export_name=v2"""


def export_parser() -> argparse.ArgumentParser:
    parser = command_parser("export", EXPORT_EXAMPLES)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument(
        "overrides", metavar="OVERRIDES", nargs="*", help="changes to exporter or export_name"
    )
    return parser


def export_command(argv: list[str]) -> None:
    arguments = export_parser().parse_args(argv)

    from pipeline.run.saved.export import export_run

    folder = find_run(arguments.run)
    written = export_run(folder, arguments.overrides)
    if not written:
        raise UserError(f"{folder} has no exporter. Choose some, as in exporter=[onnx,mlflow].")
    rows = [
        (name, exporter, short_path(folder.path / path))
        for name, paths in written.items()
        for exporter, path in paths.items()
    ]
    show_table(("export", "format", "path"), rows)


PROMOTE_EXAMPLES = """\
  pipeline promote latest churn@champion
  pipeline promote latest churn@champion --data april.csv --metric auroc
  pipeline promote models:/churn/3 churn@champion --force"""


def promote_parser() -> argparse.ArgumentParser:
    parser = command_parser("promote", PROMOTE_EXAMPLES)
    add = parser.add_argument
    add("run", metavar="RUN", help=f"{RUN_HELP}. A sweep stands for its winner")
    add("target", metavar="NAME@ALIAS", help="the registered model, and the alias to move")
    add("--data", metavar="FILE", help="labelled rows to compare on; default: the run's test rows")
    add("--metric", metavar="NAME", help="what to compare; default: the run's objective")
    add("--force", action="store_true", help="move the alias even if the run is not the better")
    return parser


def promote_command(argv: list[str]) -> None:
    arguments = promote_parser().parse_args(argv)

    from pipeline.store.tracking.registry import parse_target

    parse_target(arguments.target)  # A mistake shows before the slow imports.

    from pipeline.run.promotion import promote

    options = {name: getattr(arguments, name) for name in ("force", "data", "metric")}
    say(str(promote(arguments.run, arguments.target, **options)))
