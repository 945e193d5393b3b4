"""Scores a stored run. The scores go to evaluations.jsonl and to MLflow."""

import functools
import hashlib
import json
import math
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.components.evaluation.specs import path_fingerprint
from pipeline.core.config.overrides import override_key
from pipeline.core.config.validate import Absent
from pipeline.core.console import say, short_path, show_metrics, warn
from pipeline.core.errors import UserError
from pipeline.core.files import write_text
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Data, Schema
from pipeline.core.plugin.trainer import TrainerSpec
from pipeline.run.saved.export import read_config
from pipeline.run.saved.output import is_present
from pipeline.store import tracking
from pipeline.store.folder import RunFolder
from pipeline.store.inventory import InTheWay
from pipeline.store.locate import REGISTRY, find_run, is_registered
from pipeline.store.tracking.registry import find_registered_run, weights_digest
from pipeline.store.tracking.tracked import (
    SCORES_FILE,
    Evaluation,
    ScoredRows,
    TrackedFolder,
    Version,
    digest,
)

Scores = dict[str, dict[str, float]]


def evaluate_run(
    run: RunFolder | str, overrides: Sequence[str] = (), accelerator: str | None = None
) -> Scores:
    """Does what `pipeline eval RUN OVERRIDES` does, and returns the scores."""
    version = None
    if isinstance(run, RunFolder):
        folder = run
    elif is_registered(run):
        folder, version = find_registered_run(run)
    else:
        folder = find_run(run)
    config = read_config(folder, overrides, ("eval", "data"))
    if not config.eval:
        raise UserError(f"{folder} has no eval spec. Add one with +eval.NAME.path=FILE.")
    for spec in config.eval.values():
        spec.check(config)
    tracking.warm_up(config.tracking)
    weights = weights_digest(folder)
    config, data, scores = _score(folder, config, overrides, accelerator)
    show_metrics(scores)
    evaluation = Evaluation(
        time=round(time.time(), 3),
        overrides=[config.hide(text) for text in overrides],
        metrics={
            name: {key: value if math.isfinite(value) else None for key, value in values.items()}
            for name, values in scores.items()
        },
        id=uuid.uuid4().hex,
        weights_sha256=weights,
        **_describe(folder, config, data, scores, version),
    )
    _keep(folder, evaluation)
    tracking.send_evaluation(folder, evaluation, config.tracking, config.hide)
    return scores


def _score(
    folder: RunFolder, config: Config, overrides: Sequence[str], accelerator: str | None
) -> tuple[Config, Data, Scores]:
    from pipeline.components.data.randomness import isolated_randomness
    from pipeline.components.evaluation.evaluator import build_evaluators
    from pipeline.components.models.loss import build_loss
    from pipeline.run.saved.network import (
        choose_device,
        hide_unused_gpus,
        placed_for_scoring,
        rebuild_or_stand_in,
    )

    hide_unused_gpus(config, accelerator)
    model = rebuild_or_stand_in(folder, config, to_score=True)
    schema, device = folder.read_schema(), choose_device(config, model, accelerator)
    config, data = _what_can_be_scored(folder, config, schema, list(map(override_key, overrides)))
    # A run is scored in the usual way where its trainer's plugin is not installed.
    trainer = TrainerSpec if isinstance(config.trainer, Absent) else type(config.trainer)
    build = functools.partial(build_evaluators, loss=build_loss(config.model, schema))
    evaluators = trainer.evaluators(config.trainer, config, data, model, build)
    if not evaluators:
        raise UserError(f"{folder} has no rows to score. Add some with +eval.NAME.path=FILE.")
    scores = {}
    for name, evaluator in evaluators.items():
        for line in evaluator.split.warnings:
            warn(f"{name}: {line}")
        with placed_for_scoring(model, config, device), isolated_randomness(0):
            scores[name] = trainer.score(config.trainer, evaluator, model)
    return config, data, scores


def _describe(
    folder: RunFolder, config: Config, data: Data, scores: Scores, version: Version | None
) -> dict[str, Any]:
    """Returns the fields of an Evaluation that say which model was scored, and on which rows."""
    tracked, result = TrackedFolder(folder.path), folder.read_result()
    fetched = tracked.fetched_version()
    # A run that is being resumed still lists the export of its earlier weights.
    export = tracked.mlflow_export() if result.is_complete else None
    version = version or fetched
    return {
        "step": result.best_step or result.steps,
        "model": fetched.source.removeprefix(REGISTRY) if fetched else export and digest(export),
        "version": version and version.uri,
        "data": {name: _scored_rows(config, data, name) for name in scores},
    }


