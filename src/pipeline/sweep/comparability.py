"""Checks that the trials of one ranking share their config, their data and their code.

Each `check_` function refuses before training. Each `mixed_` function looks again at the end, for
what changed while the trials ran.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from pipeline.components.evaluation.specs import changed_eval_file
from pipeline.core.config.overrides import parse_override
from pipeline.core.config.stored import CHECKSUM, changed_variables, differences, to_stored
from pipeline.core.console import warn_once
from pipeline.core.credentials import hide_credentials
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import DEFAULT_OBJECTIVE, TRAINING_LOSS, Config
from pipeline.core.plugin.custom import Custom
from pipeline.report.page import as_command
from pipeline.store import code
from pipeline.store.folder import RunFolder
from pipeline.store.frames import FRAMES
from pipeline.store.inputs import differing_input, splits_differ
from pipeline.store.result import Result
from pipeline.store.sweep import TrialRecord
from pipeline.sweep.folder import JobMaker, SweepFolder, TrialJob
from pipeline.sweep.preload import DataCache, import_training
from pipeline.sweep.ranking import key_of, label
from pipeline.sweep.space import sample

Runs = Mapping[RunFolder, Result]
SPLIT_ADVICE = (
    "because a warm start never holds out a row that its parent trained on. To rank them on the "
    "same rows, set data.validation and data.test to files of rows that no parent has seen, or "
    "sweep each value of model.init_from in a folder of its own."
)


def check_config(folder: SweepFolder, maker: JobMaker, is_resume: bool) -> None:
    """Refuses an edit of a recipe or a preset that has changed what an old point means."""
    for trial, config in _with_configs(_sample_of_begun(folder), maker):
        changes = [] if is_resume else changed_variables(folder.run(trial).read_stored(), config)
        if changes:
            raise UserError(
                f"{changes[0]['key'].removesuffix(CHECKSUM)} is read from the environment, where "
                f"its value has changed since {folder} began. Set it back, or choose another "
                f"folder. If it is only a new password, go on with `pipeline resume {folder}`."
            )
        if key := next(edited_keys(folder.run(trial), config), None):
            problem = f"the config of {folder} has been edited since it began"
            point = label(trial.overrides, maker.varying) or f"trial {trial.folder}"
            raise UserError(
                f"Old and new trials would not be comparable: {problem} ({key}, at {point}). "
                "Undo the edit, or choose another folder."
            )


def _sample_of_begun(folder: SweepFolder) -> list[TrialRecord]:
    begun = [trial for trial in folder.trials.values() if _has_begun(folder, trial)]
    return [begun[index] for index in sample([trial.overrides for trial in begun])]


def _has_begun(folder: SweepFolder, trial: TrialRecord) -> bool:
    """Whether a trial's config is fixed. One that failed before reading its data starts anew."""
    if trial.status == "failed":
        return bool(folder.run(trial).read_result().data_fingerprint)
    return trial.status != "pending"


def check_losses(folder: SweepFolder, configs: Sequence[Config]) -> None:
    """Refuses to rank by the loss where that is another measure at each point."""
    # A comparison's list is not ranked as a whole, and a stored sweep goes on as it began.
    has_begun = any(_has_begun(folder, trial) for trial in folder.trials.values())
    if folder.summary.kind == "list" or has_begun:
        return
    losses = {repr(config.model.loss) for config in configs if config.objective.endswith("/loss")}
    if len(losses) > 1:
        raise UserError(
            "model.loss varies, so the points' losses are different measures and cannot be ranked. "
            "Set an objective that they share, such as objective=validation/accuracy or "
            "objective=validation/rmse."
        )


def check_data(folder: SweepFolder, maker: JobMaker, cache: DataCache) -> None:
    """Loads each data set that old trials trained on, and refuses one that has changed."""
    random: set[str] = set()
    for trial, config in _with_configs(_one_for_each_data_set(folder), maker):
        import_training(config)
        from pipeline.components.data.input_files import changed_input, way_around
        from pipeline.components.models.build import load_data

        # With the stored schema, new trials are preprocessed as the old ones were.
        schema, result = folder.run(trial).read_schema(), folder.run(trial).read_result()
        # The cache hides a fault in the user's code, so loading again raises it.
        data = cache.get(config, schema) or load_data(config, schema)
        is_same = data.fingerprint == result.data_fingerprint or _is_random(config, random)
        changed = changed_input(folder.run(trial), data.files_read)
        advice = way_around(changed, data.files_read)
        changed = changed or (changed_eval_file(config, result) if is_same else data.source)
        if changed is not None:
            raise UserError(
                f"The data has changed since {folder} began ({config.hide(changed)}), so old "
                "and new trials would not be comparable. Put it back, or start anew in another "
                f"folder.{config.hide(advice)}"
            )


