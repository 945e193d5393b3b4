"""Keeps one ranking or verdict to one version of the project's code."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from pipeline.errors import UserError
from pipeline.record import code
from pipeline.record.folder import RunFolder
from pipeline.record.result import Result

Runs = Mapping[RunFolder, Result]


def counted_runs(folders: Iterable[RunFolder], with_diverged: bool) -> Runs:
    """The runs whose training stands. One that crashed is tried again, so its code may be mended.

    A comparison counts a run that diverged against its optimizer.
    """
    counted = {}
    for folder in filter(RunFolder.holds_run, folders):
        result = folder.read_result()
        is_under_way = not result.is_done and result.steps > 0
        has_diverged = with_diverged and result.failure_kind == "diverged"
        if result.is_complete or is_under_way or has_diverged:
            counted[folder] = result
    return counted


def accept_or_refuse(
    group: RunFolder, runs: Runs, accepted: list[str], changed_code: bool
) -> list[str]:
    """Refuses to add trials with other code than these runs used, unless the user has agreed.

    Returns the digests of the earlier versions that the user has agreed to mix with today's.
    """
    users = {used: run for run, result in runs.items() for used in result.used_code.items()}
    outdated = [used for used, run in users.items() if code.changed_files(run, dict([used]))]
    if changed_code:
        return sorted(digest for _, digest in outdated)
    refused = [(file, digest) for file, digest in outdated if digest not in accepted]
    if refused:
        files = ", ".join(dict.fromkeys(file for file, _ in refused))
        raise UserError(
            f"{files} changed since the trials of {group} ran, so old and new trials would not be "
            f"comparable. Restore the code from {users[refused[0]]}/{code.FOLDER}, or start anew "
            f"in another folder. To mix them all the same: pipeline resume {group} --changed-code"
        )
    return accepted


def code_labels(runs: Runs, ignored: Collection[str] = ()) -> dict[RunFolder, str]:
    """Says for each run, as in "net.py@1a2b3c4d", which version it ran of each file that varies.

    A run that was resumed with other code has both versions, joined by a plus sign. Versions
    whose digests are `ignored` are left out. Empty if all runs ran the same code.
    """
    ran = {run: _digests_ran(result) for run, result in runs.items()}
    users: dict[str, dict[str, RunFolder]] = defaultdict(dict)
    for run, files in ran.items():
        for file, digests in files.items():
            users[file] |= {digest: run for digest in digests if digest not in ignored}
    names: dict[str, dict[str, str]] = {}
    for file, by_digest in users.items():
        if len(by_digest) > 1:
            # Copies that differ only in comments all go by the digest of the first.
            first: dict[str, str] = {}
            short = {
                digest: first.setdefault(code.version_of(run, file, digest), digest[: code.SHORT])
                for digest, run in by_digest.items()
            }
            if len(first) > 1:
                names[file] = short
    labels = {}
    for run, files in ran.items():
        parts = []
        for file in sorted(names.keys() & files.keys()):
            versions = [names[file][digest] for digest in files[file] if digest in names[file]]
            parts += [f"{file}@{'+'.join(dict.fromkeys(versions))}"] if versions else []
        if parts:
            labels[run] = " ".join(parts)
    return labels


def unagreed_mix(group: RunFolder, runs: Runs, accepted: Collection[str]) -> str | None:
    """Says so if runs have ended with different code, although the user never agreed to that.

    The pins prevent it, except for a module whose name is computed, or a trial resumed alone.
    """
    # Code that was mended after a crash is no such case.
    final = {run: result.model_copy(update={"code_changes": []}) for run, result in runs.items()}
    labels = code_labels(final, accepted)
    if not labels:
        return None
    examples = {label: run for run, label in labels.items()}
    listed = "; ".join(f"{run} ran {label}" for label, run in examples.items())
    return (
        f"The trials ran different code, so they are not comparable: {listed}. Start anew, or "
        f"accept that with: pipeline resume {group} --changed-code"
    )


def _digests_ran(result: Result) -> dict[str, list[str]]:
    """By file, in their order. Code that was replaced before any step was saved left no trace."""
    earlier = [change for change in result.code_changes if change["step"] > 0]
    return {
        file: [*(change["old"] for change in earlier if change["file"] == file), digest]
        for file, digest in result.used_code.items()
    }
