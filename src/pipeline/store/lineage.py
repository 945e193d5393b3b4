"""Finds the run or file that a warm start comes from, and checks later that it has not changed."""

import shlex
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field

from pipeline.core.config.faster_trainer import with_trainer
from pipeline.core.config.references import fill
from pipeline.core.console import say, short_path
from pipeline.core.errors import UserError
from pipeline.core.files import file_sha256
from pipeline.core.plugin.config import Config, Fork, Parent
from pipeline.core.plugin.data import SPLIT_VERSION
from pipeline.store.folder import RunFolder
from pipeline.store.locate import find_run, is_registered

WEIGHT_SUFFIXES = (".safetensors", ".ckpt")


def source_run(source: str) -> RunFolder | None:
    """Returns the run that a value of `model.init_from` means now, or None for a weights file.

    A run's checkpoint stands for that run, whose preprocessing its weights need.
    """
    if is_registered(source):
        return _registered_run(source)
    if Path(source).is_file():
        if Path(source).suffix not in WEIGHT_SUFFIXES:
            raise UserError(
                f"model.init_from: '{source}' is not a .safetensors file or a Lightning .ckpt. "
                "Convert weights with safetensors.torch.save_model(model, 'weights.safetensors')."
            )
        run = RunFolder(Path(source).absolute().parent.parent)
        return (
            run if Path(source).absolute().parent == run.checkpoints and run.holds_run() else None
        )
    if source.endswith(WEIGHT_SUFFIXES):
        raise UserError(f"model.init_from: there is no file '{source}'.")
    try:
        # Otherwise `latest` could be the very sweep that asks.
        run = find_run(source, ended=True)
    except UserError as error:
        raise UserError(f"model.init_from: {error}") from error
    if not run.weights_file().is_file():
        raise UserError(f"model.init_from: {run} has no weights yet. Resume it, or name another.")
    return run


def _registered_run(source: str, uri: str | None = None, anew: bool = False) -> RunFolder:
    """Returns the copy of a version's run, since the run's own folder may train on.

    A version that has been pinned needs no further word from the store, unless `anew` is set.
    """
    from pipeline.store.tracking import registry

    try:
        place = None if anew else registry.place_of(source)
        if place and RunFolder(place).holds_run():
            return RunFolder(place)
        store = registry.project_store(uri)
        return registry.fetch(registry.require_version(source, store), store)
    except UserError as error:
        raise UserError(f"model.init_from: {error}") from error


def weights_file(source: str, run: RunFolder | None) -> Path:
    """Returns the file that holds the source's weights. `run` is what `source_run` found."""
    return run.weights_file() if run and not Path(source).is_file() else Path(source)


def trained_by(source: str) -> RunFolder | None:
    """Returns the run that trained these weights, also if `source` names its weights file."""
    beside = RunFolder(Path(source).parent)
    is_own = Path(source).match("model*.safetensors") and beside.holds_run()
    return source_run(source) or (beside if is_own else None)


def find_parent(source: str, *, announce: bool = False, uri: str | None = None) -> Parent:
    """Describes the source as it is now. `uri` is the new run's `tracking.uri`.

    Set `announce` where the source is first pinned. It prints what a name stands for.
    """
    run: RunFolder | None
    if is_registered(source):
        from pipeline.store.tracking.tracked import TrackedFolder

        run = _registered_run(source, uri, anew=announce)
        version = TrackedFolder(run.path).fetched_version()
        path = version.uri if version else source
    else:
        run = source_run(source)
        is_named = run and run.path != Path(source).absolute() and not Path(source).is_file()
        path = short_path(run.path) if run and is_named else source
    if announce and path != source:
        say(f"model.init_from={source} is {shlex.quote(path)}")
    digest = file_sha256(weights_file(source, run))
    maker = trained_by(path)
    if maker is None:
        return Parent(path=path, weights_sha256=digest)
    result = maker.read_result()
    return Parent(
        path=path, weights_sha256=digest, run_id=result.run_id, started_at=result.started_at
    )


def with_parent(config: Config, parent: Parent) -> Config:
    model = config.model.model_copy(update={"init_from": parent.path})
    return config.model_copy(update={"model": model}).with_lineage(parent=parent)


class SweepPins(BaseModel):
    """What a sweep decides once for all its trials, however often it is resumed or extended."""

    split_version: int = SPLIT_VERSION
    parents: dict[str, Parent] = {}
    """The parents, by the value that `model.init_from` was given."""
    fork: Fork | None = None
    """Where every trial begins, in a sweep of forks."""
    fork_source: Path | None = Field(None, exclude=True)
    """The sweep's own copy of that state."""
    trainer: str | None = None
    """The trainer that takes the default one's place, in each trial that it can train."""

    def apply(self, config: Config) -> Config:
        """Returns the config with these decisions. A new source is pinned to what it means now."""
        if self.trainer:
            config = with_trainer(config, self.trainer)
        if self.fork:
            stored_in = self.fork_source if self.parents else None
            config = config.with_lineage(
                fork=self.fork, fork_source=self.fork_source, stored_in=stored_in
            )
        config = config.with_lineage(split_version=self.split_version)
        source = config.model.init_from
        if source is None or config.lineage.parent:
            return config
        self.pin(source, config.tracking.uri)
        return with_parent(config, self.parents[source]) if source in self.parents else config

    def pin(self, source: str, uri: str | None = None) -> None:
        if source not in self.parents:
            # The trial reports a missing source, which may lie on a cluster alone.
            with suppress(UserError):
                self.parents[source] = find_parent(source, announce=True, uri=uri)


def parent_path(run: RunFolder) -> Path | None:
    """Returns the run folder or the file that this run was started from, even if it is gone."""
    result = run.read_result()
    # Runs from before result.json had `parent` name it in their config alone.
    source = result.parent.path if result.parent else run.read_settings()["model"].get("init_from")
    if not source:
        return None
    if is_registered(source):
        from pipeline.store.tracking.registry import place_of

        return place_of(source)
    # The project may have been moved since, with both runs in it.
    places = [Path(result.project, source), Path(source).absolute()]
    if not run.path.is_relative_to(result.project):
        places.reverse()
    return next((place for place in places if place.exists()), places[0])


def require_same_parent(run: RunFolder) -> None:
    """Refuses to repeat a warm start that would begin from other weights than it did."""
    path = parent_path(run)
    if path is None:
        return
    result, name = run.read_result(), short_path(path)
    if result.parent and is_registered(result.parent.path):
        name, uri = result.parent.path, run.read_settings()["tracking"]["uri"]
        _registered_run(name, uri and fill("tracking.uri", uri, run.path), anew=True)
    weights = path if path.is_file() else RunFolder(path).weights_file()
    if not weights.is_file():
        raise UserError(
            f"{run} was started from {name}, which is gone. If it has moved, add "
            "model.init_from=PLACE. To start from new weights, add model.init_from=null."
        )
    maker = None if result.parent else trained_by(str(path))
    has_changed = False
    if result.parent:
        has_changed = file_sha256(weights) != result.parent.weights_sha256
    elif maker:
        # No digest was kept, but the records show whether the parent trained after this run began.
        theirs = maker.read_result()
        has_changed = theirs.ended_at is None or theirs.ended_at > result.started_at
    if has_changed:
        raise UserError(
            f"The weights of {name} have changed since {run} was started from them, so this would "
            f"be another experiment. To start from them as they are now, add model.init_from={name}"
        )
