"""`pipeline train`: a Hydra app, with Hydra's own flags."""

import argparse
from contextlib import suppress

from hydra._internal.utils import get_args_parser
from hydra.types import RunMode

from pipeline.cli import COMMANDS
from pipeline.config.compose import Composer
from pipeline.config.overrides import for_hydra
from pipeline.config.store import PRIMARY_CONFIG
from pipeline.config.validate import Incomplete
from pipeline.console import say
from pipeline.plugin.registry import KINDS

EXAMPLES = """\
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


def main(argv: list[str]) -> int | None:
    parser = get_args_parser()
    parser.prog = "pipeline train"
    arguments = parser.parse_intermixed_args(argv)
    composer = Composer(arguments.config_dir or arguments.config_path, arguments.config_name)
    overrides = for_hydra(arguments.overrides)
    if arguments.help:
        _show_help(composer)
    elif arguments.cfg or arguments.info or arguments.hydra_help or arguments.shell_completion:
        _show(composer, parser, arguments, overrides)
    elif arguments.multirun or _asks_for_sweep(overrides):
        return _sweep(composer, overrides)
    else:
        composed = composer.compose(overrides)
        if composed.hydra.mode is RunMode.MULTIRUN:
            return _sweep(composer, overrides)
        from pipeline.api import run_composed

        run_composed(composer, composed)
    return None


def _asks_for_sweep(overrides: list[str]) -> bool:
    return any(text.lstrip("+").upper() == "HYDRA.MODE=MULTIRUN" for text in overrides)


def _sweep(composer: Composer, overrides: list[str]) -> int:
    from pipeline.sweep.start import multirun

    return multirun(composer, overrides)


def _show_help(composer: Composer) -> None:
    say(f"usage: pipeline train [FLAGS] [OVERRIDES]\n\n{COMMANDS['train']}.\n\ngroups:")
    for group in [*KINDS, "experiment"]:
        if choices := composer.hydra.config_loader.get_group_options(group):
            say(f"  {group:<11}{', '.join(choices)}")
    say(f"\n{EXAMPLES}")


def _show(
    composer: Composer,
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    overrides: list[str],
) -> None:
    hydra = composer.hydra
    if arguments.cfg:
        # Showing which values are still to be given is one use of --cfg.
        with suppress(Incomplete):
            composer.config(overrides)
    with composer.explained(overrides):
        if arguments.cfg:
            hydra.show_cfg(
                PRIMARY_CONFIG, overrides, arguments.cfg, arguments.package, arguments.resolve
            )
        elif arguments.info:
            hydra.show_info(arguments.info, PRIMARY_CONFIG, overrides)
        elif arguments.hydra_help:
            hydra.hydra_help(PRIMARY_CONFIG, parser, arguments)
        else:
            hydra.shell_completion(PRIMARY_CONFIG, overrides)
