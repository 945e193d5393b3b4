"""How checks are declared, run and reported, and the check that every kind of plugin gets."""

import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from pipeline.core.config.compose import Composer
from pipeline.core.config.validate import parse
from pipeline.core.console import short_path
from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.config import LIST_KINDS
from pipeline.core.plugin.spec import Spec, summary


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    """What was measured, what is wrong, or why the check does not apply."""
    fix: str = ""

    def __str__(self) -> str:
        if self.status == "failed":
            advice = textwrap.indent(f"{self.detail}\nFix: {self.fix}", " " * 10)
            return f"  FAIL  {self.name}\n{advice}"
        mark = "ok" if self.status == "passed" else "skip"
        return f"  {mark:<6}{self.name}" + (f" ({self.detail})" if self.detail else "")


@dataclass
class Report:
    plugin: str
    outcomes: list[Outcome] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    """Measurements and remarks that neither pass nor fail."""

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    def __str__(self) -> str:
        width = max(map(len, self.facts), default=0)
        facts = [f"  {name:<{width}}  {fact}" for name, fact in self.facts.items()]
        ran = sum(outcome.status != "skipped" for outcome in self.outcomes)
        failed = len(self.failures)
        verdict = f"{failed} of {ran} checks failed." if failed else f"All {ran} checks passed."
        blocks = [[self.plugin, *map(str, self.outcomes)], facts, [verdict]]
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)


class Subject:
    """The plugin under test, with the config around it."""

    def __init__(
        self, composer: Composer, kind: str, name: str, overrides: Sequence[str], scratch: Path
    ) -> None:
        self.composer, self.overrides, self.scratch = composer, list(overrides), scratch
        self.kind, self.name = kind, name
        self.config = composer.config(overrides)
        self.key = f"{kind}.{name}" if kind in LIST_KINDS else kind
        specs = dict(self.config.specs())
        if self.key not in specs:
            raise UserError(f"{kind}={name} is a preset of other entries. Check each by its name.")
        self.spec: Spec = specs[self.key]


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
    """Declares a check, which may return what it measured. If a vital one fails, no more run."""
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
            outcome = self._attempt(check)
            report.outcomes.append(outcome)
            is_blocked = check.is_vital and outcome.status != "passed"
        if not is_blocked:
            report.facts |= self.facts()

    def _attempt(self, check: Check) -> Outcome:
        try:
            return Outcome(check.name, "passed", check.method(self) or "")
        except Skip as reason:
            return Outcome(check.name, "skipped", str(reason))
        except Exception as error:  # The plugin's code may fail in any way.
            return Outcome(check.name, "failed", explain(error), check.fix)


def explain(error: Exception) -> str:
    """Returns the error's text, with the last line that ran in the plugin author's own code."""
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


HEAVY_IMPORT = re.compile(r"^(?:import|from) (torch\w*|pytorch_lightning|lightning|mlflow)\b", re.M)


class OptionChecks(Suite):
    @checks(
        "has options that config.yaml can hold",
        "Use numbers, text, and lists or dicts of them, and let validators take their own output.",
    )
    def round_trip(self) -> None:
        spec = self.subject.spec
        stored = yaml.safe_load(yaml.safe_dump(spec.model_dump(mode="json", warnings=False)))
        loaded = parse(type(spec), stored, self.subject.key)
        changed = [name for name, value in spec if getattr(loaded, name) != value]
        require(not changed, f"A resumed run would get another value for {', '.join(changed)}.")

    def facts(self) -> dict[str, str]:
        spec, facts = type(self.subject.spec), {}
        if not summary(spec):
            facts["description"] = "none; `pipeline plugins` shows the class's docstring"
        file = getattr(sys.modules.get(spec.__module__), "__file__", None)
        found = HEAVY_IMPORT.search(Path(file).read_text(encoding="utf-8")) if file else None
        if found:
            facts["start-up"] = f"importing {found[1]} at the top of the file slows every command"
        return facts
