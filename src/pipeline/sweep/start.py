"""Where a sweep begins: `pipeline train -m`, `pipeline resume`, or a list of points."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from pipeline.config.compose import Composer
from pipeline.config.overrides import parse_override, quote, quote_plain_text
from pipeline.config.settings import TrackingOptions
from pipeline.config.store import PRIMARY_CONFIG
from pipeline.config.sweeping import PLUGINS
from pipeline.console import say
from pipeline.errors import RunError, UserError
from pipeline.plugin.registry import KINDS
from pipeline.record.files import without_credentials
from pipeline.record.folder import RunFolder
from pipeline.record.locate import run_folders
from pipeline.sweep.batches import Batches
from pipeline.sweep.driver import Driver, SweepContext
from pipeline.sweep.grid import run_all
from pipeline.sweep.jobs import read_options
from pipeline.sweep.ledger import open_ledger
from pipeline.sweep.outcome import conclude, show_outcome
from pipeline.sweep.ranking import key_of
from pipeline.sweep.space import MAX_TRIALS, choices, read_arguments
from pipeline.sweep.summary import Summary, Trial, read_summary

SWEEPERS = {"GridSweeper": "grid", "SearchSweeper": "search"}


def multirun(composer: Composer, overrides: Sequence[str], *, is_resume: bool = False) -> int:
    """Returns the exit status."""
    master = _compose_master(composer, overrides)
    if master.hydra.sweeper._target_.endswith("core_plugins.basic_sweeper.BasicSweeper"):
        # The same grid from the same options, but checked first and resumable.
        master.hydra.sweeper._target_ = f"{PLUGINS}.GridSweeper"
    module, _, name = master.hydra.sweeper._target_.rpartition(".")
    kind = SWEEPERS[name] if module == PLUGINS else "other"
    arguments = _task_overrides(overrides)
    with _opened(composer, master, overrides, kind) as driver:
        driver.is_resume = is_resume
        if kind == "other":
            _host_sweeper(driver, arguments)
        else:
            context = SweepContext(driver.context.config_loader, driver.context.callbacks, driver)
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=driver.task, config=master
            )
            sweeper.sweep(arguments)
    return 0 if driver.ledger.summary.status == "finished" else 1


def run_points(
    composer: Composer,
    points: Sequence[Sequence[str]],
    path: Path,
    overrides: Sequence[str] = (),
    *,
    show_ranking: bool = False,
) -> list[Trial]:
    """Runs lists of overrides as one sweep, and returns the trial of each, failed or not.

    `overrides` go before each point's, and may choose the launcher. A second call on the same
    folder runs only what is new or was interrupted. Nothing is exported.
    """
    overrides = [*map(quote_plain_text, overrides), f"hydra.sweep.dir={quote(str(path))}"]
    master = composer.compose(overrides, RunMode.MULTIRUN)
    shared = _task_overrides(overrides)
    with _opened(composer, master, overrides, "list") as driver:
        full = [[*shared, *map(quote_plain_text, point)] for point in points]
        trials, options = run_all(driver, full, export="none")
        if show_ranking:
            show_outcome(driver.ledger, trials, options)
    if driver.ledger.summary.status == "interrupted":
        raise RunError("Some trials were stopped from outside before they ended.")
    return trials


def resume_sweep(path: Path, overrides: Sequence[str] = ()) -> int:
    path = Path(path).absolute()
    summary = read_summary(path)
    overrides = [quote_plain_text(text) for text in overrides]
    _check_changes(summary, overrides)
    # Its recipes and plugins are its project's, unless the folder has been moved out of it.
    at_home = summary.project and path.is_relative_to(summary.project)
    with contextlib.chdir(summary.project if at_home else Path.cwd()):
        composer = Composer(summary.config_dir, summary.config_name)
        merged = [*_merged(summary.overrides, overrides), f"hydra.sweep.dir={quote(str(path))}"]
        if summary.kind != "list":
            return multirun(composer, merged, is_resume=True)
        points = [trial.overrides for trial in summary.trials]
        settings = [text for text in merged if text not in _task_overrides(merged)]
        run_points(composer, points, path, settings, show_ranking=True)
        return 0


def _compose_master(composer: Composer, overrides: Sequence[str]) -> DictConfig:
    """With each swept group at its first choice, whose keys the default may not have."""
    pinned = list(overrides)
    for index, text in enumerate(overrides):
        if key_of(text) in (*KINDS, "experiment"):
            with composer.explained([text], RunMode.MULTIRUN):
                [group] = read_arguments(None, [text], composer.hydra.config_loader)
            pinned[index] = choices(group)[0]
    return composer.compose(pinned, RunMode.MULTIRUN)


@contextlib.contextmanager
def _opened(
    composer: Composer, master: DictConfig, overrides: Sequence[str], kind: str
) -> Iterator[Driver]:
    with composer.explained(list(overrides), RunMode.MULTIRUN):
        path = Path(master.hydra.sweep.dir).expanduser().absolute()
    with open_ledger(path) as ledger:
        kept = [text for text in overrides if key_of(text) != "hydra.sweep.dir"]
        _check_rerun(ledger.summary, RunFolder(path), kept, kind)
        ledger.summary = ledger.summary.model_copy(
            update={
                "kind": kind,
                "overrides": kept,
                "project": str(composer.registry.project),
                "config_dir": composer.config_dir,
                "config_name": composer.config_name,
            }
        )
        callbacks = Callbacks(master)
        callbacks.on_multirun_start(config=master, config_name=PRIMARY_CONFIG)
        context = HydraContext(composer.hydra.config_loader, callbacks)
        try:
            yield Driver(composer, context, master, ledger)
        finally:
            if (
                ledger.summary.status == "interrupted"
                and ledger.was_saved
                and kind in SWEEPERS.values()
            ):
                say(f"The sweep is unfinished. Go on with: pipeline resume {RunFolder(path)}")
        callbacks.on_multirun_end(config=master, config_name=PRIMARY_CONFIG)


def _host_sweeper(driver: Driver, arguments: list[str]) -> None:
    """Another package's sweeper runs as it likes; the runs that it leaves are then ranked."""
    ledger, options = driver.ledger, read_options(TrackingOptions, driver.master, "tracking")
    swept = [key_of(text) for text in arguments if parse_override(text).is_sweep_override()]
    task = dataclasses.replace(driver.task, varying=tuple(swept))
    if isinstance(driver.pool, Batches):
        task = driver.pool.fit(task, total=MAX_TRIALS)
    sweeper = Plugins.instance().instantiate_sweeper(
        hydra_context=driver.context, task_function=task, config=driver.master
    )
    with driver.tracked(options):
        try:
            sweeper.sweep(arguments)
        finally:
            for number, folder in enumerate(run_folders(ledger.path)):
                name, typed = folder.path.relative_to(ledger.path), folder.read_result().overrides
                ledger.trials[str(name)] = Trial(number=number, folder=str(name), overrides=typed)
        driver.settle()
        is_whole = conclude(ledger, options, export="winner") and ledger.summary.winner
        ledger.summary.status = "finished" if is_whole else "failed"
    show_outcome(ledger, list(ledger.trials.values()), options)