def _scored_rows(config: Config, data: Data, name: str) -> ScoredRows:
    spec = config.eval[name]
    if spec.path is not None:
        source, facts = spec.path, [path_fingerprint(spec.path)]
    else:
        source = data.source or config.data.name
        facts = [data.fingerprint, str(spec.split)]
        if data.row_splits is None:
            facts.append(config.data.model_dump_json(exclude={"batch_size", "shuffle"}))
        else:
            facts.append(hashlib.sha256(data.row_splits.splits.tobytes()).hexdigest())
    fingerprint = hashlib.sha256(repr([*facts, spec.sample_1_of_n]).encode()).hexdigest()
    return ScoredRows(source=config.hide(source), fingerprint=fingerprint)


def _keep(folder: RunFolder, evaluation: Evaluation) -> None:
    """Adds a line to the folder's file of scores, unless the folder is read-only."""
    path = folder.path / SCORES_FILE
    try:
        with FileLock(folder.path / ".evaluations.lock"):
            folder.inventory.add(path)
            earlier = path.read_text(encoding="utf-8") if path.exists() else ""
            write_text(path, f"{earlier}{json.dumps(evaluation.model_dump())}\n")
    except InTheWay as error:
        warn(f"the scores were not kept. {error}")
    except OSError as error:
        warn(f"the scores were not kept in {folder}: {error.strerror}.")
    else:
        say(f"Added to {short_path(path)}")


def _what_can_be_scored(
    folder: RunFolder, config: Config, schema: Schema, typed: list[str]
) -> tuple[Config, Data]:
    """Loads the data. A spec whose rows are gone is skipped, unless the user named it."""
    from pipeline.components.data.splits import form_of

    data = Data(schema, {}, "", None)
    problems = {}
    on_splits = [name for name, spec in config.eval.items() if spec.path is None]
    if on_splits:
        try:
            data = training_data(folder, config, schema, any(k.startswith("data") for k in typed))
        except UserError as error:
            problems = dict.fromkeys(on_splits, str(error))
    for name, spec in config.eval.items():
        if isinstance(spec, Absent):
            problems[name] = spec.why_absent
        elif spec.path is not None and not is_present(Path(spec.path)):
            problems[name] = f"There is no file '{spec.path}'. Set eval.{name}.path to its place."
    kept = {name: spec for name, spec in config.eval.items() if name not in problems}
    for name, problem in problems.items():
        if not kept or any(f"{key}.".startswith(f"eval.{name}.") for key in typed):
            raise UserError(f"eval.{name}: {problem}")
    for problem in dict.fromkeys(problems.values()):
        names = [name for name in problems if problems[name] == problem]
        warn(f"skipped {' and '.join(names)}. {problem.splitlines()[0]}")
    source = config.data
    fallback = form_of(schema).fallback_data() if isinstance(source, Absent) else None
    if fallback:
        source = fallback.model_copy(update={"batch_size": source.batch_size})
    return config.model_copy(update={"eval": kept, "data": source}), data


def training_data(folder: RunFolder, config: Config, schema: Schema, was_changed: bool) -> Data:
    from pipeline.components.data.input_files import changed_input, way_around
    from pipeline.components.models.build import load_data
    from pipeline.components.models.seen_rows import seen_rows

    other_rows = "score other rows with +eval.NAME.path=FILE"
    try:
        data = load_data(config, schema)
    except UserError as error:
        moved = "If it has moved, set data.path; or" if "path" in dict(config.data) else "Or"
        raise UserError(
            f"The run's data cannot be loaded: {error}\n{moved} {other_rows}."
        ) from error
    changed_file = changed_input(folder, data.files_read)
    if changed_file or folder.read_result().data_fingerprint not in ("", data.fingerprint):
        where = f" ({changed_file})" if changed_file else ""
        problem = (
            f"The data differs from what the run was trained on{where}, "
            "so its splits may hold rows that the model has seen."
        )
        if not was_changed:
            advice = way_around(changed_file, data.files_read)
            raise UserError(f"{problem}\nRestore it, or {other_rows}.{advice}")
        warn(f"t{problem[1:]}")
        return data
    leak = seen_rows(folder, config)
    if leak:
        warn(leak)
    return data
