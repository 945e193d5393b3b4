"""Finds a stage's earlier result, or says in a few words why there is none to reuse."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.store.trace import ABSENT, ALL_VARIABLES, EDITED
from pipeline.store.workflow import StageRecord, attempts
from pipeline.workflow.action import Request
from pipeline.workflow.states import States

SHOWN_CHANGES = 3


def find_result(key: str, states: States) -> StageRecord | None:
    """Returns the newest finished attempt whose inputs and outputs are all as they were."""
    for record in attempts(key):
        if record.status == "finished" and not states.changed(record.inputs | record.outputs):
            return record
    return None


def why_not_reused(
    request: Request,
    key: str,
    settings: Mapping[str, Any],
    last: StageRecord | None,
    states: States,
) -> str:
    """`last` is the record that a stage of this name had when its workflow last ran.

    Returns "" if all depends on upstream stages that have yet to run.
    """
    record = next(iter(attempts(key)), None)
    if record is None and last is None:
        return "it has not run before"
    changes = []
    if record is None:
        assert last is not None
        record = last
        for name in {**last.settings, **settings}:
            if repr(last.settings.get(name, ...)) != repr(settings.get(name, ...)):
                changes.append(f"{name} changed")
        for name, result in request.upstream.items():
            if name in last.upstream and result.digest not in ("", last.upstream[name].digest):
                changes.append(f"the result of {name} changed")
        if not (changes or request.pending):
            changes.append("its settings changed")
    now = states.of_all(states.changed(record.inputs))
    # A module that has gone shows as its file too.
    names = sorted(now, key=lambda name: name.startswith("module "))
    changes += [_change(name, record.inputs[name], now[name]) for name in names]
    if record.key == key and record.status != "finished":
        changes.append(
            "it did not succeed" if record.failure_kind == "error" else "it did not finish"
        )
    elif record.key == key:
        changes += [_lost_output(name, states.of(name)) for name in states.changed(record.outputs)]
    return _first_few(list(dict.fromkeys(changes))) or ("" if request.pending else "it has changed")


def _change(name: str, before: str, now: str) -> str:
    kind, _, subject = name.partition(" ")
    subject = f"the variable {subject}" if kind == "variable" else subject
    if kind == ALL_VARIABLES:
        return "it reads all environment variables, and one changed"
    if before == EDITED:
        return f"{subject or kind} changed while it ran"
    if kind == "package" and now != ABSENT and before.split()[0] != now.split()[0]:
        return f"{subject} changed from {before.split()[0]} to {now.split()[0]}"
    if kind == "module":
        return f"the module {subject} is {'gone' if now == ABSENT else 'now another'}"
    if kind == "listing":
        return f"the files in {subject} changed"
    if ABSENT in (before, now):
        return f"{subject} is {'gone' if now == ABSENT else 'new'}"
    return f"{subject or kind} changed"


def _lost_output(name: str, now: str) -> str:
    kind, _, subject = name.partition(" ")
    if kind == "alias":
        subject = subject.rpartition(" in ")[0]
        return f"the alias {subject} was {'removed' if now == ABSENT else 'moved'}"
    return f"its output {subject} {'is gone' if now == ABSENT else 'changed'}"


def _first_few(changes: Sequence[str]) -> str:
    more = len(changes) - SHOWN_CHANGES
    return ", ".join(changes[:SHOWN_CHANGES]) + (f", and {more} more" if more > 0 else "")
