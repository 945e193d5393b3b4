"""How a check is declared, and how it passes or fails."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.console import short_path
from pipeline.errors import RunError, UserError
from pipeline.testing.report import Outcome, Report
from pipeline.testing.subject import Subject

Method = Callable[[Any], str | None]


class Fault(Exception):
    """The plugin breaks its contract, as the message says."""


class Skip(Exception):
    """The check does not apply, for the reason given."""


@dataclass(frozen=True)
class Check:
    name: str
    fix: str
    is_vital: bool
    method: Method


def checks(name: str, fix: str, *, vital: bool = False) -> Callable[[Method], Check]:
    """The method may return what it measured. After a vital check fails, the rest are skipped."""
    return lambda method: Check(name, fix, vital, method)


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Fault(fault)


class Suite:
    """Runs its class's checks in the order of their definition."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def facts(self) -> dict[str, str]:
        return {}

    def run(self, report: Report) -> None:
        is_blocked = False
        for check in vars(type(self)).values():
            if not isinstance(check, Check):
                continue
            if is_blocked:
                report.outcomes.append(Outcome(check.name, "skipped"))
                continue
            report.outcomes.append(outcome := self._attempt(check))
            is_blocked = check.is_vital and outcome.status != "passed"
        if not is_blocked:
            report.facts |= self.facts()

    def _attempt(self, check: Check) -> Outcome:
        try:
            return Outcome(check.name, "passed", check.method(self) or "")
        except Skip as reason:
            return Outcome(check.name, "skipped", str(reason))
        except Exception as error:
            return Outcome(check.name, "failed", explain(error), check.fix)


def explain(error: Exception) -> str:
    """With the last line that ran in the author's own code."""
    if isinstance(error, Fault | UserError | RunError):
        return str(error)
    lines = [f"{type(error).__name__}: {error}".strip()]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        is_library = {"site-packages", "dist-packages"} & set(file.parts) or not file.is_file()
        if not (is_library or file.is_relative_to(Path(__file__).parents[1])):
            lines.append(f"at {short_path(file)}:{frame.lineno}: {frame.line}")
            break
    return "\n".join(lines)
