"""The commands that train: `train`, `rerun`, `fork`, `resume` and `compare`."""

import argparse
from contextlib import nullcontext, suppress
from pathlib import Path

import hydra
from hydra.types import RunMode
from omegaconf import OmegaConf

from pipeline.cli import COMMANDS, RUN_HELP, command_parser
from pipeline.core.compat.hydra import as_current
from pipeline.core.config.choices import PRIMARY_CONFIG
from pipeline.core.config.compose import Composer, resolve
from pipeline.core.config.overrides import for_hydra, override_key, quote_plain_text
from pipeline.core.config.validate import Incomplete
from pipeline.core.console import say, warn
from pipeline.core.errors import UserError
from pipeline.core.machine import import_modules, launched_ranks
from pipeline.core.plugin.registry import KINDS
from pipeline.store.folder import RunFolder
from pipeline.store.locate import COMPARISON_FILE, SWEEP_FILE, find_resumable, find_run, run_folders
from pipeline.store.trust import trusting

TRUST_HELP = "load checkpoints that hold objects, which runs code"
TRAIN_EXAMPLES = """\
examples:
  pipeline train optimizer=sgd optimizer.lr=0.05
  pipeline train data=table data.path=adult.csv data.target=income
  pipeline train +monitor=tensorboard ~monitor.early_stopping
  pipeline train -m optimizer=sgd,adamw seed=0,1,2

flags:
  -m, --multirun      sweep over the overrides that have several values
  --cfg job           print the config and stop; --resolve fills in interpolations
  --config-dir DIR    look for presets in DIR before conf/
  --config-name NAME  lay NAME.yaml over the defaults, in place of config.yaml
  --hydra-help        Hydra's other flags

`pipeline plugins KIND=NAME` lists a component's options."""


def train_command(argv: list[str]) -> int | None:
    parser = _train_parser()
    arguments = parser.parse_intermixed_args(argv)
    composer = Composer(arguments.config_dir or arguments.config_path, arguments.config_name)
    overrides = for_hydra(composer.in_our_keys(arguments.overrides))
    if arguments.help:
        _show_help(composer)
    elif arguments.cfg:
        _show_config(composer, arguments, overrides)
    elif arguments.info or arguments.hydra_help or arguments.shell_completion:
        _show_hydra(composer, parser, arguments, overrides)
    elif arguments.multirun or _asks_for_sweep(overrides):
        return _sweep(composer, overrides)
    else:
        composed = composer.compose(overrides)
        if composed.hydra.mode is RunMode.MULTIRUN:
            return _sweep(composer, overrides)
        from pipeline.api.commands import run_composed

        run_composed(composer, composed)
    return None


def _train_parser() -> argparse.ArgumentParser:
    """Declares Hydra's flags again, since its own parser is private and fails on Python 3.14."""
    parser = argparse.ArgumentParser("pipeline train", add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="KEY=VALUE")
    add("--version", action="version", version=f"Hydra {hydra.__version__}")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="Print the config and stop")
    add("--package", "-p", help="With --cfg: print only this part")
    add("--config-dir", "-cd", help="Look for configs here before conf/")
    add("--config-path", "-cp", help="The same as --config-dir")
    add("--config-name", "-cn", help="The config to lay over the defaults")
    add("--experimental-rerun", help=argparse.SUPPRESS)
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("--info", "-i", const="all", nargs="?", choices=topics, help="Print what Hydra knows")
    add("--help", "-h", action="store_true", help="The command's help")
    add("--hydra-help", action="store_true", help="This text")
    add("--resolve", action="store_true", help="With --cfg: fill in interpolations")
    add("--run", "-r", action="store_true", help="Train one run")
    add("--multirun", "-m", action="store_true", help="Sweep")
    add("--shell-completion", "-sc", action="store_true", help="Hydra's tab completion")
    return parser


def _asks_for_sweep(overrides: list[str]) -> bool:
    return any(text.lstrip("+").upper() == "HYDRA.MODE=MULTIRUN" for text in overrides)


def _sweep(composer: Composer, overrides: list[str]) -> int:
    from pipeline.sweep.start import multirun

    return multirun(composer, overrides)


def _show_help(composer: Composer) -> None:
    say(f"usage: pipeline train [FLAGS] [OVERRIDES]\n\n{COMMANDS['train']}.\n\ngroups:")
    for group in [*KINDS, "experiment"]:
        choices = composer.loader.get_group_options(group)
        if choices:
            say(f"  {group:<11}{', '.join(choices)}")
    say(f"\n{TRAIN_EXAMPLES}")


