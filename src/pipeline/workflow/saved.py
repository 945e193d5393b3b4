"""The stages that use a trained model: `eval`, `predict`, `export` and `promote`."""

import argparse
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

from pipeline.cli import saved as commands
from pipeline.core.config.references import fill
from pipeline.core.config.stored import Stored, from_stored, to_stored
from pipeline.core.console import say
from pipeline.core.credentials import without_credentials
from pipeline.core.errors import UserError
from pipeline.core.files import copy_file, write_text
from pipeline.core.plugin.config import Config
from pipeline.store.code import snapshot, used_files
from pipeline.store.folder import RunFolder
from pipeline.store.locate import RUNS, find_run
from pipeline.store.result import Result
from pipeline.store.trace import ABSENT
from pipeline.store.tracking import registry
from pipeline.store.tracking.tracked import TrackedFolder
from pipeline.store.workflow import StageRecord, StageResult, attempts_in, stored_workflows
from pipeline.workflow.action import PENDING, Action, Description, Product
from pipeline.workflow.job import locked
from pipeline.workflow.stage import override_with_paths, with_paths
from pipeline.workflow.states import digest_of, files_at, path_name
from pipeline.workflow.training import Train, named_paths, pinned_run, raising

SCORES_FILE = "scores.json"


class _Saved(Action):
    changeable: ClassVar[tuple[str, ...]] = ()
    """The top-level keys that its overrides may set."""
    reads: tuple[str, ...] = ("model",)
    """The top-level keys under which the run's config names files that it reads."""
    parser: Callable[[], argparse.ArgumentParser]

    @functools.cached_property
    def arguments(self) -> argparse.Namespace:
        paths = self.request.paths
        words = [
            override_with_paths(word, paths)
            if self.changeable and "=" in word
            else with_paths(word, paths)
            for word in self.stage.words
        ]
        return raising(self.parser()).parse_intermixed_args(words)

    @functools.cached_property
    def run_name(self) -> str:
        return pinned_run(fill("RUN", self.arguments.run, Path()))

    @property
    def overrides(self) -> list[str]:
        return list(getattr(self.arguments, "overrides", ()))

    @property
    def folder(self) -> RunFolder:
        return find_run(self.run_name)

    def _config(self) -> Config:
        run = self.folder
        return self._overridden(run.read_stored(), run.path, run.read_result())

    def _overridden(self, stored: Stored, path: Path, result: Result) -> Config:
        return from_stored(
            stored, path, result, self.overrides, lenient=True, changeable=self.changeable
        )

    def describe(self) -> Description:
        settings, paths, unshown = dict(vars(self.arguments)), [], []
        if not self.run_name.startswith(PENDING):
            config = self._config()
            values = config.as_dict()
            values["model"].pop("init_from", None)  # The run has its own weights by now.
            paths = named_paths({key: values[key] for key in self.reads})
            references = config.origin.references.items()
            unshown = [text for key, text in references if key.startswith(self.reads)]
        if not self.request.is_upstream(self.run_name):
            settings["run"] = [self.run_name, self.states.of(f"model {self.run_name}")]
        return Description(settings, unshown, paths)

    def check(self, earlier: Mapping[str, Action]) -> None:
        """Tries the overrides on the config that a stage is yet to train with."""
        for name, action in earlier.items():
            if self.run_name != self.request.paths[name]:
                continue
            if action.stage.kind not in ("train", "promote"):
                raise UserError(f"RUN is {name}, which trains no single model. Name a `train`.")
            if isinstance(action, Train) and name in self.request.pending:
                config = self._overridden(to_stored(action.configs[0]), Path(PENDING), Result())
                for key, spec in config.specs():
                    if key.startswith(("eval.", "exporter.")) and key.startswith(self.changeable):
                        spec.check(config)

    def found_inputs(self, folder: Path, written: Collection[str]) -> dict[str, str | None]:
        unused = snapshot().keys() - used_files(self._config().as_dict())
        return dict.fromkeys(map(path_name, unused))

    def _declared(self, key: str) -> list[str]:
        """Returns the path that an argument names, which must exist unless a stage makes it."""
        given = getattr(self.arguments, key)
        if given is None:
            return []
        path = os.path.expanduser(fill(key, given, Path()))  # noqa: PTH111
        if not (self.request.is_upstream(path) or files_at(path)):
            raise UserError(f"There is no file '{path}'.")
        return [path]

    def _turn(self) -> AbstractContextManager[None]:
        """Lets one stage at a time write into the run's folder."""
        return locked(digest_of(str(self.folder.path.resolve())))


