"""The interface of a kind of stage: how it is described before it runs, and how it runs."""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pipeline.core.config.references import REFERENCE, checksum, map_text, texts
from pipeline.core.credentials import hide_credentials
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config, flatten
from pipeline.store.workflow import StageRecord, StageResult
from pipeline.workflow.stage import Stage
from pipeline.workflow.states import States, digest_of, path_name

PENDING = "runs/pending"
"""The results of stages that have yet to run are said to lie here, while others are checked."""
_ACTIONS = {
    "call": "call.Call",
    "train": "training.Train",
    "compare": "training.Compare",
    "eval": "saved.Evaluate",
    "predict": "saved.Predict",
    "export": "saved.Export",
    "promote": "saved.Promote",
}


@dataclass(frozen=True)
class Request:
    """A stage with all that it needs from the workflow around it."""

    stage: Stage
    upstream: Mapping[str, StageResult]
    launcher: Sequence[str] = ()
    tracking: Sequence[str] = ()

    @property
    def paths(self) -> dict[str, str]:
        return {name: result.path for name, result in self.upstream.items()}

    @property
    def pending(self) -> list[str]:
        """The upstream stages that have yet to run."""
        return [name for name, result in self.upstream.items() if not result.digest]

    def is_upstream(self, path: str) -> bool:
        inner = os.path.abspath(path) + os.sep  # noqa: PTH100
        return any(inner.startswith(f"{Path(p).absolute()}{os.sep}") for p in self.paths.values())

    def without_paths(self, value: Any, by_content: bool = False) -> Any:
        """Replaces each upstream result's path by its reference, or else by its digest."""
        longest_first = sorted(self.upstream.items(), key=lambda item: -len(item[1].path))

        def replaced(_: str, text: str) -> str:
            for name, result in longest_first:
                mark = f"${{stage:{result.digest if by_content else name}}}"
                text = text.replace(str(Path(result.path).absolute()), mark)
                text = text.replace(result.path, mark)
            return text

        return map_text(value, replaced)


@dataclass
class Description:
    """What is known of a stage before it runs."""

    settings: dict[str, Any]
    """Its resolved settings, with references in place of the environment's values."""
    unshown: list[Any] = field(default_factory=list)
    """What else decides its result, as nested lists and dicts."""
    paths: list[str] = field(default_factory=list)
    """The files, folders and patterns that its settings name."""


@dataclass
class Product:
    """What a stage has made."""

    result: StageResult
    outputs: list[str]
    """The names, as `States` takes them, that must keep their state for it to be reused."""


class Action(ABC):
    can_resume: ClassVar[bool] = False
    """Its folder is a run's or a group's, which looks after its own files."""
    needs_torch: ClassVar[bool] = True
    launches_trials = False
    """It hands its own trials to the launcher, so its process stays on this machine."""
    counts_config_files = False
    """Its description has only a sample of its configs, so the files that make them count."""
    configs: Sequence[Config] = ()
    """Those of the runs that it trains, or a sample of them, once it has been described."""

    def __init__(self, request: Request, states: States) -> None:
        self.request, self.stage, self.states = request, request.stage, states
        self.launcher = list(request.launcher)
        self.variables: list[str] = []
        """The environment variables that its settings read, once it has been identified."""

    @abstractmethod
    def describe(self) -> Description:
        """Raises UserError for any mistake. Upstream results may not exist yet."""

    @abstractmethod
    def run(self, folder: Path) -> Product:
        """Runs in the stage's own process, and goes on with what the folder holds, if it can."""

    def check(self, earlier: Mapping[str, "Action"]) -> None:  # noqa: B027
        """Looks further for mistakes, only if the stage may run. `earlier` has upstream stages."""

    def can_continue(self, attempt: StageRecord) -> bool:
        """Returns whether an unfinished attempt with the same inputs can be taken up."""
        return False

    def found_inputs(self, folder: Path, written: Collection[str]) -> dict[str, str | None]:
        """Returns inputs that a trace cannot show. None drops one that it shows needlessly."""
        return {}

    def deliver(self, record: StageRecord) -> None:  # noqa: B027
        """Puts a finished or reused result where the stage's words ask for it."""

    def product_at(
        self, path: Path, scores: Mapping[str, float | None] = {}, kind: str = "path"
    ) -> Product:
        """Returns a result that is known by the state of one file or folder."""
        name = path_name(path, kind)
        result = StageResult(path=path.as_posix(), digest=self.states.of(name), scores={**scores})
        return Product(result, [name])

    def identify(self) -> tuple[str, dict[str, Any], list[str]]:
        """Returns the stage's key, its settings as they may be stored, and the paths it names."""
        request, description = self.request, self.describe()
        exact = request.without_paths([description.settings, description.unshown], by_content=True)
        names = {name for text in texts(exact).values() for name, _ in REFERENCE.findall(text)}
        self.variables = sorted(names)
        variables = [os.environ.get(name) for name in self.variables]
        upstream = sorted(result.digest for result in request.upstream.values())
        key = digest_of([self.stage.kind, exact, variables, upstream])
        shown = map_text(request.without_paths(description.settings), _without_secrets)
        paths = [*self.stage.files(), *description.paths]
        return key, flatten(shown), [path for path in paths if not request.is_upstream(path)]


def _without_secrets(_: str, text: str) -> str:
    return hide_credentials(text) + (f" #{checksum(text)}" if "oc.env:" in text else "")


def action_for(request: Request, states: States) -> Action:
    """Imports only this kind's module, since what a stage's process imports is its input."""
    module, _, name = _ACTIONS[request.stage.kind].partition(".")
    kind: type[Action] = getattr(importlib.import_module(f"pipeline.workflow.{module}"), name)
    return kind(request, states)


@contextmanager
def naming(stage: Stage) -> Iterator[None]:
    """Adds the stage's label to the message of a UserError."""
    try:
        yield
    except UserError as error:
        raise UserError(hide_credentials(f"{stage.label}: {error}")) from error
