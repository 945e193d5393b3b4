"""`pipeline train`: a Hydra app, with Hydra's own flags."""

import argparse
from collections.abc import Sequence
from contextlib import suppress

import hydra
from hydra.types import RunMode
from omegaconf import OmegaConf

from pipeline.cli import COMMANDS
from pipeline.core.compat.hydra import as_current
from pipeline.core.config.choices import PRIMARY_CONFIG
from pipeline.core.config.compose import Composer, resolve
from pipeline.core.config.overrides import for_hydra
from pipeline.core.config.validate import Incomplete
from pipeline.core.console import say
from pipeline.core.errors import UserError
from pipeline.core.plugin.registry import KINDS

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
    parser = _parser()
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


def _parser() -> argparse.ArgumentParser:
    """Hydra's flags. Its own parser is private, and Python 3.14 refuses it."""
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
    switches: dict[Sequence[str], str] = {
        ("--help", "-h"): "The command's help",
        ("--hydra-help",): "This text",
        ("--resolve",): "With --cfg: fill in interpolations",
        ("--run", "-r"): "Train one run",
        ("--multirun", "-m"): "Sweep",
        ("--shell-completion", "-sc"): "Hydra's tab completion",
    }
    for flags, text in switches.items():
        add(*flags, action="store_true", help=text)
    return parser


def _asks_for_sweep(overrides: list[str]) -> bool:
    return any(text.lstrip("+").upper() == "HYDRA.MODE=MULTIRUN" for text in overrides)


def _sweep(composer: Composer, overrides: list[str]) -> int:
    from pipeline.sweep.start import multirun

    return multirun(composer, overrides)


def _show_help(composer: Composer) -> None:
    say(f"usage: pipeline train [FLAGS] [OVERRIDES]\n\n{COMMANDS['train']}.\n\ngroups:")
    for group in [*KINDS, "experiment"]:
        if choices := composer.loader.get_group_options(group):
            say(f"  {group:<11}{', '.join(choices)}")
    say(f"\n{EXAMPLES}")


def _show_config(composer: Composer, arguments: argparse.Namespace, overrides: list[str]) -> None:
    composed = composer.compose(overrides)
    with suppress(Incomplete):  # Showing which values are still to be given is one use of --cfg.
        resolve(composed)
    package = "" if arguments.package == "_global_" else arguments.package or ""
    with composer.explained(overrides), as_current(composed):
        keys = [k for k in composed if arguments.cfg in ("all", "hydra" if k == "hydra" else "job")]
        shown = OmegaConf.masked_copy(composed, list(map(str, keys)))
        if (shown := OmegaConf.select(shown, package) if package else shown) is None:
            raise UserError(f"--package: the config has no '{package}'.")
        if package and OmegaConf.is_config(shown):
            say(f"# @package {package}")
        is_group = OmegaConf.is_config(shown)
        say(
            OmegaConf.to_yaml(shown, resolve=arguments.resolve).rstrip() if is_group else str(shown)
        )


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
