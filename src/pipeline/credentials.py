"""Keeps the passwords and tokens in URLs out of what is recorded."""

import re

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
    """Marks their place, so that a value that lacks them is never taken for a whole one."""
    return _replace(text, f"{HIDDEN}@", HIDDEN)


def without_credentials(text: str) -> str:
    """For MLflow's address, which must compare equal with and without them."""
    return _replace(text, "", "")


def has_hidden_credentials(text: str) -> bool:
    return f"://{HIDDEN}@" in text or any(m[0] == m[1] + HIDDEN for m in _PARAMETER.finditer(text))


def _replace(text: str, user: str, parameter: str) -> str:
    """A reference such as ${oc.env:TOKEN} is no secret, and stays."""

    def is_reference(secret: str) -> bool:
        return re.fullmatch(r"([^:$]*:|\$\{[^{}]*\}:)?\$\{[^{}]*\}", secret) is not None

    text = _USER.sub(lambda m: m[0] if is_reference(m[0][:-1]) else user, text)
    return _PARAMETER.sub(
        lambda m: m[0] if is_reference(m[0].removeprefix(m[1])) else m[1] + parameter, text
    )
