"""Keeps the passwords and tokens in URLs out of what is recorded."""

import re
from collections.abc import Callable

HIDDEN = "***"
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
