"""Turns a trial's overrides into its config and its folder."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from omegaconf import DictConfig, OmegaConf

from pipeline.config.compose import Composer
from pipeline.config.resolve import resolve
from pipeline.config.stored import has_first_defaults, recorded_directions, settings_of, to_stored
from pipeline.config.trials import TrialComposer
from pipeline.config.validate import parse
from pipeline.errors import UserError
from pipeline.plugin.config import Config, TopLevelOptions
from pipeline.plugin.custom import Custom
from pipeline.plugin.spec import Options
from pipeline.record.lineage import Pins
from pipeline.record.locate import COMPARISON_FILE, run_folders
from pipeline.record.sweep import FOLD
from pipeline.sweep.ranking import key_of, label

SomeOptions = TypeVar("SomeOptions", bound=Options)


@dataclass(frozen=True, eq=False)
class TrialJob:
    number: int
    overrides: list[str]
    config: Config
    folder: str
    """Within the sweep's."""

    def identity(self) -> str:
        """The same for two spellings of one trial."""
        settings = settings_of(to_stored(self.config))
        del settings["tracking"]["uri"]
        # A user's module may have its own optimizer, which gives way to any that was picked.
        is_picked = isinstance(self.config.model, Custom) and self.config.picked("optimizer")
        return hashlib.sha256(
            json.dumps([settings, is_picked], sort_keys=True).encode()
        ).hexdigest()


class JobMaker:
    def __init__(self, composer: Composer, master: DictConfig, pins: Pins | None = None) -> None:
        self.composer, self.master, self.pins = composer, master, pins or Pins()
        self.varying: tuple[str, ...] = ()
        """The keys that tell the trials apart, in their names and in errors."""
        self._trials = TrialComposer(composer.loader, master)
        self._folds: dict[tuple[str, ...], list[list[str]]] = {}
        self._older = _older_directions(Path(master.hydra.sweep.dir))

    def job(self, overrides: Sequence[str], number: int = 0, folder: str | None = None) -> TrialJob:
        with self.naming_point(overrides), self.composer.explained(list(overrides)):
            composed = self._trials.compose(overrides, number, folder)
            config, path = resolve(composed), Path(composed.hydra.sweep.subdir)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise UserError(f"hydra.sweep.subdir: '{path}' is not a folder within the sweep's.")
        if self._older is not None:  # New trials must be comparable with the old ones.
            origin = config.origin._replace(has_first_defaults=True, directions=self._older)
            config = config.model_copy(update={"origin": origin})
        return TrialJob(number, list(overrides), self.pins.apply(config), path.as_posix())

    def folds(self, point: Sequence[str]) -> list[list[str]]:
        """The overrides that repeat a point on each fold; one empty list if it needs none."""
        deciding = tuple(text for text in point if _may_set_folds(key_of(text)))
        if deciding not in self._folds:
            data = self.job(point).config.data
            is_open = getattr(data, "fold", None) is None
            count = is_open and getattr(data, "folds", None)
            self._folds[deciding] = [[f"{FOLD}={fold}"] for fold in range(count or 0)] or [[]]
        return self._folds[deciding]

    def composed(self, job: TrialJob) -> DictConfig:
        """The job as Hydra sees it. Good until the next call."""
        return self._trials.compose(job.overrides, job.number, job.folder)

    @contextmanager
    def naming_point(self, overrides: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            point = label(overrides, self.varying)
            raise UserError(f"{error}\nThis is at the point {point}" if point else error) from error


def _older_directions(sweep: Path) -> dict[str, Literal["min", "max"]] | None:
    """The directions on record, if the sweep or its comparison began with the first defaults."""
    comparisons = (path for path in sweep.parents if (path / COMPARISON_FILE).is_file())
    directions = None
    for run in run_folders(next(comparisons, sweep)):
        try:
            if not has_first_defaults(run.read_stored()):
                break
            directions = recorded_directions(run.read_result()) | (directions or {})
        except UserError:  # A damaged trial is reported where the sweep needs it.
            continue
    return directions


def _may_set_folds(key: str) -> bool:
    return key in (FOLD, "data.folds") or not ("." in key or key in TopLevelOptions.model_fields)


def read_options(options: type[SomeOptions], master: DictConfig, key: str) -> SomeOptions:
    node = OmegaConf.select(master, key)
    # Interpolations in `params` are for each trial to resolve.
    values: Any = OmegaConf.to_container(node, resolve=False)
    for name in values.keys() - {"params"}:
        values[name] = values[name] if OmegaConf.is_config(node[name]) else node[name]
    values.pop("_target_", None)
    return parse(options, values, key)
