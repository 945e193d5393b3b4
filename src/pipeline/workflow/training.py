"""The stages that train: a run, a sweep or a comparison."""

import argparse
import functools
import glob
import io
import os
from abc import abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from hydra.types import RunMode

from pipeline.core.config.compose import Composer, resolve
from pipeline.core.config.overrides import for_hydra, override_key, parse_override, quote
from pipeline.core.config.references import escape, map_text, texts
from pipeline.core.errors import RunError, UserError
from pipeline.core.machine import cuda_gpu_count
from pipeline.core.plugin.config import Config, TrackingOptions, flatten
from pipeline.core.plugin.imports import names_in
from pipeline.store.code import general_plugins
from pipeline.store.folder import RunFolder
from pipeline.store.history.listing import metrics
from pipeline.store.inputs import DIGEST_LENGTH, INPUTS_FILE, read_inputs
from pipeline.store.locate import find_latest, find_run, is_registered, run_folders
from pipeline.store.sweep import SweepSummary, as_stored, read_summary
from pipeline.store.trace import prepare_untraced
from pipeline.store.workflow import StageRecord, StageResult
from pipeline.sweep.folder import read_options
from pipeline.workflow.action import PENDING, Action, Description, Product
from pipeline.workflow.job import locked
from pipeline.workflow.stage import Stage, is_launcher, override_with_paths
from pipeline.workflow.states import digest_of, path_name

_OWN_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
# A folder that a trainer, a monitor or an exporter names is one that it writes into.
_KEYS_WITH_FOLDERS = ("data.", "eval.", "model.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.")


