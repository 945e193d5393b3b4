"""`pipeline eval`"""

from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.core.console import say, short_path, show_metrics

EXAMPLES = """\
  pipeline eval latest
  pipeline eval latest +eval.march.path=march.csv
  pipeline eval latest eval=[test] eval.test.metrics=[f1,auroc]"""


def main(argv: list[str]) -> None:
    parser = command_parser("eval", EXAMPLES)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("overrides", metavar="OVERRIDES", nargs="*", help="changes to eval or data")
    arguments = parser.parse_args(argv)

    from pipeline.run.saved.evaluate import evaluate_run, keep_scores
    from pipeline.store.locate import find_run

    folder = find_run(arguments.run)
    scores = evaluate_run(folder, arguments.overrides)
    show_metrics(scores)
    if path := keep_scores(folder, scores, arguments.overrides):
        say(f"Added to {short_path(path)}")
