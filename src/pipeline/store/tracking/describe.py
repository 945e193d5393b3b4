"""Describes a run for MLflow: what it was made with, and its params, tags and final scores.

The commit, the uncommitted diff, the packages and the plugins are kept in provenance/. Names and
values are fitted to MLflow's limits, so that none is lost and no two collide.
"""

import functools
import getpass
import hashlib
import json
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.core.credentials import without_credentials
from pipeline.core.files import write_text
from pipeline.core.plugin.config import flatten
from pipeline.core.plugin.registry import BUILT_IN, discover
from pipeline.store.inventory import Inventory
from pipeline.store.tracking.tracked import TrackedFolder

FOLDER = "provenance"
FACTS_FILE = "environment.json"
DIFF_FILE = "git.diff"
MAX_DIFF_CHARACTERS = 5_000_000
MAX_KEY = 250
MAX_VALUE = 6000
TAGGED_PACKAGES = ("experiment-pipeline", "torch", "pytorch-lightning", "hydra-core", "mlflow")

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
    """Returns the plugins whose code or version has changed since the folder's run began."""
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
    head = _git(project, "rev-parse", "HEAD", "--abbrev-ref", "HEAD").split()
    if head:
        diff = _git(project, "diff", "--no-ext-diff", "--no-color", "HEAD", "--")
        facts["git"] = {"commit": head[0], "branch": head[-1], "dirty": bool(diff)}
        if diff and git_diff:
            facts["git"]["diff"] = _short_digest(diff.encode())
            files[DIFF_FILE] = without_credentials(diff[:MAX_DIFF_CHARACTERS])
    facts |= {"plugins": _plugins(), "packages": _packages()}
    return files | {FACTS_FILE: json.dumps(facts, indent=2) + "\n"}


