"""What the checks found."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal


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
    """What is worth knowing, and neither passes nor fails."""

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
