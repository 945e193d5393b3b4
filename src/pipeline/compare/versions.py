"""The versions that a comparison's runs were made with, from what each run recorded."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pipeline.compare.stages import Contest
from pipeline.plugin.custom import Custom
from pipeline.tracking import provenance

PACKAGES = ("experiment-pipeline", "torch", "numpy", "pytorch-lightning")


def versions_used(path: Path, contests: Sequence[Contest]) -> dict[str, list[str]]:
    """Of Python, the main libraries, the plugins in use, and the packages of named classes."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for contest in contests:
        names = ["python", *PACKAGES]
        for _, spec in contest.entry.config.specs():
            names.append(f"{spec.kind}.{spec.name}")
            if isinstance(spec, Custom):
                names.append(spec.import_path.partition(".")[0].replace("_", "-"))
        for run in contest.runs.values():
            facts = provenance.read(path / run.folder)
            known = facts | facts.get("packages", {}) | facts.get("plugins", {})
            for name in filter(known.get, names):
                found[name][str(known[name])] = None
    return {name: list(versions) for name, versions in found.items()}