def _git(project: Path, *arguments: str) -> str:
    """Returns git's output, or "" if there is no git, no repository or no commit."""
    command = ["git", "--no-optional-locks", "-C", str(project), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def _plugins() -> dict[str, str]:
    """Returns each plugin's origin, with a package's version or a file's digest."""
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


@functools.lru_cache(maxsize=4096)
def legal_key(name: str) -> str:
    """Returns a name that MLflow accepts. A digest keeps `MAP@k` apart from `MAP#k`."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    legal = re.sub(r"^\.\.", "_", "/".join(p if p.strip(".") else "_" for p in parts))
    if legal == name and len(name) <= MAX_KEY:
        return name
    return f"{legal[: MAX_KEY - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def fitted(values: Mapping[str, object]) -> dict[str, str]:
    """Returns the values as legal texts. A long one continues in KEY.part2, KEY.part3 and so on."""
    pieces = {}
    for key, value in values.items():
        # PostgreSQL refuses NUL, and every store refuses text that is not Unicode.
        text = str(value).replace("\0", "\\0").encode(errors="backslashreplace").decode()
        for part, start in enumerate(range(0, len(text) or 1, MAX_VALUE), 1):
            name = key if part == 1 else f"{key}.part{part}"
            pieces[legal_key(name)] = text[start : start + MAX_VALUE]
    return pieces


def params(folder: TrackedFolder) -> dict[str, str]:
    """Returns the settings that the run began with, even if it is first sent after a resume."""
    record = folder.record()
    if folder.is_group:
        typed = (text.partition("=") for text in record.get("overrides", []))
        values: dict[str, Any] = {key.lstrip("+"): value for key, _, value in typed}
    else:
        values = flatten(folder.read_settings())
        values |= {change["key"]: change["old"] for change in reversed(record.get("changes", []))}
    return fitted({key: value for key, value in values.items() if not key.startswith("tracking.")})


def tags(folder: TrackedFolder) -> dict[str, str]:
    record, notes, facts = folder.record(), folder.notes(), read(folder.path)
    values = {
        "mlflow.runName": notes.run_name[:MAX_KEY],
        "mlflow.user": facts.get("user"),
        "mlflow.source.name": "pipeline",
        "mlflow.source.type": "LOCAL",
        "pipeline.key": notes.key,
        "pipeline.folder": folder.path,
        "pipeline.status": record.get("status"),
        "pipeline.objective": record.get("objective_name") or None,
        "pipeline.stopped": (record.get("stopped") or {}).get("reason"),
        "pipeline.failure_kind": record.get("failure_kind"),
        "pipeline.error": record.get("error"),
        "pipeline.winner": record.get("winner"),
        "data.fingerprint": record.get("data_fingerprint") or None,
        "version.python": facts.get("python"),
    }
    for key in ("commit", "branch", "dirty"):
        values[f"mlflow.source.git.{key}"] = facts.get("git", {}).get(key)
    values |= {f"version.{name}": facts.get("packages", {}).get(name) for name in TAGGED_PACKAGES}
    values |= {f"plugin.{name}": origin for name, origin in facts.get("plugins", {}).items()}
    for label, verdict in record.get("verdicts", {}).items():
        values[f"verdict.{_plain(label)}"] = verdict
        values[f"against.{_plain(label)}"] = record.get("against", {}).get(
            label, record["baseline"]
        )
    if record.get("code"):
        # One tag for all files, since MLflow's store takes a transaction for each.
        values["code.sha256"] = json.dumps(record["code"])
    fork = record.get("fork") or (record.get("pins") or {}).get("fork")
    if fork:
        values |= {"fork.parent": fork["path"], "fork.parent_run_id": fork["run_id"]}
        values["fork.step"] = fork["step"]
        for change in fork["changes"]:
            values[f"fork.changed.{change['key']}"] = f"{change['old']} -> {change['new']}"
    for change in record.get("changes", []):
        key = f"changed.{change['key']}"
        values[key] = f"{values.get(key, change['old'])} -> {change['new']} (step {change['step']})"
    return fitted({key: value for key, value in (values | notes.tags).items() if value is not None})


def ranking(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns a row for each of a sweep's points, best first."""
    return [
        {
            "rank": place,
            **point["settings"],
            record["objective_name"]: point["mean"],
            "sd": point["sd"],
            "seeds": len(point["trials"]),
            "unfinished seeds": point.get("missing", 0),
            "trials": " ".join(point["trials"]),
        }
        for place, point in enumerate(record.get("ranking", []), 1)
    ]


def summary(record: Mapping[str, Any]) -> dict[str, float]:
    """Returns the kept weights' scores, since MLflow's tables show only a history's last value."""
    if record.get("status") not in ("finished", "pruned") and not record.get("winner"):
        return {}
    values = {"objective": record.get("objective"), "best/step": record.get("best_step")}
    for spec, metrics in record.get("metrics", {}).items():
        values |= {f"best/{spec}/{name}": value for name, value in metrics.items()}
    values |= _comparison_scores(record)
    return {key: float(value) for key, value in values.items() if value is not None}


def _comparison_scores(record: Mapping[str, Any]) -> dict[str, float | None]:
    """Returns each optimizer's mean test score on each experiment, and its speed-ups."""
    values = {}
    for experiment in record.get("experiments", []):
        for label, standing in experiment["optimizers"].items():
            key = f"{_plain(experiment['name'])}/{_plain(label)}/{experiment['metric']}"
            values[key] = (standing.get("test") or {}).get("mean")
    for label, speedup in record.get("speedups", {}).items():
        for name, found in (("speedup", speedup), ("speedup_in_time", speedup["time"] or {})):
            for end in ("ratio", "low", "high"):
                values[f"{name}/{_plain(label)}/{end}"] = found.get(end)
    return values


def _plain(name: str) -> str:
    """Spells out the signs in a comparison's names that MLflow refuses in a key."""
    return name.replace(", ", "/").replace("=", " ").replace("+", " plus ")