def _show_config(composer: Composer, arguments: argparse.Namespace, overrides: list[str]) -> None:
    composed = composer.compose(overrides)
    with suppress(Incomplete):  # Showing which values are still to be given is one use of --cfg.
        resolve(composed)
    package = "" if arguments.package == "_global_" else arguments.package or ""
    with composer.explained(overrides), as_current(composed):
        keys = [k for k in composed if arguments.cfg in ("all", "hydra" if k == "hydra" else "job")]
        shown = OmegaConf.masked_copy(composed, list(map(str, keys)))
        if package:
            shown = OmegaConf.select(shown, package)
        if shown is None:
            raise UserError(f"--package: the config has no '{package}'.")
        if not OmegaConf.is_config(shown):
            say(str(shown))
            return
        if package:
            say(f"# @package {package}")
        say(OmegaConf.to_yaml(shown, resolve=arguments.resolve).rstrip())


def _show_hydra(
    composer: Composer,
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    overrides: list[str],
) -> None:
    with composer.explained(overrides):
        if arguments.info:
            composer.hydra.show_info(arguments.info, PRIMARY_CONFIG, overrides)
        elif arguments.hydra_help:
            composer.hydra.hydra_help(PRIMARY_CONFIG, parser, arguments)
        else:
            composer.hydra.shell_completion(PRIMARY_CONFIG, overrides)


RERUN_EXAMPLES = """\
  pipeline rerun latest
  pipeline rerun baseline optimizer.lr=0.01 tracking.run_name=faster
  pipeline rerun baseline --stored-code
  pipeline rerun baseline -m seed=1,2,3"""


def rerun_command(argv: list[str]) -> int | None:
    parser = command_parser("rerun", RERUN_EXAMPLES)
    parser.add_argument("run", metavar="RUN", help=f"{RUN_HELP}. A sweep stands for its winner")
    parser.add_argument("overrides", nargs="*", help="what to change, as for `pipeline train`")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep around the run")
    parser.add_argument(
        "--stored-code", action="store_true", help="train with the run's copy of the project's code"
    )
    parser.add_argument("--cfg", choices=["job"], help="print the config and stop")
    arguments = parser.parse_intermixed_args(argv)

    from pipeline.store.code import stored_code

    source = find_run(arguments.run)
    with stored_code(source) if arguments.stored_code else nullcontext():
        return _rerun(source, arguments)


def _rerun(source: RunFolder, arguments: argparse.Namespace) -> int | None:
    from pipeline.api.commands import run_composed
    from pipeline.api.forks import run_fork
    from pipeline.store.lineage import require_same_parent
    from pipeline.sweep.start import run_sweep

    overrides = for_hydra(arguments.overrides)
    if arguments.cfg:
        return train_command(["--cfg=job", f"--config-dir={source.path}", *overrides])
    fork = source.read_result().fork
    if fork and fork.step:  # Its config alone would not lead to the state that it began in.
        path = run_fork(source, fork, overrides, arguments.multirun, changed_code=True)
        return int(RunFolder(path).read_state().status != "finished")
    if not {"model", "model.init_from"} & set(map(override_key, overrides)):
        require_same_parent(source)
    composer = Composer(str(source.path))
    if arguments.multirun:
        path = run_sweep(composer, overrides)
    else:
        path = run_composed(composer, composer.compose(overrides))
    _warn_if_not_comparable(source, path, overrides)
    return int(RunFolder(path).read_state().status != "finished")


def _warn_if_not_comparable(source: RunFolder, path: Path, overrides: list[str]) -> None:
    from pipeline.store.inputs import differing_input, splits_differ
    from pipeline.store.result import differing_data

    changed = {override_key(text).partition(".")[0] for text in overrides}
    runs = [source, *run_folders(path)]
    differing = differing_data(run.read_result() for run in runs)
    if differing_input(runs):
        differing.add("data")
    unasked = {key.partition(".")[0] for key in differing} - changed
    if unasked and not changed & {"data", "model", "experiment"}:
        warn(f"the data has changed since {source} was trained, so the scores are not comparable.")
    elif not changed & {"data", "experiment"} and splits_differ(runs):
        warn(
            f"{source} held out other rows, so the scores are not comparable. Copies of a row now "
            "share a split, and a warm start keeps its parent's."
        )


FORK_EXAMPLES = """\
  pipeline fork latest --at 800 optimizer.lr=0.0003
  pipeline fork baseline --at 800 scheduler=wsd trainer.max_steps=1000
  pipeline fork baseline --at 800 -m optimizer=adamw,muon"""