def _task_overrides(overrides: Sequence[str]) -> list[str]:
    return [text for text in overrides if not parse_override(text).is_hydra_override()]


def _merged(stored: Sequence[str], changes: Sequence[str]) -> list[str]:
    changed = set(map(key_of, changes))
    if "hydra/launcher" in changed:  # The old launcher's options mean nothing to the new one.
        stored = [text for text in stored if not key_of(text).startswith("hydra.launcher.")]
    return [*(text for text in stored if key_of(text) not in changed), *changes]


def _check_changes(summary: Summary, overrides: Sequence[str]) -> None:
    swept = [key_of(text) for text in summary.overrides if parse_override(text).is_sweep_override()]
    for text in _task_overrides(overrides):
        key, is_restated = key_of(text), without_credentials(text) in summary.overrides
        if not (is_restated or key == "tracking.uri" or key in swept):
            raise UserError(
                f"{key}: a resumed sweep keeps its settings, so that its trials stay comparable. "
                "You can change hydra.launcher.*, hydra.sweeper.*, tracking.uri and the values of "
                "a swept key. To train one trial further, resume that trial's folder."
            )


def _check_rerun(summary: Summary, folder: RunFolder, overrides: Sequence[str], kind: str) -> None:
    def fixed(texts: Sequence[str]) -> set[str]:
        plain = [t for t in _task_overrides(texts) if not parse_override(t).is_sweep_override()]
        return {without_credentials(text) for text in plain if key_of(text) != "tracking.uri"}

    if not summary.trials:
        return
    if summary.kind == "other":
        problem = "a sweep by another package's sweeper, which cannot be continued"
    elif summary.kind != kind:
        problem = f"a {summary.kind}, and this is a {kind}"
    elif kind == "search" and (changed := fixed(summary.overrides) ^ fixed(overrides)):
        problem = f"a search with other settings ({', '.join(sorted(changed))})"
    else:
        return
    raise UserError(f"{folder} holds {problem}. Choose another hydra.sweep.dir.")
