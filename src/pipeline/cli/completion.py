"""`pipeline completion`: the shell scripts, and the words that they offer."""

import argparse
import io
import itertools
import re
import shlex
import typing
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from pipeline.cli import COMMANDS, command_parser, main
from pipeline.core.console import say
from pipeline.core.errors import UserError

EXAMPLES = """\
  eval "$(pipeline completion bash)"   # in ~/.bashrc
  eval "$(pipeline completion zsh)"    # in ~/.zshrc"""
# Bash ends a word at = and :, so a reply holds only what follows the last of them.
BASH = r"""_pipeline() {
    local reply line=${COMP_LINE:0:COMP_POINT} program=${1/#\~/$HOME}
    local word=${line##*[^\\] }
    local typed=${word%"$2"}
    typed=${typed//[\\\"\']/}
    COMPREPLY=()
    while IFS= read -r reply; do
        reply=${reply#"$typed"}
        [[ $reply == *[=.] ]] && compopt -o nospace
        [[ $word == [\"\']* ]] || printf -v reply %q "$reply"
        COMPREPLY+=("${reply//\\,/,}")
    done < <("$program" completion --line="$line" 2>/dev/null)
}
complete -o default -F _pipeline pipeline"""
ZSH = r"""_pipeline() {
    local line="${words[1,CURRENT-1]} ${compstate[quote]}$PREFIX"
    local -a replies=(${(f)"$(${~words[1]} completion --line="$line" 2>/dev/null)"})
    if (( ! $#replies )); then
        compset -P '*='
        _files
        return
    fi
    compadd -S '' -- ${(M)replies:#*[=.]}
    compadd -- ${replies:#*[=.]}
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _pipeline pipeline"""
ONE_RUN = ("resume", "eval", "predict", "export", "promote", "rerun", "fork", "ui", "sync")
SEVERAL_RUNS = ("diff", "remove", "report")
WITH_OVERRIDES = ("train", "compare", "resume", "eval", "export", "rerun", "fork")