def fork_command(argv: list[str]) -> int:
    parser = command_parser("fork", FORK_EXAMPLES)
    add = parser.add_argument
    add("run", metavar="RUN", help=f"{RUN_HELP}. A sweep stands for its winner")
    add("overrides", nargs="*", help="what to change from that step on, as for `pipeline train`")
    add("--at", type=int, required=True, metavar="STEP", help="the updates to take over")
    add("-m", "--multirun", action="store_true", help="sweep over forks of that step")
    add("--trust", action="store_true", help=TRUST_HELP)
    code = parser.add_mutually_exclusive_group().add_argument
    code("--stored-code", action="store_true", help="train with the run's copy of the code")
    code("--changed-code", action="store_true", help="train with code that has changed since")
    arguments = parser.parse_intermixed_args(argv)

    from pipeline.api.forks import start_fork

    overrides = for_hydra(arguments.overrides)
    path = start_fork(
        find_run(arguments.run),
        arguments.at,
        overrides,
        is_sweep=arguments.multirun or _asks_for_sweep(overrides),
        trust=arguments.trust,
        changed_code=arguments.changed_code,
        stored_code=arguments.stored_code,
    )
    return int(RunFolder(path).read_state().status != "finished")


RESUME_EXAMPLES = """\
  pipeline resume latest
  pipeline resume latest trainer.max_epochs=200
  pipeline resume latest --trust
  pipeline resume COMPARISON --seeds 10"""


def resume_command(argv: list[str]) -> int | None:
    parser = command_parser("resume", RESUME_EXAMPLES)
    parser.add_argument("folder", metavar="DIR", help=f"a sweep, a comparison, {RUN_HELP}")
    parser.add_argument("overrides", nargs="*", help="changed settings, such as a raised limit")
    parser.add_argument("--seeds", type=int, metavar="K", help="extend a comparison to K seeds")
    parser.add_argument("--trials", type=int, metavar="N", help="extend it to N trials on each")
    parser.add_argument("--trust", action="store_true", help=TRUST_HELP)
    parser.add_argument(
        "--changed-code",
        action="store_true",
        help="extend a sweep or a comparison although the code that its trials used has changed",
    )
    arguments = parser.parse_intermixed_args(argv)
    path = find_resumable(arguments.folder)
    with trusting(path if arguments.trust else None):
        return _resume(path, arguments)


def _resume(path: Path, arguments: argparse.Namespace) -> int | None:
    overrides = [quote_plain_text(text) for text in arguments.overrides]
    if (path / COMPARISON_FILE).is_file():
        from pipeline.compare.start import resume_comparison

        resume_comparison(
            path,
            overrides,
            seeds=arguments.seeds,
            trials=arguments.trials,
            changed_code=arguments.changed_code,
        )
        return None
    if arguments.seeds is not None or arguments.trials is not None:
        raise UserError(f"--seeds and --trials extend a comparison, and {RunFolder(path)} is none.")
    if (path / SWEEP_FILE).is_file():
        from pipeline.sweep.start import resume_sweep

        return resume_sweep(path, overrides, changed_code=arguments.changed_code)
    from pipeline.store import tracking

    folder = RunFolder(path)
    config = folder.read_config(overrides)  # A mistake shows before the slow imports.
    if launched_ranks()[0] == 0:
        tracking.warm_up(config.tracking)
    import_modules(["pipeline.run"])
    from pipeline import run

    run.resume(folder, overrides)
    return None


COMPARE_EXAMPLES = """\
  pipeline compare adamw sgd
  pipeline compare adamw mine --suite quick
  pipeline compare adamw mine torch.optim.RMSprop experiment=text trainer.max_steps=500,2000
  pipeline compare adamw sgd 'sgd.lr=tag(log,interval(0.01,3))' sgd.momentum=0.8,0.9,0.95
  pipeline compare sgd plain:sgd plain.momentum=0

Each optimizer takes trials x seeds runs on each experiment, and 7 or more to find its rate."""


def compare_command(argv: list[str]) -> None:
    from pipeline.compare.command_line import parse_arguments

    parser = command_parser("compare", COMPARE_EXAMPLES)
    parser.usage = (
        "%(prog)s OPTIMIZER... [OVERRIDES] [--suite NAME] [--trials N] [--seeds K] [-o DIR]"
    )
    request, path = parse_arguments(parser, argv)
    from pipeline.compare.start import start_comparison

    start_comparison(request, path)