def check_frame(folder: SweepFolder, overrides: Sequence[str]) -> None:
    """Refuses another DataFrame, which would pass for one more value of data.path."""

    def paths(texts: Iterable[str]) -> set[str]:
        return {str(parse_override(text).value()) for text in texts if key_of(text) == "data.path"}

    begun = [trial for trial in folder.trials.values() if trial.status != "pending"]
    old = paths({text for trial in begun for text in trial.overrides})
    new = paths(overrides)
    has_frame = any(Path(path).parent == FRAMES for path in old | new)
    # A list names its data in each point, and not among the overrides that all of them share.
    if begun and has_frame and old != new and folder.summary.kind != "list":
        raise UserError(
            f"The data has changed since {folder} began: it is not the same DataFrame, so old and "
            "new trials would not be comparable. Give the same rows, or choose another "
            "hydra.sweep.dir."
        )


def mixed_data(folder: SweepFolder, maker: JobMaker) -> str | None:
    """Returns the problem if trials that name the same data have read different content."""
    changed_file = differing_input(map(folder.run, folder.trials.values()))
    if changed_file:
        return (
            f"{changed_file} changed while the trials ran, so the ranking does not hold. Start "
            "anew, on data that stays as it is."
        )
    examples = _one_for_each_data_set(folder)
    if len(examples) < 2:
        return None
    from pipeline.components.models.build import data_key

    first: dict[tuple[str, str | None], tuple[str, TrialRecord]] = {}
    random: set[str] = set()
    for trial, config in _with_configs(examples, maker):
        names = {f"eval.{name}": spec.path for name, spec in config.eval.items()}
        names["data"] = data_key(config)
        for key, fingerprint in folder.run(trial).read_result().fingerprints.items():
            before, other = first.setdefault((key, names.get(key)), (fingerprint, trial))
            if before != fingerprint and not (key == "data" and _is_random(config, random)):
                return (
                    f"Trials {other.folder} and {trial.folder} read different rows for `{key}`, so "
                    "the ranking does not hold. Start anew, on data that stays as it is."
                )
    return None


def check_splits(
    folder: SweepFolder, maker: JobMaker, jobs: Sequence[TrialJob], cache: DataCache
) -> None:
    """Refuses values of `model.init_from` that would be scored on different held-out rows."""
    # The workloads in a comparison's list are not ranked against each other.
    if folder.summary.kind == "list" or not maker.pins.parents:
        return
    old = [config for _, config in _with_configs(_sample_of_begun(folder), maker)]
    by_data: dict[str, dict[str | None, Config]] = defaultdict(dict)
    for config in [*old, *(job.config for job in jobs)]:
        rows = _rows_named(config.data.model_dump(mode="json"))
        by_data[rows].setdefault(config.model.init_from, config)
    for by_source in by_data.values():
        if len(by_source) < 2:
            continue
        sources: dict[bytes, str] = {}
        for source, config in by_source.items():
            import_training(config)
            try:
                data = cache.get(config)
            except UserError:  # The data may lie on the cluster alone. `mixed_splits` checks later.
                continue
            if data and data.row_splits:
                sources.setdefault(data.row_splits.splits.tobytes(), source or "null")
        if len(sources) > 1:
            listed = " and ".join(sources.values())
            raise UserError(
                f"model.init_from: {listed} would be scored on different rows, {SPLIT_ADVICE}"
            )


def mixed_splits(folder: SweepFolder) -> str | None:
    """Returns the problem if trials that `check_splits` could not check held out other rows."""
    pins = folder.summary.pins
    if folder.summary.kind == "list" or pins is None or not pins.parents:
        return None
    by_data: dict[str, list[RunFolder]] = defaultdict(list)
    for trial in folder.trials.values():
        if trial.status == "finished":
            run = folder.run(trial)
            by_data[_rows_named(run.read_settings()["data"])].append(run)
    if any(map(splits_differ, by_data.values())):
        return f"The trials were scored on different rows, {SPLIT_ADVICE}"
    return None


def _rows_named(data: Mapping[str, object]) -> str:
    """Returns a key that is equal for data settings that ask for the same rows and splits."""
    return repr(sorted(item for item in data.items() if item[0] not in ("batch_size", "shuffle")))


def _is_random(config: Config, found: set[str]) -> bool:
    """Whether the data differs on each load, as when it is augmented by an unseeded generator.

    Every trial then has a fingerprint of its own, so `found` keeps the keys of such data.
    """
    from pipeline.components.models.build import data_key, load_data

    if not isinstance(config.data, Custom):
        return False
    if data_key(config) in found:
        return True
    try:
        differs = load_data(config).fingerprint != load_data(config).fingerprint
    except UserError:  # The data may lie on the cluster alone.
        return False
    if differs:
        found.add(data_key(config))
        warn_once(
            "your data gives other rows on each load, so a change to it would go unnoticed. Seed "
            "its generator, or draw from the global one of NumPy or torch."
        )
    return differs


