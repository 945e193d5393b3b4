"""Keeps the passwords and tokens in URLs and in variables out of what is recorded."""

import json
import os
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote

HIDDEN = "***"
_SHORTEST_SECRET = 4
# Outside HTTP, a name with no password is part of the address, as in abfss://container@account.
_USER = re.compile(
    r"(?i)(?:(?<=http://)|(?<=https://)|(?<=://)(?=[^/\s'\"@]*:))[^/\s'\"]+@"
    # SQLAlchemy takes a password with a slash in it. After a port, the slash begins the path.
    r"|(?<=://)[\w.-]+:(?!\d*/)[^\s'\"@$,]+@"
)
_PARAMETER = re.compile(
    r"(?i)([?&;](?:password|pwd|sig|[\w-]*(?:token|secret|signature|api_?key))=)[^&;\s'\"]+"
)


def hide_credentials(text: str) -> str:
    """Replaces credentials with ***, so that the stored value is known to be incomplete."""
    return replace_credentials(text, lambda _: HIDDEN)


def hide_secrets(text: str, settings: Iterable[str]) -> str:
    """Hides credentials, and the value of each ${oc.env:NAME} that the settings refer to."""
    names = set(re.findall(r"oc\.env:([\w.-]+)", " ".join(settings)))
    for name in sorted(names, key=lambda name: -len(os.environ.get(name, ""))):
        value = os.environ.get(name, "")
        if len(value) >= _SHORTEST_SECRET:
            # A short value, such as "data", is replaced only where it is a whole word.
            word = "{}" if len(value) >= 2 * _SHORTEST_SECRET else r"(?<!\w){}(?!\w)"
            # Errors also quote a value as Python, JSON or a URL would.
            forms = (value, repr(value)[1:-1], json.dumps(value)[1:-1], quote(value, safe=""))
            either = f"(?:{'|'.join(map(re.escape, forms))})"
            text = re.sub(word.format(either), f"${{oc.env:{name}}}", text)
    return hide_credentials(text)


def without_credentials(text: str) -> str:
    """Removes credentials, so that one MLflow address compares equal with and without them."""
    return replace_credentials(text, lambda _: "")


def has_hidden_credentials(text: str) -> bool:
    return f"://{HIDDEN}@" in text or any(m[0] == m[1] + HIDDEN for m in _PARAMETER.finditer(text))


def replace_credentials(text: str, replace: Callable[[str], str]) -> str:
    """Replaces each secret by `replace(secret)`. A reference such as ${oc.env:TOKEN} stays."""

    def is_reference(secret: str) -> bool:
        return re.fullmatch(r"([^:$]*:|\$\{[^{}]*\}:)?\$\{[^{}]*\}", secret) is not None

    def user(found: re.Match[str]) -> str:
        secret = found[0].removesuffix("@")
        if is_reference(secret):
            return found[0]
        replacement = replace(secret)
        return f"{replacement}@" if replacement else ""

    def parameter(found: re.Match[str]) -> str:
        secret = found[0].removeprefix(found[1])
        return found[0] if is_reference(secret) else found[1] + replace(secret)

    return _PARAMETER.sub(parameter, _USER.sub(user, text))
