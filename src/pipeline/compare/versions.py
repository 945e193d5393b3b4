"""The code and the versions that a comparison's runs were made with, from their records."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pipeline.compare.record import Comparison
from pipeline.compare.stages import Contest
from pipeline.errors import RunError
from pipeline.plugin.custom import Custom
from pipeline.record.code import pin_code_of
from pipeline.record.folder import RunFolder
from pipeline.record.locate import run_folders
from pipeline.sweep.mixed_code import accept_or_refuse, code_labels, counted_runs, unagreed_mix
from pipeline.tracking import provenance

PACKAGES = ("experiment-pipeline", "torch", "numpy", "pytorch-lightning")


def check_code(
    path: Path, comparison: Comparison, contests: Sequence[Contest], changed_code: bool
) -> None:
    """Pins today's code for every round, and refuses it if it is not what the old runs used."""
    pin_code_of(contest.entry.config for contest in contests)
    runs = counted_runs(run_folders(path), with_diverged=True)
    accepted = comparison.accepted_code
    comparison.accepted_code = accept_or_refuse(RunFolder(path), runs, accepted, changed_code)


def label_code(path: Path, comparison: Comparison, contests: Sequence[Contest]) -> None:
    """Notes which run had which code. A mix that the user never agreed to gets no verdict."""
    runs = counted_runs(run_folders(path), with_diverged=True)
    problem = unagreed_mix(RunFolder(path), runs, comparison.accepted_code)
    if problem:
        raise RunError(problem)
    labels = {folder.path: label for folder, label in code_labels(runs).items()}
    for contest in contests:
        for run in contest.runs.values():
            run.code = labels.get(path / run.folder, "")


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
