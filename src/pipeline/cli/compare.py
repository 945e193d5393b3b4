"""`pipeline compare`."""

from pipeline.cli.arguments import command_parser
from pipeline.compare.command_line import parse_arguments

EXAMPLES = """\
  pipeline compare adamw sgd
  pipeline compare adamw mine --suite quick
  pipeline compare adamw mine torch.optim.RMSprop experiment=text trainer.max_steps=500,2000
  pipeline compare adamw sgd 'sgd.lr=tag(log,interval(0.01,3))' sgd.momentum=0.8,0.9,0.95
  pipeline compare sgd plain:sgd plain.momentum=0

Each optimizer takes trials x seeds runs on each experiment, and 7 or more to find its rate."""


def main(argv: list[str]) -> None:
    parser = command_parser("compare", EXAMPLES)
    parser.usage = (
        "%(prog)s OPTIMIZER... [OVERRIDES] [--suite NAME] [--trials N] [--seeds K] [-o DIR]"
    )
    request, path = parse_arguments(parser, argv)
    from pipeline.compare.start import start_comparison

    start_comparison(request, path)
