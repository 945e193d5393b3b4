"""A folder's params, tags and summary, fitted to MLflow's limits without loss or collision."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from pipeline.plugin.config import flatten
from pipeline.tracking import provenance
from pipeline.tracking.tracked import TrackedFolder

MAX_KEY = 250
MAX_VALUE = 6000
TAGGED_PACKAGES = ("experiment-pipeline", "torch", "pytorch-lightning", "hydra-core", "mlflow")


@functools.lru_cache(maxsize=4096)
def legal_key(name: str) -> str:
    """`MAP@k` becomes `MAP_k-` and a digest of the name, which keeps it apart from `MAP#k`."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    legal = re.sub(r"^\.\.", "_", "/".join(p if p.strip(".") else "_" for p in parts))
    if legal == name and len(name) <= MAX_KEY:
        return name
    return f"{legal[: MAX_KEY - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def fitted(values: Mapping[str, object]) -> dict[str, str]:
    """A long value goes on in KEY.part2, KEY.part3 and so on."""
    pieces = {}
    for key, value in values.items():
        # PostgreSQL refuses NUL, and every store refuses text that is not Unicode.
        text = str(value).replace("\0", "\\0").encode(errors="backslashreplace").decode()
        for part, start in enumerate(range(0, len(text) or 1, MAX_VALUE), 1):
            name = key if part == 1 else f"{key}.part{part}"
            pieces[legal_key(name)] = text[start : start + MAX_VALUE]
    return pieces


def params(folder: TrackedFolder) -> dict[str, str]:
    """The settings that the run began with, even if it is first sent after a resume."""
    record = folder.record()
    if folder.is_group:
        typed = (text.partition("=") for text in record.get("overrides", []))
        values: dict[str, Any] = {key.lstrip("+"): value for key, _, value in typed}
    else:
        values = flatten(folder.read_settings())
        values |= {change["key"]: change["old"] for change in reversed(record.get("changes", []))}
    return fitted({key: value for key, value in values.items() if not key.startswith("tracking.")})


def tags(folder: TrackedFolder) -> dict[str, str]:
    record, notes, facts = folder.record(), folder.notes(), provenance.read(folder.path)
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
    if record.get("code"):
        # One tag for all files, since MLflow's store takes a transaction for each.
        values["code.sha256"] = json.dumps(record["code"])
    for change in record.get("changes", []):
        key = f"changed.{change['key']}"
        values[key] = f"{values.get(key, change['old'])} -> {change['new']} (step {change['step']})"
    return fitted({key: value for key, value in (values | notes.tags).items() if value is not None})


def ranking(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A sweep's points, best first."""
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
    """The kept weights' figures. MLflow shows a history's last value, which is not theirs."""
    if record.get("status") not in ("finished", "pruned") and not record.get("winner"):
        return {}
    values = {"objective": record.get("objective"), "best/step": record.get("best_step")}
    for spec, metrics in record.get("metrics", {}).items():
        values |= {f"best/{spec}/{name}": value for name, value in metrics.items()}
    return {key: float(value) for key, value in values.items() if value is not None}