def _one_for_each_data_set(folder: SweepFolder) -> list[TrialRecord]:
    found: dict[str, TrialRecord] = {}
    for trial in folder.trials.values():
        # A trial that failed at its start has no fingerprint.
        fingerprints = trial.status != "pending" and folder.run(trial).read_result().fingerprints
        if fingerprints:
            found.setdefault(repr(fingerprints), trial)
    return list(found.values())


def _with_configs(
    trials: list[TrialRecord], maker: JobMaker
) -> Iterator[tuple[TrialRecord, Config]]:
    for trial in trials:
        try:
            config = maker.job(trial.overrides, trial.number, trial.folder).config
        except UserError:  # Its preset or its plugin is gone, so no new trial can share it.
            continue
        yield trial, config


def edited_keys(run: RunFolder, config: Config) -> Iterator[str]:
    """Yields the keys that the user has edited since the run began.

    Keys that the sweep, the run's start or a resume of that one trial has set are left out.
    """
    decided = {"tracking.run_name", *(change["key"] for change in run.read_result().changes)}
    if config.trainer.threads is None:
        decided.add("trainer.threads")
    source = config.model.init_from
    if source and not RunFolder(source).holds_run():
        decided.add("model.init_from")  # A name such as `latest` is stored as the run it meant.
    decided |= {f"model.{k}" for k, v in config.model.pinned() if v != getattr(config.model, k)}
    for change in differences(run.read_stored(), config):
        lacks_validation = (change["old"], change["new"]) == (TRAINING_LOSS, DEFAULT_OBJECTIVE)
        if change["key"] not in decided and not lacks_validation:
            yield change["key"]
    # A model that decides the optimizer may decide otherwise in a later release.
    old, new = run.read_stored()["optimizer"], to_stored(config)["optimizer"]
    if old["name"] == new["name"] and len(old.get("groups", ())) != len(new.get("groups", ())):
        yield "optimizer.groups"


def check_code(folder: SweepFolder, changed_code: bool, hint: str) -> None:
    """Refuses code that differs from what the trials ran, unless the user has agreed to it."""
    summary = folder.summary
    runs = counted_runs(map(folder.run, folder.trials.values()), summary.kind == "list")
    group = RunFolder(folder.path)
    summary.accepted_code = require_same_code(
        group, runs, summary.accepted_code, changed_code, hint
    )


def label_code(folder: SweepFolder) -> str | None:
    """Notes which trial ran which code. Returns the problem if the user never agreed to a mix."""
    runs = counted_runs(map(folder.run, folder.trials.values()), folder.summary.kind == "list")
    labels = {run.path: text for run, text in code_labels(runs).items()}
    for trial in folder.trials.values():
        trial.code = labels.get(folder.path / trial.folder, "") if labels else ""
    if not labels:
        return None
    return mixed_code(RunFolder(folder.path), runs, folder.summary.accepted_code)


def counted_runs(folders: Iterable[RunFolder], with_diverged: bool) -> Runs:
    """Returns the runs whose training will be kept, and whose code therefore matters.

    A run that crashed is tried again, so its code may be mended. A comparison passes
    `with_diverged`, since it counts a run that diverged against its optimizer.
    """
    counted = {}
    for folder in filter(RunFolder.holds_run, folders):
        result = folder.read_result()
        is_under_way = not result.is_done and result.steps > 0
        has_diverged = with_diverged and result.failure_kind == "diverged"
        if result.is_complete or is_under_way or has_diverged:
            counted[folder] = result
    return counted


def changed_code_command(group: RunFolder, arguments: Sequence[str] = ()) -> str:
    """Returns the command that resumes with these arguments and accepts today's code."""
    words = [str(group), *map(hide_credentials, arguments), "--changed-code"]
    return as_command(["pipeline", "resume", *words])


def require_same_code(
    group: RunFolder, runs: Runs, accepted: list[str], changed_code: bool, hint: str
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
            f"in another folder. To mix them all the same: {hint}"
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


def mixed_code(group: RunFolder, runs: Runs, accepted: Collection[str]) -> str | None:
    """Returns the problem if runs ended with different code that the user never accepted.

    Pinning prevents that, except for a module whose name is computed or a trial resumed alone.
    """
    # Only the final versions count, since code may be mended after a crash.
    final = {run: result.model_copy(update={"code_changes": []}) for run, result in runs.items()}
    labels = code_labels(final, accepted)
    if not labels:
        return None
    examples = {label: run for run, label in labels.items()}
    listed = "; ".join(f"{run} ran {label}" for label, run in examples.items())
    return (
        f"The trials ran different code, so they are not comparable: {listed}. Start anew, or "
        f"accept that with: {changed_code_command(group)}"
    )


def _digests_ran(result: Result) -> dict[str, list[str]]:
    """Returns each file's versions in order, leaving out any replaced before a step was saved."""
    earlier = [change for change in result.code_changes if change["step"] > 0]
    return {
        file: [*(change["old"] for change in earlier if change["file"] == file), digest]
        for file, digest in result.used_code.items()
    }
