"""Starts a sweep for `pipeline train -m`, for `pipeline resume`, or from a list of points."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from pipeline.core.compat.hydra import Callbacks, as_current, needs_run_job
from pipeline.core.config.choices import GRID, PRIMARY_CONFIG, SEARCH, GridOptions, SearchOptions
from pipeline.core.config.compose import Composer
from pipeline.core.config.overrides import parse_override, quote, quote_plain_text
from pipeline.core.console import short_path
from pipeline.core.credentials import has_hidden_credentials
from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.config import Config, Fork, flatten
from pipeline.core.plugin.registry import KINDS, project_on_path
from pipeline.store.code import pinned_code
from pipeline.store.folder import COMPARISON_FILE, SWEEP_FILE, RunFolder
from pipeline.store.lineage import SweepPins, find_parent
from pipeline.store.sweep import SweepSummary, TrialRecord, as_stored, read_summary
from pipeline.sweep.comparability import changed_code_command, check_frame
from pipeline.sweep.conditions import has_key, settings_of
from pipeline.sweep.driver import Driver, show_outcome
from pipeline.sweep.folder import JobMaker, SweepFolder, open_folder, read_options
from pipeline.sweep.forks import fork_source, pin_fork
from pipeline.sweep.grid import Grid, Sweeper
from pipeline.sweep.other_sweepers import run_other_sweeper
from pipeline.sweep.ranking import key_of, varied_settings, varying_keys
from pipeline.sweep.search import Search
from pipeline.sweep.space import check_size, choices, grid, read_arguments, sample
from pipeline.sweep.task import TrialTask


class Variant(NamedTuple):
    """A part of a sweep whose recipe or presets give it its own `hydra.sweeper` node."""

    pinned: dict[str, str]
    """The choice that stands for each swept group, as `experiment=a` does for `experiment=a,b`."""
    settings: dict[str, Any]


def multirun(composer: Composer, overrides: Sequence[str], **options: Any) -> int:
    """Does what `run_sweep` does, and returns the exit status."""
    return 0 if read_summary(run_sweep(composer, overrides, **options)).status == "finished" else 1


def run_sweep(
    composer: Composer,
    overrides: Sequence[str],
    *,
    is_resume: bool = False,
    changed_code: bool = False,
    fork: Fork | None = None,
) -> Path:
    """Runs a sweep and returns its folder, whether or not trials failed.

    With `fork`, each trial is a fork of the run from which the composer takes its defaults.
    """
    master, arguments = _compose_master(composer, overrides), _task_overrides(overrides)
    kind = _kind_of(master)
    if fork and kind == "other":
        raise UserError("hydra/sweeper: a sweep of forks is a grid, or hydra/sweeper=search.")
    with _opened(composer, master, overrides, kind, is_resume, fork) as driver:
        variants = _variants(driver.maker, overrides)
        _require_one_sweeper(variants, arguments, kind == "grid")
        if kind == "other":
            run_other_sweeper(driver, arguments)
        else:
            sweeper = _create_sweeper(driver.folder, driver.maker, arguments, variants, is_resume)
            with fork_source(driver.folder, driver.maker, sweeper, changed_code):
                driver.run(sweeper, changed_code)
            show_outcome(driver.folder, sweeper.trials, sweeper.examples[0].config.tracking)
    return driver.folder.path


class Preview(NamedTuple):
    configs: list[Config]
    is_sample: bool
    """Whether the sweep has further trials, which `configs` only stand for."""
    sweeper: list[dict[str, Any]]
    """Its `hydra.sweeper` nodes."""
    sources: list[str]
    """The values of `model.init_from` as they were given. `configs` have them pinned."""


def preview_sweep(composer: Composer, overrides: Sequence[str], path: Path) -> Preview:
    """Composes and validates a sweep's trials. It reads no data, and does not create `path`."""
    overrides = [*overrides, _in_folder(path)]
    master, arguments = _compose_master(composer, overrides), _task_overrides(overrides)
    folder, maker = SweepFolder(path), JobMaker(composer, master)
    kind = _kind_of(master)
    folder.summary = folder.summary.model_copy(update={"kind": kind})
    variants = _variants(maker, overrides)
    _require_one_sweeper(variants, arguments, kind == "grid")
    nodes = [variant.settings for variant in variants]
    if kind == "other":  # Only that sweeper knows what its expressions mean.
        fixed = [text for text in arguments if not parse_override(text).is_sweep_override()]
        return Preview([maker.job(fixed).config], True, nodes, list(maker.pins.parents))
    sweeper = _create_sweeper(folder, maker, arguments, variants, is_resume=False)
    is_sample = kind == "search" or sweeper.total > len(sweeper.examples)
    configs = [job.config for job in sweeper.examples]
    return Preview(configs, is_sample, nodes, list(maker.pins.parents))


