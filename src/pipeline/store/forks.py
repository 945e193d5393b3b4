"""Says under which settings each of a run's steps was trained.

A fork's first steps had its parent's settings, and a resume may have changed some. A fork keeps the
earlier ones in history.yaml, so that it needs nothing from its parent's folder.
"""

import copy
import itertools
from typing import Any, NamedTuple

import yaml

from pipeline.core.config.stored import CHECKSUM, Stored
from pipeline.core.console import short_path
from pipeline.core.errors import UserError
from pipeline.core.files import write_text
from pipeline.core.plugin.config import Fork, flatten
from pipeline.store.folder import HISTORY_FILE, RunFolder
from pipeline.store.journal import read_journal
from pipeline.store.result import Result

Change = dict[str, Any]


class Stretch(NamedTuple):
    """Steps that were trained under one config. They follow those of the stretch before."""

    last_step: int
    config: Stored


def applied_changes(folder: RunFolder, result: Result) -> list[Change]:
    """Returns the recorded changes, except any that a killed resume never wrote to config.yaml."""
    stored = flatten(folder.read_settings())
    latest = {change["key"]: change for change in result.changes}
    lost = [change for key, change in latest.items() if stored.get(key) == change["old"]]
    return [change for change in result.changes if change not in lost]


def last_step(run: RunFolder) -> int:
    """Returns the last step that the run is known to have reached, whether it saved it or not."""
    result = run.read_result()
    if result.is_complete:
        return result.steps
    return max([result.steps, *(entry.step for entry in read_journal(run.journal_file))])


def fork_at(parent: RunFolder, step: int) -> Fork:
    """Returns the record of a fork, or refuses a step that the parent has not reached."""
    result = parent.read_result()
    if not result.data_fingerprint:
        raise UserError(f"{parent} ended before it began to train, so it cannot be forked.")
    last = last_step(parent)
    if result.status == "failed":  # It may have gone on until just before its next line.
        last += parent.read_settings()["tracking"]["log_every_n_steps"]
    if not 0 <= step <= last:
        raise UserError(f"--at {step}: {parent} has the steps from 0 to {last:,}.")
    place = short_path(parent.path)
    return Fork(path=place, step=step, run_id=result.run_id, started_at=result.started_at)


def history(run: RunFolder, until: int) -> list[Stretch]:
    """Returns the stretches that lead from the run's first weights up to the step `until`."""
    result, config = run.read_result(), run.read_stored()
    own = [Stretch(until, config)]
    # Of what a resume may change, only these bear on the course of training.
    changes = [
        change
        for change in applied_changes(run, result)
        if change["key"].startswith(("trainer.", "monitor."))
        and not change["key"].endswith(CHECKSUM)
    ]
    for step, made in itertools.groupby(reversed(changes), lambda change: change["step"]):
        config = _undone(config, list(made))
        own.insert(0, Stretch(min(step, own[0].last_step), config))
    stretches, reached = [], 0
    for step, config in [*(_read_history(run) if result.fork else ()), *own]:
        if min(step, until) > reached:
            reached = min(step, until)
            stretches.append(Stretch(reached, config))
    return stretches


def _undone(config: Stored, changes: list[Change]) -> Stored:
    config = copy.deepcopy(config)
    for change in changes:
        *parents, last = change["key"].split(".")
        node = config
        for name in parents:
            node = node.setdefault(name, {})
        node[last] = change["old"]
    # A monitor that a resume added has no earlier name.
    config["monitor"] = {key: node for key, node in config["monitor"].items() if node.get("name")}
    return config


def write_history(run: RunFolder, stretches: list[Stretch]) -> None:
    entries = [stretch._asdict() for stretch in stretches]
    text = yaml.dump(entries, None, yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
    write_text(run.path / HISTORY_FILE, text)


def _read_history(run: RunFolder) -> list[Stretch]:
    file = run.path / HISTORY_FILE
    try:
        return [Stretch(**entry) for entry in yaml.load(file.read_bytes(), yaml.CSafeLoader)]
    except (OSError, yaml.YAMLError, TypeError) as error:
        raise UserError(f"Cannot read {short_path(file)}: {error}") from error