class Evaluate(_Saved):
    changeable = ("eval", "data")
    reads = ("model", "data", "eval")
    parser = staticmethod(commands.eval_parser)

    def run(self, folder: Path) -> Product:
        from pipeline.run.saved.evaluate import evaluate_run

        measured = evaluate_run(self.run_name, self.overrides, self.arguments.accelerator)
        by_spec = {
            spec: {name: value if math.isfinite(value) else None for name, value in values.items()}
            for spec, values in measured.items()
        }
        write_text(folder / SCORES_FILE, json.dumps(by_spec, indent=2) + "\n")
        scores = {
            f"{spec}/{name}": value
            for spec, values in by_spec.items()
            for name, value in values.items()
            if name != "rows"
        }
        return self.product_at(folder, scores)


class Predict(_Saved):
    """Writes into its own folder. The file that -o names gets a copy."""

    parser = staticmethod(commands.predict_parser)

    @property
    def target(self) -> Path:
        path = Path(fill("-o", self.arguments.output, Path())).expanduser()
        values = "-".join(f"{key}={value}" for key, value in self.stage.branch.items())
        branch = re.sub(r"[^\w.=-]+", "_", values)
        return path.with_stem(f"{path.stem}-{branch}") if branch else path

    def describe(self) -> Description:
        if self.arguments.input is None:
            self.reads = ("model", "data")
        if self.target.resolve().is_relative_to(RUNS.resolve()):
            raise UserError("-o: name a file outside runs/. The stage keeps its own copy there.")
        description = super().describe()
        description.settings["output"] = self.target.suffix.lower()
        description.paths += self._declared("input")
        return description

    def check(self, earlier: Mapping[str, Action]) -> None:
        from pipeline.run.saved.output import check_output

        super().check(earlier)
        check_output(self.target)
        self._require_replaceable()
        for source in self._declared("input"):
            if self.target.absolute().is_relative_to(Path(source).absolute()):
                raise UserError(f"-o: '{self.target}' would be a part of '{source}'.")

    def _require_replaceable(self) -> None:
        """Refuses to replace anything but a copy of predictions that a workflow still keeps."""
        state = self.states.of(path_name(self.target))
        records = (record for path, _ in stored_workflows() for record in attempts_in(path))
        written = (each.result.digest for each in records if each.result and each.kind == "predict")
        if state != ABSENT and state not in written:
            raise UserError(
                f"-o: '{self.target}' is not as a workflow wrote it, so it is left alone. "
                "Move it, or name another file."
            )

    def run(self, folder: Path) -> Product:
        arguments, file = self.arguments, folder / f"predictions{self.target.suffix.lower()}"
        flags = [f"--keep={column}" for column in arguments.keep]
        flags += [f"--accelerator={arguments.accelerator}"] if arguments.accelerator else []
        commands.predict_command([self.run_name, *self._declared("input"), f"-o{file}", *flags])
        return self.product_at(file)

    def deliver(self, record: StageRecord) -> None:
        assert record.result is not None
        if self.states.of(path_name(self.target)) != record.result.digest:
            self._require_replaceable()
            copy_file(Path(record.result.path), self.target.resolve())


class Export(_Saved):
    """Adds an export to the run's folder, under a name that none of its exports has."""

    changeable = ("exporter", "export_name", "tracking")
    reads = ("model", "exporter")
    parser = staticmethod(commands.export_parser)

    def run(self, folder: Path) -> Product:
        run, wanted = self.folder, self._config().export_name
        with self._turn():
            names = itertools.chain([wanted], (f"{wanted}-{n}" for n in itertools.count(2)))
            name = next(name for name in names if not files_at(str(run.exports / name)))
            commands.export_command([self.run_name, *self.overrides, f"export_name='{name}'"])
        folder.rmdir()
        path = Path(os.path.relpath(run.exports / name))
        # Promoting the run may add a format here, which changes none of these files.
        outputs = list(map(path_name, files_at(str(path))))
        content = list(self.states.of_all(outputs).values())
        return Product(StageResult(path=path.as_posix(), digest=digest_of(content)), outputs)


class Promote(_Saved):
    reads = ("model", "data")
    parser = staticmethod(commands.promote_parser)

    @property
    def target(self) -> str:
        return "@".join(registry.parse_target(fill("NAME@ALIAS", self.arguments.target, Path())))

    def describe(self) -> Description:
        description = super().describe()
        store = without_credentials(registry.project_store())
        description.settings |= {"target": self.target, "the registry": store}
        description.paths += self._declared("data")
        return description

    def run(self, folder: Path) -> Product:
        from pipeline.run.promotion import promote

        folder.rmdir()
        options: dict[str, Any] = {"force": self.arguments.force, "metric": self.arguments.metric}
        data = next(iter(self._declared("data")), None)
        with self._turn():
            promotion = promote(self.run_name, self.target, data=data, **options)
        say(str(promotion))
        tracked = TrackedFolder(self.folder.path)
        store = tracked.destination()["uri"] if tracked.has_notes() else registry.project_store()
        alias = f"alias {self.target} in {without_credentials(store)}"
        content = [promotion.uri, self.states.of(f"model {tracked.path}")]
        return Product(StageResult(path=promotion.uri, digest=digest_of(content)), [alias])