def raising(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Returns a parser of the same words that raises for a mistake, where a command's exits."""
    return _Parser(parents=[parser], add_help=False)


def project_tracking(overrides: Sequence[str]) -> TrackingOptions:
    """Returns the project's `tracking` options, although the rest of its config may be open."""
    return read_options(TrackingOptions, Composer().compose(overrides), "tracking")


def pinned_run(name: str, store: str | None = None) -> str:
    """Returns what `latest` or an alias means now, so that it cannot move while a stage runs."""
    if name == "latest":
        # A workflow's own run would otherwise be the latest, and its next run would start from it.
        return find_latest(ended=True, with_workflows=False).as_posix()
    if is_registered(name):
        from pipeline.store.tracking.registry import pin

        return pin(name, store)
    return name


def settings_of(config: Config) -> dict[str, Any]:
    """Returns all that the config decides, with references in place of the environment's values."""
    references = config.origin.references
    settings = flatten(map_text(config.as_dict(), lambda key, text: references.get(key, text)))
    del settings["tracking.uri"]
    # A default gives way where the same value, once chosen, does not.
    chosen = [key for key in config.origin.picked if key not in ("seed", "tracking.uri")]
    return settings | {"the order of the modifiers": list(config.modifier), "chosen": chosen}


def named_paths(settings: dict[str, Any]) -> list[str]:
    """Returns the paths that settings name, since a plugin may take one under any key."""
    paths = []
    for key, text in texts(settings).items():
        path = os.path.expanduser(text)  # noqa: PTH111
        if key.startswith("tracking.") or key.endswith(".name") or "\0" in path:
            continue
        if os.path.isfile(path):  # noqa: PTH113 (Path raises for a long text.)
            paths.append(path)
        elif key.startswith(_KEYS_WITH_FOLDERS) and key != "model.init_from":
            is_folder = os.path.isdir(path) and not Path.cwd().is_relative_to(Path(path).resolve())  # noqa: PTH112
            is_pattern = glob.escape(path) != path and any(glob.iglob(path, recursive=True))  # noqa: PTH207
            if is_folder or is_pattern:
                paths.append(path)
    return paths


class _Training(Action):
    can_resume = True
    _sources: Sequence[str | None] = ()
    """What a sweep was given as `model.init_from`, before it put folders in place of names."""

    @functools.cached_property
    def words(self) -> list[str]:
        """Its words without those for the launcher, which take the place of the workflow's."""
        words = [override_with_paths(word, self.request.paths) for word in self.stage.words]
        for key in set(map(override_key, words)) & set(_OWN_KEYS):
            raise UserError(f"{key}: the workflow chooses a stage's folder. Leave it out.")
        own = list(filter(is_launcher, words))
        self.launcher = own or self.launcher
        shared = set(map(override_key, self.request.tracking))
        kept = [word for word in words if word not in own and override_key(word) not in shared]
        return [*kept, *self.request.tracking]

    @abstractmethod
    def compose(self) -> list[Any]:
        """Sets `configs`, and returns what else decides the result."""

    def describe(self) -> Description:
        others = self.compose()
        sources = {*self._sources} or {config.model.init_from for config in self.configs}
        if any(source and pinned_run(source, self._store) != source for source in sources):
            if len(sources) > 1:
                raise UserError("model.init_from: sweep over folders or versions, which stay.")
            pinned = pinned_run(str(sources.pop()), self._store)
            self.words = [word for word in self.words if override_key(word) != "model.init_from"]
            self.words.append(f"model.init_from={quote(pinned)}")
            others = self.compose()
        all_settings = list(map(settings_of, self.configs))
        shown: dict[str, Any] = {}
        for key in dict.fromkeys(key for each in all_settings for key in each if key != "chosen"):
            values = list({repr(each.get(key)): each.get(key) for each in all_settings}.values())
            shown[key] = values if values[1:] else values[0]
        parents = {config.model.init_from: None for config in self.configs}
        shown["the run in model.init_from"] = [self._parent(name) for name in parents if name]
        shown["the plugins that act on every run"] = general_plugins()
        paths = [path for config in self.configs for path in named_paths(config.as_dict())]
        return Description(shown, [all_settings, others], list(dict.fromkeys(paths)))

    @property
    def _store(self) -> str | None:
        return self.configs[0].tracking.uri

    def _parent(self, source: str) -> str:
        if self.request.is_upstream(source) or Path(source).is_file():
            return ""
        try:
            return self.states.of(f"model {find_run(source, ended=True).path}")
        except UserError as error:
            raise UserError(f"model.init_from: {error}") from error

    def can_continue(self, attempt: StageRecord) -> bool:
        """A run that the user has resumed with other settings or code is no longer this stage."""
        try:
            results = [run.read_result() for run in run_folders(Path(attempt.folder))]
        except UserError:
            return False
        return not any(result.changes or result.code_changes for result in results)

    def found_inputs(self, folder: Path, written: Collection[str]) -> dict[str, str | None]:
        """The runs' own records have the very bytes of their code, and what their ranks read."""
        runs = list(run_folders(folder))
        results = [run.read_result() for run in runs]
        found: dict[str, str | None] = {}
        for result in results:
            found |= dict.fromkeys(map(path_name, result.unused_code))
        for result in results:
            found |= {path_name(file): d[:DIGEST_LENGTH] for file, d in result.used_code.items()}
        for run in runs:
            for file, listed in read_inputs(run.path / INPUTS_FILE).items():
                is_own = not listed or listed.is_written or path_name(file) in written
                if listed and listed.digest and not (is_own or self.request.is_upstream(file)):
                    found[path_name(file)] = listed.digest
        return found

    def _gpus(self) -> AbstractContextManager[None]:
        """Lets one stage at a time use this machine's GPUs, since each would take the first."""
        is_local = not any(override_key(word) == "hydra/launcher" for word in self.launcher)
        if is_local and self.configs[0].trainer.can_use_gpus() and cuda_gpu_count():
            return locked("gpus", "Another stage is using the GPUs. Waiting for it.")
        return nullcontext()


def _read_train_words(words: Sequence[str]) -> tuple[Composer, list[str], bool]:
    """Returns the composer that the flags ask for, the overrides, and whether there is a -m."""
    parser = _Parser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    arguments = parser.parse_intermixed_args(words)
    composer = Composer(arguments.config_dir, arguments.config_name)
    return composer, for_hydra(composer.in_our_keys(arguments.overrides)), arguments.multirun


def lacking_keys(branches: Sequence[Stage]) -> list[set[str]]:
    """Returns the keys that each branch of a `train` stage sets, and only other branches have."""
    from pipeline.sweep.conditions import ConditionalKeys
    from pipeline.sweep.ranking import key_of, may_choose_group
    from pipeline.sweep.space import grid, read_arguments

    points = []
    for stage in branches:
        paths = dict.fromkeys(stage.references("stage"), PENDING)
        words = [override_with_paths(word, paths) for word in stage.words]
        composer, overrides, _ = _read_train_words(words)
        # A branch may itself sweep over choices, and then it needs the keys of each.
        groups = [text for text in overrides if may_choose_group(key_of(text))]
        values = [text for text in overrides if text not in groups]
        chosen = grid(read_arguments(None, groups, composer.loader))
        points.append([[*choices, *values] for choices in chosen])
    keys = ConditionalKeys(composer.compose, [point for own in points for point in own])
    kept = ({key_of(text) for point in own for text in keys.applied_to(point)} for own in points)
    return [set(keys.keys) - own for own in kept]


class Train(_Training):
    def compose(self) -> list[Any]:
        composer, overrides, is_multirun = _read_train_words(self.words)
        self._composer, self._overrides = composer, overrides
        is_sweep = is_multirun or any(
            parse_override(text).is_sweep_override() or override_key(text) == "hydra/sweeper"
            for text in overrides
        )
        if not is_sweep:
            composed = composer.compose([*overrides, f"hydra.run.dir={PENDING}"])
            is_sweep = composed.hydra.mode is RunMode.MULTIRUN
        self.launches_trials = is_sweep
        if not is_sweep:
            self.configs = [resolve(composed)]
            return []
        from pipeline.sweep.start import preview_sweep

        with redirect_stdout(io.StringIO()):  # The sweep says the same again if it runs.
            preview = preview_sweep(composer, [*overrides, *self.launcher], Path(PENDING))
        self._sources = preview.sources
        self.configs, self.counts_config_files = preview.configs, preview.is_sample
        return [preview.sweeper, overrides if preview.is_sample else []]

    def describe(self) -> Description:
        description = super().describe()
        if self.counts_config_files:  # The sample may lack some values of a swept path.
            for override in map(parse_override, self._overrides):
                if override.is_choice_sweep():
                    values = [str(value) for value in override.sweep_iterator()]
                    description.paths += named_paths({override.key_or_group: values})
        return description

    def can_continue(self, attempt: StageRecord) -> bool:
        folder = RunFolder(attempt.folder)
        if not super().can_continue(attempt):
            return False
        if self.launches_trials and folder.record_file:
            stored = {text for text in read_summary(folder.path).overrides if not is_launcher(text)}
            return stored == set(map(as_stored, self._overrides))
        return True

    def run(self, folder: Path) -> Product:
        with self._gpus():
            if self.launches_trials:
                self._sweep(folder)
            else:
                self._train(RunFolder(folder))
        run = find_run(folder)
        result = run.read_result()
        exports = [f"{name}/{kind}" for name, paths in result.exports.items() for kind in paths]
        settings = self.request.without_paths(run.read_settings() | {"tracking": None})
        content = [self.states.of(f"model {run.path}"), settings, result.fingerprints, exports]
        # A sweep's objective is its best point's mean over the seeds.
        objective = read_summary(folder).objective if self.launches_trials else result.objective
        scores = metrics(dict(result))
        made = StageResult(
            path=Path(os.path.relpath(run.path)).as_posix(),
            digest=digest_of(content),
            scores={name: value for name, value in scores.items() if not name.endswith("/rows")},
            objective_name=result.objective_name,
            objective=objective,
            direction=result.direction,
            data_fingerprint=result.data_fingerprint,
        )
        files = [run.path / path for paths in result.exports.values() for path in paths.values()]
        return Product(
            made, [path_name(folder, "model"), *map(path_name, [run.config_file, *files])]
        )

    def _train(self, folder: RunFolder) -> None:
        from pipeline.api.commands import run_composed

        # A loader's spawned workers import these.
        prepare_untraced([*names_in(texts(self.configs[0].as_dict()).values())])
        if folder.holds_run():
            from pipeline import run

            # config.yaml does not keep the credentials.
            run.resume(folder, [text for text in self._overrides if as_stored(text) != text])
        else:
            overrides = [*self._overrides, f"hydra.run.dir={quote(escape(str(folder.path)))}"]
            run_composed(self._composer, self._composer.compose(overrides))

    def _sweep(self, folder: Path) -> None:
        from pipeline.sweep.start import run_sweep

        overrides = [*self._overrides, *self.launcher, f"hydra.sweep.dir={quote(str(folder))}"]
        run_sweep(self._composer, overrides, is_resume=RunFolder(folder).record_file is not None)
        summary = read_summary(folder)
        if summary.status != "finished" and not _has_only_diverged(folder, summary):
            raise RunError(summary.error or "The sweep was stopped before all trials had ended.")


def _has_only_diverged(folder: Path, summary: SweepSummary) -> bool:
    """Returns whether all went well but for rates that were too high, which a sweep is to find."""
    usual = SweepSummary()
    usual.close(has_succeeded=False)
    if summary.error != usual.error or not summary.winner:
        return False
    winner = RunFolder(folder / summary.winner)
    asked = winner.read_settings().get("exporter") or {}
    exported = {kind for paths in winner.read_result().exports.values() for kind in paths}
    failures = {trial.failure_kind for trial in summary.trials} - {None}
    return failures == {"diverged"} and (not exported or exported >= asked.keys())


class Compare(_Training):
    launches_trials = True
    counts_config_files = True

    def compose(self) -> list[Any]:
        from pipeline.compare.command_line import parse_arguments
        from pipeline.compare.plan import plan
        from pipeline.compare.request import sort_arguments

        words = self.words
        request, output = parse_arguments(_Parser(add_help=False), [*words, *self.launcher])
        if output:
            raise UserError("-o: the workflow chooses a stage's folder. Leave it out.")
        self._request, composer = request, Composer(request.config_dir)
        arguments = sort_arguments(composer, request.optimizers, request.overrides)
        entries = [e for each in plan(composer, arguments, request.workloads) for e in each.entries]
        self.configs = [entry.config for entry in entries]
        spaces = [[entry.workload, entry.label, entry.space.sweeps] for entry in entries]
        return [spaces, request.trials, request.seeds, words]

    def can_continue(self, attempt: StageRecord) -> bool:
        record = RunFolder(attempt.folder).record_file
        is_extended = record and dict(RunFolder(attempt.folder).read_state()).get("earlier_budgets")
        return super().can_continue(attempt) and not is_extended

    def run(self, folder: Path) -> Product:
        from pipeline.compare.start import resume_comparison, start_comparison

        with self._gpus():
            if RunFolder(folder).record_file:
                secret = [text for text in self._request.overrides if as_stored(text) != text]
                resume_comparison(folder, [*secret, *self.launcher])
            else:
                start_comparison(self._request, folder)
        return self.product_at(folder, kind="comparison")
