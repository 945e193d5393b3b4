"""`pipeline resume`."""

from pipeline import tracking
from pipeline.cli.arguments import RUN_HELP, command_parser
from pipeline.config.overrides import quote_plain_text
from pipeline.machine import import_modules, launched_ranks
from pipeline.record.folder import RunFolder
from pipeline.record.locate import COMPARISON_FILE, SWEEP_FILE, find_folder


def main(argv: list[str]) -> int | None:
    parser = command_parser(
        "resume", "  pipeline resume latest\n  pipeline resume latest trainer.max_epochs=200"
    )
    parser.add_argument("folder", metavar="DIR", help=f"a sweep, a comparison, {RUN_HELP}")
    parser.add_argument("overrides", nargs="*", help="changed settings, such as a raised limit")
    arguments = parser.parse_args(argv)
    path = find_folder(arguments.folder)
    overrides = [quote_plain_text(text) for text in arguments.overrides]
    if (path / COMPARISON_FILE).is_file():
        from pipeline.compare.start import resume_comparison

        resume_comparison(path, overrides)
        return None
    if (path / SWEEP_FILE).is_file():
        from pipeline.sweep.start import resume_sweep

        return resume_sweep(path, overrides)
    folder = RunFolder(path)
    config = folder.read_config(overrides)  # A mistake shows before the slow imports.
    if launched_ranks()[0] == 0:
        tracking.warm_up(config.tracking)
    import_modules(["pipeline.run"])
    from pipeline import run

    run.resume(folder, overrides)
    return None
