"""What a run was made with: the commit, the uncommitted diff, packages and plugins."""

import getpass
import hashlib
import json
import platform
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.credentials import without_credentials
from pipeline.plugin.registry import BUILT_IN, discover
from pipeline.record.files import write_text
from pipeline.record.inventory import Inventory

FOLDER = "provenance"
FACTS_FILE = "environment.json"
DIFF_FILE = "git.diff"
MAX_DIFF_CHARACTERS = 5_000_000

_for_trials: dict[tuple[Path, bool], dict[str, str]] = {}


def capture_for_trials(project: Path, git_diff: bool) -> None:
    """Lets a group's trials, in this process and in its forks, share one capture."""
    _for_trials[project, git_diff] = _capture(project, git_diff)


def write(
    folder: Path, project: Path, git_diff: bool, is_trial: bool, hide: Callable[[str], str]
) -> None:
    """Writes provenance/, and provenance/resume-N/ for a resume that differs from the last."""
    if not (is_trial and (project, git_diff) in _for_trials):
        capture_for_trials(project, git_diff)
    files = _for_trials[project, git_diff]
    target, last, resumes = folder / FOLDER, None, 0
    while (target / FACTS_FILE).is_file():
        last = (target / FACTS_FILE).read_text(encoding="utf-8")
        resumes += 1
        target = folder / FOLDER / f"resume-{resumes}"
    if last != files[FACTS_FILE]:
        for name, text in files.items():
            file = Inventory(folder).add(target / name)
            write_text(file, hide(text) if name == DIFF_FILE else text)


def edited_plugins(folder: Path) -> list[str]:
    """Those whose code or version is not what the folder began with."""
    before, now = read(folder).get("plugins", {}), _plugins()
    return [name for name, origin in before.items() if now.get(name, origin) != origin]


def read(folder: Path) -> dict[str, Any]:
    file = folder / FOLDER / FACTS_FILE
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _capture(project: Path, git_diff: bool) -> dict[str, str]:
    facts: dict[str, Any] = {"python": platform.python_version(), "host": platform.node()}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        facts["user"] = getpass.getuser()
    files = {}
    if head := _git(project, "rev-parse", "HEAD", "--abbrev-ref", "HEAD").split():
        diff = _git(project, "diff", "--no-ext-diff", "--no-color", "HEAD", "--")
        facts["git"] = {"commit": head[0], "branch": head[-1], "dirty": bool(diff)}
        if diff and git_diff:
            facts["git"]["diff"] = _short_digest(diff.encode())
            files[DIFF_FILE] = without_credentials(diff[:MAX_DIFF_CHARACTERS])
    facts |= {"plugins": _plugins(), "packages": _packages()}
    return files | {FACTS_FILE: json.dumps(facts, indent=2) + "\n"}


def _git(project: Path, *arguments: str) -> str:
    """Empty without git, a repository or a commit."""
    command = ["git", "--no-optional-locks", "-C", str(project), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def _plugins() -> dict[str, str]:
    """A package is known by its version, and a file by its digest."""
    registry, plugins = discover(), {}
    for kind, components in registry.components.items():
        for name, component in components.items():
            if component.origin != BUILT_IN:
                file = registry.project / component.origin
                version = f" sha256:{_short_digest(file.read_bytes())}" if file.is_file() else ""
                plugins[f"{kind}.{name}"] = component.origin + version
    return plugins


def _packages() -> dict[str, str]:
    # The folders' names hold the versions; importlib.metadata would parse every package's file.
    found = (info for path in reversed(sys.path) for info in Path(path).glob("*-*.dist-info"))
    versions = dict(info.stem.split("-", 1) for info in found)
    return dict(sorted((name.lower().replace("_", "-"), v) for name, v in versions.items()))


def _short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
