"""`pipeline export`"""

from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.core.console import short_path, show_table
from pipeline.core.errors import UserError

EXAMPLES = """\
  pipeline export latest exporter=[onnx]
  pipeline export latest exporter=[mlflow] exporter.mlflow.register_as=churn
  pipeline export latest export_name=v2"""


def main(argv: list[str]) -> None:
    parser = command_parser("export", EXAMPLES)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument(
        "overrides", metavar="OVERRIDES", nargs="*", help="changes to exporter or export_name"
    )
    arguments = parser.parse_args(argv)

    from pipeline.run.saved.export import export_run
    from pipeline.store.locate import find_run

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