def _variants(maker: JobMaker, overrides: Sequence[str]) -> list[Variant]:
    """Divides a sweep by the recipes and presets that set `hydra.sweeper` differently."""
    composer, settings = maker.composer, _sweeper_settings(maker.master)

    def settings_with(pinned: dict[str, str]) -> dict[str, Any]:
        texts = [pinned.get(text, text) for text in overrides]
        try:
            return _sweeper_settings(_compose_master(composer, texts))
        except UserError:  # The check of the trials reports it, and names the point.
            return settings

    variants = [Variant({}, settings)]
    if maker.pins.split_version < 2:  # A sweep of that age began with its first recipe's settings.
        return variants
    for text in _task_overrides(overrides):
        options = _group_choices(composer, text)
        if any(settings_with({text: option}) != settings for option in options[1:]):
            pins = [variant.pinned | {text: option} for variant in variants for option in options]
            variants = [Variant(pinned, settings_with(pinned)) for pinned in pins]
    return variants


def _sweeper_settings(master: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(master.hydra.sweeper))


def _require_one_sweeper(variants: list[Variant], arguments: list[str], is_grid: bool) -> None:
    """Refuses recipes that ask for different sweepers. Only a grid can join several spaces."""

    def shared(settings: dict[str, Any]) -> dict[str, Any]:
        typed = set(map(key_of, arguments))
        params = flatten(settings.get("params") or {})
        own = {key: value for key, value in params.items() if key_of(key) not in typed}
        return settings | {"params": None if is_grid else own}

    first, *others = variants
    for other in others:
        ours, theirs = shared(first.settings), shared(other.settings)
        differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        if differing:
            key = "hydra/sweeper" if "_target_" in differing else f"hydra.sweeper.{differing[0]}"
            names = " and ".join(" ".join(each.pinned.values()) for each in (first, other))
            raise UserError(
                f"{names} differ in {key}, and this sweep can have only one. Set it on the "
                "command line, or give each a sweep of its own."
            )


def _create_sweeper(
    folder: SweepFolder,
    maker: JobMaker,
    arguments: list[str],
    variants: list[Variant],
    is_resume: bool,
) -> Sweeper:
    schema = SearchOptions if folder.summary.kind == "search" else GridOptions
    options = read_options(schema, maker.master, "hydra.sweeper")
    loader = maker.composer.loader
    sweeper: Sweeper
    if isinstance(options, SearchOptions):
        sweeper = Search(folder, maker, options, read_arguments(options.params, arguments, loader))
    else:
        retried = ("error", "diverged") if is_resume else ()
        points = []
        for pinned, settings in variants:
            texts = [pinned.get(text, text) for text in arguments]
            points += grid(read_arguments(settings.get("params"), texts, loader))
        conditional = maker.conditional_keys(points)
        if conditional.keys:  # Points that differed only in such a key are now one.
            kept = (tuple(conditional.applied_to(point)) for point in points)
            points = list(map(list, dict.fromkeys(kept)))
        maker.varying = varying_keys(points)
        if not folder.trials:
            maker.choose_trainer([points[index] for index in sample(points)])
        folds = [maker.folds(point) for point in points]
        check_size(sum(map(len, folds)))
        points = [[*point, *fold] for point, own in zip(points, folds, strict=True) for fold in own]
        sweeper = Grid(folder, maker, points, retried)
    sweeper.export = options.export
    sweeper.batch_size = options.max_batch_size or sweeper.batch_size
    return sweeper


def run_points(
    composer: Composer,
    points: Sequence[Sequence[str]],
    path: Path,
    overrides: Sequence[str] = (),
    *,
    retry: bool = False,
    show_ranking: bool = False,
    changed_code: bool = False,
) -> list[TrialRecord]:
    """Runs lists of overrides as one sweep, and returns the trial of each, failed or not.

    `overrides` go before each point's, and may choose the launcher. A second call on the same
    folder runs only what is new, interrupted or killed; with `retry`, also what ended in an
    error. Nothing is exported.
    """
    overrides = [*map(quote_plain_text, overrides), _in_folder(path)]
    master, shared = composer.compose(overrides, RunMode.MULTIRUN), _task_overrides(overrides)
    with _opened(composer, master, overrides, "list", is_resume=False) as driver:
        full = [[*shared, *map(quote_plain_text, point)] for point in points]
        sweeper = Grid(driver.folder, driver.maker, full, ["error"] if retry else [])
        driver.run(sweeper, changed_code)
        if show_ranking:
            show_outcome(driver.folder, sweeper.trials, sweeper.examples[0].config.tracking)
    if driver.folder.summary.status == "interrupted":
        raise RunError("Some trials were stopped from outside before they ended.")
    return sweeper.trials