def completion_command(argv: list[str]) -> None:
    parser = command_parser("completion", EXAMPLES)
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("shell", nargs="?", choices=["bash", "zsh"])
    wanted.add_argument("--line", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if arguments.shell:
        say(BASH if arguments.shell == "bash" else ZSH)
        return
    *words, word = _split(arguments.line)
    found: list[str] = []
    # A user's plugin may print as it loads.
    with suppress(UserError), redirect_stdout(io.StringIO()):
        found = [text for text in _candidates(words[1:], word) if text.startswith(word)]
    for text in dict.fromkeys(_up_to_next_dot(found, word)):
        if text.isprintable():
            say(text)


def _split(line: str) -> list[str]:
    """Splits a line into words. The last one is being typed, and may have an open quote."""
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            *words, word = shlex.split(f"{line}\0{closing}")
            return [*words, word.removesuffix("\0")]
    return [""]


def _up_to_next_dot(found: list[str], word: str) -> Iterator[str]:
    """Offers `optimizer.` in place of all its keys."""
    for text in found:
        dot = text.find(".", len(word))
        yield text[: dot + 1] if dot > 0 and text.endswith("=") else text


def _candidates(words: list[str], word: str) -> list[str]:
    if not words:
        return list(COMMANDS)
    command, last = words[0], words[-1]
    pairs = itertools.pairwise(words)
    plain = [text for before, text in pairs if not text.startswith("-") and before != "--at"]
    if command not in COMMANDS or last in ("-o", "--output", "--config-dir", "--data"):
        return []
    if word.startswith("-"):
        return _flags(command)
    if last == "--at":
        return _saved_steps(plain[0]) if plain else []
    if command in SEVERAL_RUNS or (command in ONE_RUN and not plain) or last == "--in":
        return _runs(word)
    if command == "promote" and len(plain) == 1:
        return _aliases()
    if command == "workflow":
        return _workflow_words(plain, last)
    if command == "runs":
        return _filters(word, as_key=last in ("--sort", "--show"))
    if command in WITH_OVERRIDES:
        return _overrides(plain, word, stored=command in ONE_RUN, bare=command == "compare")
    if command in ("plugins", "check", "new") and not plain:
        from pipeline.core.plugin.registry import KINDS, discover

        if command == "new" or "=" not in word:
            return [kind if command == "new" else f"{kind}=" for kind in KINDS]
        return [f"{kind}={name}" for kind in KINDS for name in discover().components[kind]]
    return ["bash", "zsh"] if command == "completion" else []


def _flags(command: str) -> list[str]:
    text = io.StringIO()
    with suppress(SystemExit), redirect_stdout(text), redirect_stderr(text):
        main([command, "--help"])
    return re.findall(r"(?m)^  (?:-\w(?: \S+)?, )?(--[\w-]+)", text.getvalue())


def _aliases() -> list[str]:
    """Returns each NAME@ALIAS in a SQLite store. Asking a server would take seconds."""
    from pipeline.store.tracking.registry import local_aliases

    return list(local_aliases())


def _runs(word: str) -> list[str]:
    from pipeline.store.locate import REGISTRY, RUNS, all_folders, name_of

    if word.startswith("models:"):
        return [REGISTRY + target for target in _aliases()]
    if word.startswith(f"{RUNS}/"):
        return [str(path) for path in all_folders(RUNS, members=word.count("/") > 1)]
    paths = list(all_folders(RUNS, members="/" in word))
    names = filter(None, map(name_of, paths))
    return ["latest", *names, *(str(path.relative_to(RUNS)) for path in paths)]


def _saved_steps(run: str) -> list[str]:
    from pipeline.store.locate import find_run

    return [
        file.stem.removeprefix("step-").lstrip("0")
        for file in sorted(find_run(run).checkpoints.glob("step-*"))
    ]


def _workflow_words(given: list[str], last: str) -> list[str]:
    """Returns the workflows' names, or else the stages and the keys that the named one sets."""
    import yaml

    files = {file.stem: file for file in sorted(Path("workflows").glob("*.y*ml"))}
    if not given:
        return list(files)
    # A file that is being written may have any shape.
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        stages = yaml.safe_load(files[given[0]].read_bytes())
        if last == "--force":
            return list(map(str, stages))
        found = ["hydra/launcher="]
        for name, stage in stages.items():
            words = stage.get("train") or stage.get("compare") or []
            words = [str(word) for word in (words.split() if isinstance(words, str) else words)]
            keys = _overrides(words, "", False, False) if {"train", "compare"} & {*stage} else []
            keys += [f"{key}=" for key in stage.get("arguments") or ()]
            found += [f"{name}.{key}" for key in keys]
        return found
    return []


def _filters(word: str, as_key: bool) -> list[str]:
    from pipeline.store.history.listing import as_text, list_runs

    rows, (key, equals, _) = list_runs(), word.partition("=")
    if equals:
        cells = [row[key] for row in rows if row.get(key) is not None]
        items = (item for cell in cells for item in (cell if isinstance(cell, tuple) else [cell]))
        return [f"{key}={as_text(item)}" for item in items]
    return [name if as_key else f"{name}=" for row in rows for name in row]


def _overrides(given: list[str], word: str, stored: bool, bare: bool) -> list[str]:
    """Returns the keys or values of the components that the line, its run or the defaults chose."""
    from pipeline.core.config.defaults import DEFAULT_CHOICES
    from pipeline.core.plugin.config import LIST_KINDS, TopLevelOptions
    from pipeline.core.plugin.registry import KINDS, discover

    chosen: dict[str, Any] = dict(DEFAULT_CHOICES)
    if stored:
        from pipeline.store.history.listing import settings
        from pipeline.store.locate import find_run

        with suppress(UserError):
            chosen |= settings(find_run(given[0]))
    chosen |= {key: value for key, _, value in (text.lstrip("+").partition("=") for text in given)}
    groups = (*KINDS, "experiment", "hydra/launcher", "hydra/sweeper")
    keys: dict[str, list[str]] = {group: [] for group in groups}
    keys |= _options(TopLevelOptions, "")
    for kind in KINDS:
        components = discover().components[kind]
        # A preset, or several choices, may have any component's keys.
        is_one = kind not in LIST_KINDS and chosen.get(kind) in components
        for name in [chosen[kind]] if is_one else components:
            prefix = f"{kind}.{name}." if kind in LIST_KINDS else f"{kind}."
            keys |= _options(components[name].spec, prefix)

    sign = word[:1] if word[:1] in ("+", "~") else ""
    key, equals, value = word.removeprefix(sign).partition("=")
    if not equals:
        optimizers = list(discover().components["optimizer"]) if bare else []
        return [*optimizers, *(f"{sign}{name}=" for name in keys)]
    choices = keys.get(key, [])
    if key in groups:
        from pipeline.core.config.compose import Composer

        choices = Composer().loader.get_group_options(key)
    earlier = re.sub(r"[^,\[]*$", "", value)
    return [f"{sign}{key}={earlier}{choice}" for choice in choices]


def _options(model: Any, prefix: str) -> dict[str, list[str]]:
    """Returns each key of a spec, with its choices if it has a fixed set of them."""
    keys: dict[str, list[str]] = {}
    for name, field in model.model_fields.items():
        if hasattr(field.annotation, "model_fields"):
            keys |= _options(field.annotation, f"{prefix}{name}.")
        elif name != "name":
            keys[f"{prefix}{field.alias or name}"] = _choices(field.annotation)
    return keys


def _choices(annotation: object) -> list[str]:
    if annotation is bool:
        return ["true", "false"]
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return [str(part) for part in parts]
    is_container = typing.get_origin(annotation) in (dict, list, tuple)
    return [] if is_container else [choice for part in parts for choice in _choices(part)]
