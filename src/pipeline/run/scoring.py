"""After training: scores the kept weights on every eval spec, and exports them."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.evaluation.baseline import lost_to, score_baselines
from pipeline.components.export.write import write_exports
from pipeline.components.models.adapt import serves_through_hooks
from pipeline.components.models.build import build_model, is_lightning_module
from pipeline.components.models.check import ends_in_probabilities
from pipeline.components.serving.check import find_route
from pipeline.components.serving.route import Served
from pipeline.components.trainers.lightning.kept import (
    find_session,
    load_kept,
    session_of,
    set_up_stored,
)
from pipeline.components.trainers.lightning.user_data import lightning_reads_loaders
from pipeline.components.trainers.selection import further_exports
from pipeline.core.console import format_value, say, short_path
from pipeline.core.errors import RunError
from pipeline.core.machine import is_out_of_memory
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Plan
from pipeline.run.parts import RunParts, explaining_lack_of_memory, lack_of_memory, weight_bytes
from pipeline.run.saved.network import placed_for_scoring
from pipeline.run.saved.sample_outputs import keep_outputs, require_whole_state
from pipeline.store.code import changed_files
from pipeline.store.folder import RunFolder
from pipeline.store.journal import Journal
from pipeline.store.result import describe
from pipeline.store.trust import trusting

# Two scores of the same weights may differ by this much, through precision or random draws.
RELATIVE_GAP = 0.05
ABSOLUTE_GAP = 1e-3
PROBED_ROWS = 64


def _score_warnings(
    parts: RunParts, model: nn.Module, in_training: float | None, at_end: float | None
) -> Iterator[str]:
    """Yields signs that a user's own code makes the final scores or the predictions wrong.

    `in_training` and `at_end` are the objective's values for the kept weights.
    """
    if isinstance(parts.config.data, Custom):
        yield from parts.data.splits["train"].warnings
    if not isinstance(parts.config.model, Custom):
        return
    if in_training is not None and at_end is not None and _differ(in_training, at_end):
        yield (
            f"the kept weights had a {parts.config.objective} of {format_value(in_training)} in "
            f"training, and {format_value(at_end)} in a fresh model. Unless evaluation is random, "
            "the final scores and the exports are wrong. Keep all that `forward` needs in "
            "parameters and buffers, and swap in averaged weights by a callback."
        )
    if _gives_probabilities(parts, model):
        yield (
            "the model's outputs all lie between 0 and 1, but the usual metrics, `predict` and the "
            "exports read them as logits. If `forward` ends in a sigmoid or a softmax, remove it."
        )


def _differ(first: float, second: float) -> bool:
    return not math.isclose(first, second, rel_tol=RELATIVE_GAP, abs_tol=ABSOLUTE_GAP)


def _gives_probabilities(parts: RunParts, model: nn.Module) -> bool:
    if parts.data.schema.task not in ("classification", "multilabel"):
        return False
    # A LightningModule's `forward` may take other arguments, and then fail in any way.
    with suppress(Exception):
        batch = next(parts.data.splits["train"].batches(Plan(PROBED_ROWS)))
        return ends_in_probabilities(model, batch.inputs.to(next(model.parameters()).device))
    return False


def keep_trained_outputs(folder: RunFolder, parts: RunParts) -> None:
    """Records what a user's plain module answers, to show any state that its weights lack."""
    model = parts.model
    if not isinstance(parts.config.model, Custom) or is_lightning_module(model):
        return
    if any(hasattr(weight, "full_tensor") for weight in model.parameters()):
        return  # One rank cannot run a sharded model alone.
    load_kept(model, folder)
    keep_outputs(folder, parts.config, parts.data, model, as_trained=True)


def score_and_export(folder: RunFolder, parts: RunParts, export: bool, plots: bool = True) -> None:
    with (
        isolated_randomness(parts.config.seed),
        explaining_lack_of_memory(folder.weights_file()),
        # Training has just written the kept state, from what was in its own memory.
        trusting(None if parts.has_trained else folder.path),
    ):
        before, model = folder.read_result(), _kept_model(folder, parts)
        require_whole_state(folder, parts.config, model)
        parts.exports.convert(model)
        scores = _score(folder, parts, model, before.steps, plots=export and plots)
        parts.config.trainer.set_progress(model, before.best_epoch or 0, before.best_step or 0)
        judged = _against_baselines(parts, scores["metrics"])
        with isolated_randomness(0):
            at_end = scores.get("objective")
            judged["warnings"] += _score_warnings(parts, model, before.objective, at_end)
        folder.update(exports={}, **scores, **judged)
        with _older_exports_set_aside(folder, parts, before.steps):
            served = _record_route(folder, parts, model)
            keep_outputs(folder, parts.config, parts.data, served)
            if export and parts.config.exporter:
                _export(folder, parts, model, served)


def _kept_model(folder: RunFolder, parts: RunParts) -> nn.Module:
    """Returns a model with the kept weights.

    A user's LightningModule that trained in this process is reused, as Lightning would reuse it.
    Any other model is built afresh, free of whatever the trainer wrapped, sharded or compiled.
    """
    session, model = find_session(parts.model), parts.model
    if session is None or session.trainer is None:
        parts.model = nn.Module()
        model = build_model(parts.config, parts.data.schema, warm_start=False, set_up=False)
        if is_lightning_module(model):
            set_up_stored(model, parts.config, folder)
    load_kept(model, folder)
    return model


