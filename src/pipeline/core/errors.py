"""The errors that decide the exit status, and the hint that follows a misspelt name."""

import difflib
import signal
from collections.abc import Iterable


class UserError(Exception):
    """Bad config or input. The message gives the cause and the fix; the command exits 2."""


class RunError(Exception):
    """A failure that its message explains in full, so no traceback is shown; exits 1."""


class PromotionRefused(RunError):
    """A model was not shown to beat the holder of an alias. The message has the figures."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work after it was saved; the command exits 128 + the signal."""

    def __init__(self, signal_number: int = signal.SIGINT) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence that names the nearest choice, or lists them all if none is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if not by_lowercase:
        return "There is nothing to choose from."
    nearest = difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean '{prefix}{by_lowercase[nearest[0]]}'?"
    names = list(by_lowercase.values())
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."