def resume_sweep(path: Path, overrides: Sequence[str] = (), *, changed_code: bool = False) -> int:
    path = Path(path).absolute()
    summary = read_summary(path)
    overrides = [quote_plain_text(text) for text in overrides]
    refused = _fixed_keys(summary, overrides)
    if refused:
        raise UserError(
            f"{refused[0]}: a resumed sweep keeps its settings, so that its trials stay "
            "comparable. You can change hydra.launcher.*, hydra.sweeper.*, tracking.uri and the "
            "values of a swept key. To train one trial further, resume that trial's folder."
        )
    # Recipes and plugins come from the sweep's project, unless it has been moved out of there.
    at_home = summary.project and path.is_relative_to(summary.project)
    with contextlib.chdir(summary.project if at_home else Path.cwd()):
        composer = Composer(summary.config_dir, summary.config_name)
        merged = resumed_with(summary.overrides, [*overrides, _in_folder(path)])
        hidden = [text for text in merged if has_hidden_credentials(text)]
        if hidden:
            raise UserError(
                f"sweep.json does not keep the credentials in {hidden[0]}. Give that override "
                "again, with them."
            )
        if summary.kind != "list":
            return multirun(composer, merged, is_resume=True, changed_code=changed_code)
        points = [trial.overrides for trial in summary.trials]
        settings = [text for text in merged if text not in _task_overrides(merged)]
        run_points(composer, points, path, settings, show_ranking=True, changed_code=changed_code)
        return 0


def _compose_master(composer: Composer, overrides: Sequence[str]) -> DictConfig:
    """Composes the sweep's own config, with each swept group at its first choice.

    The group's default would not do, since it may lack keys that the other overrides set.
    """
    pinned = [_group_choices(composer, text)[0] for text in overrides]
    try:
        return composer.compose(pinned, RunMode.MULTIRUN)
    except UserError:
        # Only a later choice may have one of the keys. If none has, the trials report it.
        choosing = [text for text in pinned if key_of(text).partition(".")[0] not in KINDS]
        choosing += [text for text in pinned if key_of(text) in KINDS]
        with contextlib.suppress(UserError):
            settings = settings_of(composer.compose(choosing, RunMode.MULTIRUN))
            own = [text for text in pinned if has_key(settings, text)]
            master = composer.compose(own, RunMode.MULTIRUN)
            if _kind_of(master) != "other":
                return master
        raise


def _kind_of(master: DictConfig) -> str:
    target = master.hydra.sweeper._target_
    # Our grid replaces Hydra's own. It has the same points, and is checked and resumable.
    is_grid = target == GRID or target.endswith("core_plugins.basic_sweeper.BasicSweeper")
    return "grid" if is_grid else "search" if target == SEARCH else "other"


def _group_choices(composer: Composer, text: str) -> list[str]:
    """Returns an override for each choice of a swept group, and any other override as it is."""
    key = key_of(text)
    if "." in key or key.startswith("hydra/") or not composer.loader.get_group_options(key):
        return [text]
    with composer.explained([text], RunMode.MULTIRUN):
        [group] = read_arguments(None, [text], composer.loader)
    return choices(group)


@contextlib.contextmanager
def _opened(
    composer: Composer,
    master: DictConfig,
    overrides: Sequence[str],
    kind: str,
    is_resume: bool,
    fork: Fork | None = None,
) -> Iterator[Driver]:
    with composer.explained(list(overrides), RunMode.MULTIRUN), as_current(master):
        path = Path(master.hydra.sweep.dir).expanduser().absolute()
    if master.hydra.job.chdir:
        raise UserError("hydra.job.chdir: a run stays in the project folder, with its plugins.")
    # Each job composes afresh, and must arrive at this folder from anywhere.
    master.hydra.sweep.dir = str(path)
    master.hydra.overrides.hydra.append(_in_folder(path))
    is_per_trial = OmegaConf.is_interpolation(master.tracking, "run_name")
    name = None if is_per_trial else master.tracking.run_name
    with project_on_path(), pinned_code(), open_folder(path) as folder:
        kept = [text for text in overrides if key_of(text) != "hydra.sweep.dir"]
        _check_rerun(folder, kept, kind)
        check_frame(folder, kept)
        hint = _changed_code_hint(folder, kept)
        pins = pins_of(path, folder.summary)
        pin_fork(pins, folder, fork, composer.config_dir, is_resume)
        folder.summary = folder.summary.model_copy(
            update={
                "pins": pins,
                "format": SweepSummary().format,
                "kind": kind,
                "overrides": kept,
                "project": str(composer.registry.project),
                # A relative path lets the project be moved.
                "config_dir": composer.config_dir and short_path(Path(composer.config_dir)),
                "config_name": composer.config_name,
            }
        )
        with as_current(master):
            callbacks = Callbacks(master)
        callbacks.on_multirun_start(config=master, config_name=PRIMARY_CONFIG)
        context = HydraContext(composer.loader, callbacks)
        may_stack = not needs_run_job(master)
        project = composer.registry.project
        task = TrialTask(project, path, context, name and str(name), may_stack, pins=pins)
        if fork and not folder.trials:  # Every checkpoint here will be this sweep's own work.
            task = dataclasses.replace(task, trusted=path)
        yield Driver(folder, JobMaker(composer, master, pins), task, is_resume, hint)
        callbacks.on_multirun_end(config=master, config_name=PRIMARY_CONFIG)


