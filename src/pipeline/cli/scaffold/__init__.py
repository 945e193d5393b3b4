"""Writes new plugins from the templates beside this file."""

import re
from pathlib import Path
from string import Template

from pipeline.core.console import short_path
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.registry import KINDS, discover, module_name

TEMPLATES = Path(__file__).parent / "templates"
LONGEST_NAME = 32
# Hydra reads these as values, and discovery passes over files that are named like tests.
_UNUSABLE = re.compile(r"(true|false|null|inf|nan|train|conftest.*|test[-_].*)", re.IGNORECASE)


def write_plugin(kind: str, name: str, *, package: bool) -> list[Path]:
    """Writes a new plugin and returns its files. It overwrites nothing."""
    _check_name(kind, name)
    module = module_name(name)
    words = {
        "kind": kind,
        "name": name,
        "module": f"pipeline_{module}",
        "distribution": f"pipeline-{module.replace('_', '-')}",
        "Class": "".join(word.capitalize() for word in [*module.split("_"), kind]),
    }
    home = Path("plugins", module)
    files = {home.with_suffix(".py"): f"{kind}.py"}
    if package:
        files = {
            home / "pyproject.toml": "pyproject.toml",
            home / words["module"] / "__init__.py": f"{kind}.py",
            home / "tests" / f"test_{module}.py": "test.py",
        }
    for place in (home, home.with_suffix(".py")):
        if place.exists() or place.is_symlink():
            raise UserError(f"{place} exists already, and is left as it is. Choose another name.")
    taken = discover().components[kind].get(name)
    if taken:
        raise UserError(f"There is a {kind}={name} already ({taken.origin}). Choose another name.")
    for path, template in files.items():
        text = Template((TEMPLATES / f"{template}.txt").read_text(encoding="utf-8"))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(text.substitute(words))
        except OSError as error:
            raise UserError(f"Cannot write {short_path(path)}: {error.strerror}.") from error
    return list(files)


def _check_name(kind: str, name: str) -> None:
    if kind not in KINDS:
        raise UserError(f"There is no kind of plugin '{kind}'. {suggest(kind, KINDS)}")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise UserError(
            f"'{name}' cannot name a plugin. Begin with a letter, and join letters and digits "
            "with _ or -, as in my_adam2."
        )
    if len(name) > LONGEST_NAME:
        raise UserError(f"Choose a name of at most {LONGEST_NAME} characters.")
    if _UNUSABLE.fullmatch(name):
        raise UserError(f"'{name}' means something else in a config or to pytest. Choose another.")