def rescore_best(folder: RunFolder, parts: RunParts) -> None:
    """Scores the best weights so far again if the code has changed, to compare like with like."""
    config, checkpoint = parts.config, parts.checkpoint
    # Ranks read the checkpoint for themselves, and a user's module keeps its own scores.
    if not checkpoint or config.trainer.rank_count() > 1 or is_lightning_module(parts.model):
        return
    if not changed_files(folder, folder.read_result().used_code):
        return
    metric = config.objective.partition("/")[2]
    sign = 1 if parts.direction == "min" else -1
    for name in checkpoint["best"].keys() & parts.evaluators.keys():
        best = checkpoint["best"][name]
        with isolated_randomness(config.seed):
            model = build_model(config, parts.data.schema, warm_start=False, set_up=False)
            # This brings the frozen weights, which a checkpoint may leave out.
            model.load_state_dict(parts.model.state_dict())
            model.load_state_dict(best["weights"], strict=False)
        device = config.trainer.whole_model_device()
        with placed_for_scoring(model, config, device), isolated_randomness(0):
            scores = config.trainer.score(parts.evaluators[name], model)
        value = sign * scores[metric] if metric in scores else scores.get("loss", math.nan)
        best["value"] = math.inf if math.isnan(value) else value


def _record_route(folder: RunFolder, parts: RunParts, model: nn.Module) -> nn.Module:
    """Returns the network that is served. For a user's module, the run records how."""
    if not (is_lightning_module(model) or serves_through_hooks(parts.config, parts.data)):
        return model
    data = parts.data
    if lightning_reads_loaders(parts.config, data, model):  # Its hooks may have learnt from setup.
        data = dataclasses.replace(data, datamodule=session_of(model).open_data().datamodule)
    route = find_route(model, data)
    folder.update(serving=route.model_dump())
    return Served(model, data.schema, route, data.datamodule)


@contextmanager
def _older_exports_set_aside(folder: RunFolder, parts: RunParts, steps: int) -> Iterator[None]:
    """Moves away the exports that the block does not replace, since they hold older weights.

    They are not deleted, as the user may have no other copy. A folder under another export_name
    holds no new weights beside the old ones, and stays as it is.
    """
    config = parts.config
    names = [config.export_name, *(f"{config.export_name}_{spec}" for spec in config.eval)]
    homes = [folder.inventory.folder / folder.exports.name / name for name in names]
    # An export is written beside the old file and then renamed, so it has another inode.
    inodes = {
        home: {file: file.stat().st_ino for file in folder.inventory.files(within=home)}
        for home in homes
        if home.is_dir()
    }
    try:
        yield
    finally:
        for home, earlier in inodes.items():
            older = [f for f, inode in earlier.items() if f.is_file() and f.stat().st_ino == inode]
            if older:
                aside = home.with_name(f"{home.name}.before-step-{steps}")
                _move_files(folder, older, home, aside)
                say(f"Exports that were not written again are now in {short_path(aside)}.")


def _move_files(folder: RunFolder, files: list[Path], home: Path, aside: Path) -> None:
    for file in files:
        file.replace(folder.inventory.add(aside / file.relative_to(home)))
        for inner in file.relative_to(home).parents:
            with suppress(OSError):  # It is not empty.
                (home / inner).rmdir()
    folder.inventory.forget_missing()


def _score(
    folder: RunFolder, parts: RunParts, model: nn.Module, steps: int, plots: bool
) -> dict[str, Any]:
    metrics, device = {}, parts.config.trainer.whole_model_device()
    if plots and parts.evaluators:
        folder.plots.mkdir(exist_ok=True)
    with closing(Journal(folder.journal_file, folder.journal_file.stat().st_size)) as journal:
        for name, evaluator in parts.evaluators.items():
            with placed_for_scoring(model, parts.config, device), isolated_randomness(0):
                plot = folder.plots / f"{name}.png" if plots else None
                scores = parts.config.trainer.score(evaluator, model, path=folder.path, plot=plot)
                metrics[name] = scores
            if evaluator.spec.held_out:
                journal.log(steps, {f"{name}/{k}": v for k, v in scores.items() if k != "rows"})
    spec, _, metric = parts.config.objective.partition("/")
    objective = {"objective": metrics[spec][metric]} if metric in metrics.get(spec, {}) else {}
    return {"metrics": metrics, **objective}


def _against_baselines(parts: RunParts, metrics: dict[str, dict[str, float]]) -> dict[str, Any]:
    config, evaluators = parts.config, parts.evaluators
    try:
        baselines = score_baselines(config, parts.data, evaluators)
        remarks = lost_to(metrics, baselines, evaluators, config.objective)
    except Exception as error:  # A user's loss or metric may refuse them. The run is still good.
        baselines, remarks = {}, [f"there is no baseline: {describe(error)}"]
    warnings = [config.hide(text) for text in [*parts.data.warnings, *remarks]]
    return {"baselines": baselines, "warnings": warnings}


def _export(folder: RunFolder, parts: RunParts, model: nn.Module, served: nn.Module) -> None:
    config = parts.config
    exports: dict[str, dict[str, str]] = {}
    failures = []
    for spec in [None, *(name for name in further_exports(config) if name in parts.evaluators)]:
        name = f"{config.export_name}_{spec}" if spec else config.export_name
        load_kept(model, folder, spec)
        exports[name], errors = write_exports(
            folder, config, parts.data.schema, served, name, parts.exports.write
        )
        for key, why in errors.items():
            cause = why.partition("\nTraceback")[0]
            if is_out_of_memory(cause):
                why = lack_of_memory(weight_bytes(model), cause)
            failures.append(f"The {key} export of '{name}' failed: {why}")
        folder.update(exports=exports)
    if failures:
        raise RunError("\n".join([*failures, "The weights and the other exports are kept."]))