def _in_folder(path: Path) -> str:
    return f"hydra.sweep.dir={quote(str(path))}"


def _task_overrides(overrides: Sequence[str]) -> list[str]:
    return [text for text in overrides if not parse_override(text).is_hydra_override()]


def resumed_with(stored: Sequence[str], changes: Sequence[str]) -> list[str]:
    """Returns the stored overrides, with a resume's in place of those of the same keys."""
    changed = set(map(key_of, changes))
    if "hydra/launcher" in changed:  # The old launcher's options mean nothing to the new one.
        stored = [text for text in stored if not key_of(text).startswith("hydra.launcher.")]
    return [*(text for text in stored if key_of(text) not in changed), *changes]


def _fixed_keys(summary: SweepSummary, overrides: Sequence[str]) -> list[str]:
    """Returns the keys that these overrides change, although a resume must keep them."""
    swept = [key_of(text) for text in summary.overrides if parse_override(text).is_sweep_override()]
    changed = [
        text for text in _task_overrides(overrides) if as_stored(text) not in summary.overrides
    ]
    return [key for key in map(key_of, changed) if key not in (*swept, "tracking.uri")]


def _changed_code_hint(folder: SweepFolder, overrides: Sequence[str]) -> str:
    """Returns what to type to run the sweep with these overrides and with changed code."""
    group, stored = RunFolder(folder.path), folder.summary.overrides
    typed = [text for text in overrides if as_stored(text) not in stored]
    resumed = set(map(as_stored, resumed_with(stored, typed)))
    if resumed == set(map(as_stored, overrides)) and not _fixed_keys(folder.summary, typed):
        return changed_code_command(group, typed)
    # A resume cannot make these changes, but the sweep remembers that the code was accepted.
    return f"run `{changed_code_command(group)}`, and then repeat this command."


def _check_rerun(folder: SweepFolder, overrides: Sequence[str], kind: str) -> None:
    """Refuses a folder that holds another kind of sweep, or a search with other settings."""

    def fixed(texts: Sequence[str]) -> set[str]:
        plain = [t for t in _task_overrides(texts) if not parse_override(t).is_sweep_override()]
        return {as_stored(text) for text in plain if key_of(text) != "tracking.uri"}

    summary = folder.summary
    if not summary.trials:
        return
    if summary.kind == "other":
        problem = "a sweep by another package's sweeper, which cannot be continued"
    elif summary.kind != kind:
        problem = f"a {summary.kind}, and this is a {kind}"
    elif kind == "search" and fixed(summary.overrides) != fixed(overrides):
        changed = fixed(summary.overrides) ^ fixed(overrides)
        problem = f"a search with other settings ({', '.join(sorted(changed))})"
    else:
        return
    raise UserError(f"{folder} holds {problem}. Choose another hydra.sweep.dir.")


def pins_of(path: Path, summary: SweepSummary) -> SweepPins:
    """Returns the split version, the parents and the trainer that the sweep began with.

    The stages of a comparison are sweeps side by side, and they share their pins.
    """
    sweeps = {path: summary}
    if (path.parent / COMPARISON_FILE).is_file():
        stages = [file.parent for file in sorted(path.parent.glob(f"*/{SWEEP_FILE}"))]
        sweeps = {stage: read_summary(stage) for stage in stages} | sweeps
    pins = SweepPins(trainer=summary.pins.trainer if summary.pins and summary.trials else None)
    for place, sweep in sweeps.items():
        earlier = sweep.pins or _pins_from_trials(place, sweep)
        pins.split_version = min(pins.split_version, earlier.split_version)
        pins.parents = earlier.parents | pins.parents
    return pins


def _pins_from_trials(path: Path, summary: SweepSummary) -> SweepPins:
    """Works out the pins of a stored sweep whose sweep.json has none."""
    if not summary.trials:
        return SweepPins()
    pins = SweepPins(split_version=1)
    for trial in summary.trials:
        run = RunFolder(path / trial.folder)
        given = varied_settings(trial.overrides, ["model.init_from"]).get("model.init_from")
        if given and str(given) not in pins.parents and run.holds_run():
            with contextlib.suppress(UserError):
                pins.parents[str(given)] = find_parent(run.read_settings()["model"]["init_from"])
    return pins
