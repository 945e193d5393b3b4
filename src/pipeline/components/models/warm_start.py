"""`model.init_from`: a model's first weights and, if they come from a run, its preprocessing."""

import json
import pickle
import types
import zipfile
from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.components.data.partition import HELD_BACK, CrossValidated
from pipeline.components.data.splits import encode_rows, form_of
from pipeline.components.data.text.specs import TextData
from pipeline.components.models.seen_rows import read_row_splits, rows_behind, seen_rows
from pipeline.core.console import say, short_path, warn
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Data, DataContext, Plan, RowSplits, Schema
from pipeline.core.plugin.model import ModelSpec
from pipeline.store.folder import RunFolder
from pipeline.store.lineage import find_parent, source_run, trained_by, weights_file, with_parent
from pipeline.store.tensors import read_sample, read_weights

SHOWN_MISMATCHES = 10
NEARLY_EQUAL = 0.01
"""Rows are nearly equal if no feature differs by this many standard deviations."""
FEWEST_ALTERED_ROWS = 6
SEARCHED_BATCH_ROWS, SEARCHED_BATCHES = 1024, 100
_TENSOR_BUILDERS = {
    "collections.OrderedDict",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor_v2",
}


def data_context(config: Config) -> DataContext:
    source = config.model.init_from
    is_partial = bool(config.model.init_layers)
    if source is None and (config.model.new_head or is_partial):
        key = "init_layers" if is_partial else "new_head"
        raise UserError(f"model.{key} needs weights to start from. Add model.init_from=RUN.")
    run = None if source is None else source_run(source)
    if run and is_partial and not _reads_alike(run.read_schema(), config):
        if not isinstance(config.data, Custom):  # A user's own data does its own preprocessing.
            say(f"note: {run} read another kind of data, so the preprocessing is fitted afresh.")
        run = None
    if run is None:
        return DataContext(preprocessing=config.model.preprocessing(config.data.form))
    require_pinned_weights(config)
    theirs, ours = run.read_settings()["model"], config.model.model_dump(mode="json")
    for key in config.model.preprocessing_options:
        if config.picked(f"model.{key}") and theirs.get(key, ours[key]) != ours[key]:
            warn(
                f"model.{key}={ours[key]} does not change the preprocessing, which comes from "
                f"model.init_from. That run had model.{key}={json.dumps(theirs[key])}."
            )
    return DataContext(run.read_schema(), config.model.new_head or is_partial)


def _reads_alike(theirs: Schema, config: Config) -> bool:
    """Returns whether the schema describes inputs of the config's form. A module's may not."""
    return theirs.task is not None and theirs.form == config.data.form


def inherited_rows(config: Config) -> tuple[RowSplits | None, list[str]]:
    """Returns the splits of the parent runs' rows, which this run keeps, and any warnings."""
    lineage, source = config.lineage, config.model.init_from
    has_hashes = isinstance(config.data, CrossValidated | TextData)
    if source is None or lineage.split_version < 2 or not has_hashes:
        return None, []
    if lineage.stored_in:
        return read_row_splits(RunFolder(lineage.stored_in), "inherited_"), []
    run = trained_by(source)
    return rows_behind(run, config.data) if run else (None, [])


def leaks_from_source(config: Config, data: Data) -> list[str]:
    """Returns a warning if data that ignores the parent's split may hold out its rows."""
    run = source_run(config.model.init_from) if config.model.init_from else None
    if run is None:
        return []
    leak = None
    if run.read_result().data_fingerprint == data.fingerprint:
        leak = seen_rows(run, config)
    elif any(getattr(split, "is_cut", False) for split in data.splits.values()):
        leak = (
            f"possible leak: {run} had other data or another split, and your Dataset is split by "
            "position. If it holds rows that the run trained on, return a dict whose validation "
            "and test rows that run never saw."
        )
    return [leak] if leak else []


def require_recognised_rows(config: Config, data: Data) -> None:
    """Refuses a table that holds out the parent's training rows with slightly other numbers.

    Rows are known by their exact values, so rounding makes them look new. A table whose own
    training rows are as close to its held-out rows is not refused.
    """
    run = source_run(config.model.init_from) if config.model.init_from else None
    schema = data.schema
    if run is None or schema.form != "table" or schema.input_dtype != "float32":
        return
    theirs = read_sample(run)
    names = [name for name in HELD_BACK if not isinstance(getattr(config.data, name), str)]
    if theirs is None or data.sample is None or schema.named_inputs:
        return
    samples = [
        torch.as_tensor(encode_rows(form_of(schema), rows)) for rows in (theirs, data.sample)
    ]
    both = torch.cat(samples)
    gaps = torch.full((len(both),), torch.inf)
    for name in data.splits.keys() & names:
        batches = data.splits[name].batches(Plan(SEARCHED_BATCH_ROWS))
        for batch in islice(batches, SEARCHED_BATCHES):
            gaps = gaps.minimum(torch.cdist(both, batch.inputs, p=torch.inf).amin(dim=1))
    is_near = (gaps > 0) & (gaps < NEARLY_EQUAL)
    altered, usual = is_near.split([len(sample) for sample in samples])
    if altered.sum() >= FEWEST_ALTERED_ROWS and not usual.any():
        raise UserError(
            f"model.init_from: {data.source} holds rows that {run} trained on with slightly other "
            "numbers, as after rounding, so they would be scored as if they were new. Keep the "
            "earlier rows as they were, or name files of unseen rows in data.validation and "
            "data.test."
        )


def pin_source(config: Config) -> Config:
    """Replaces `latest`, a run ID or a sweep with the folder that it means now, for the record."""
    config = config.model_copy(update={"model": config.model.pinned()})
    if config.model.init_from is None or config.lineage.parent:
        return config
    parent = find_parent(config.model.init_from, announce=True, uri=config.tracking.uri)
    return with_parent(config, parent)


def load_first_weights(model: nn.Module, spec: ModelSpec, schema: Schema) -> None:
    assert spec.init_from is not None
    run = source_run(spec.init_from)
    file, own = weights_file(spec.init_from, run), model.state_dict(keep_vars=True)
    wanted = _chosen(own, spec.init_layers)
    for pattern in spec.init_layers or ():
        if not _chosen(own, [pattern]):
            hint = suggest(pattern, _layers(own))
            raise UserError(f"model.init_layers: model={spec.name} has no '{pattern}'. {hint}")
    saved = _read_checkpoint(file, wanted) if file.suffix == ".ckpt" else read_weights(file)
    if run and file != run.weights_file() and wanted.keys() - saved.keys():
        saved = read_weights(run.weights_file()) | saved  # A checkpoint may lack frozen weights.
    # safetensors' save_model stores a tied weight under only one of its names.
    stored = {id(own[name]): saved[name] for name in own if name in saved}
    saved = {name: stored[id(value)] for name, value in own.items() if id(value) in stored} | saved
    head = _head_names(model, schema.outputs)
    fresh = head if spec.new_head else set()
    layers, saved = _layers(saved), _chosen(saved, spec.init_layers)
    found = {name: _mismatch(own.get(name), saved.get(name)) for name in wanted | saved}
    problems = {name: problem for name, problem in found.items() if problem and name not in fresh}
    if problems:
        lines = [f"  {name}: {problem}" for name, problem in problems.items()]
        if len(lines) > SHOWN_MISMATCHES:
            lines[SHOWN_MISMATCHES:] = [f"  and {len(lines) - SHOWN_MISMATCHES} more"]
        fix = (
            "Add model.new_head=true to start the output layer afresh."
            if problems.keys() <= head
            else _settings_to_match(spec, run)
        )
        if spec.init_layers and not saved:
            fix = f"Their layers are {', '.join(layers[:SHOWN_MISMATCHES])}."
        elif not spec.init_layers and any("absent" in problem for problem in problems.values()):
            fix += " To load only the layers that both have, name them in model.init_layers."
        title = f"model.init_from: the weights in {short_path(file)} do not fit model={spec.name}."
        raise UserError("\n".join([title, *lines, fix]))
    model.load_state_dict({name: saved[name] for name in saved.keys() - fresh}, strict=False)
    if spec.init_layers:
        loaded = {id(own[name]) for name in saved.keys() - fresh}  # Tied weights count for both.
        names = [name for name in own if id(own[name]) in loaded]
        if run and head and head <= set(names):
            _require_same_targets(run, schema)
        others = _summary([name for name in own if name not in names], own)
        say(
            f"note: model.init_layers loads {_summary(names, own) or 'nothing'} from "
            f"{short_path(file)}." + (f" These start afresh: {others}." if others else "")
        )


def _chosen(weights: dict[str, Any], patterns: list[str] | None) -> dict[str, Any]:
    """Returns the weights that the patterns name, directly or through their layer."""
    endings = [pattern + end for pattern in patterns or ["*"] for end in ("", ".*")]
    return {k: v for k, v in weights.items() if any(fnmatchcase(k, each) for each in endings)}


def _enclosing(name: str) -> list[str]:
    """Returns the layers around a weight, from the outermost, and then the weight itself."""
    return list(accumulate(name.split("."), lambda outer, inner: f"{outer}.{inner}"))


def _layers(names: Collection[str]) -> list[str]:
    """Returns the names of the layers that hold these weights, with the outermost first."""
    layers = {layer: None for name in names for layer in _enclosing(name)[:-1] or [name]}
    return sorted(layers, key=lambda layer: layer.count("."))


def _summary(names: Collection[str], every: Collection[str]) -> str:
    """Lists the largest layers that hold these weights and no others."""
    mixed = {layer for name in set(every) - set(names) for layer in _enclosing(name)}
    whole = (next(layer for layer in _enclosing(name) if layer not in mixed) for name in names)
    return ", ".join(dict.fromkeys(whole))


def _require_same_targets(run: RunFolder, schema: Schema) -> None:
    """Refuses an output layer whose rows stand for other classes than the data's."""
    theirs = run.read_schema().labels
    if theirs and schema.labels and theirs != schema.labels:
        raise UserError(
            f"model.init_layers takes in the output layer, but {run} had other labels. Leave that "
            "layer out, or add model.new_head=true."
        )


def require_pinned_weights(config: Config) -> None:
    parent, source = config.lineage.parent, config.model.init_from
    if parent and source and find_parent(source).weights_sha256 != parent.weights_sha256:
        raise UserError(
            f"model.init_from: the weights of {source} have changed since this run or its sweep "
            "was started from them. Put them back, or start anew in another folder."
        )


def _head_names(model: nn.Module, outputs: int) -> set[str]:
    """Returns the state names of the last layer with a row per output, or of the last layer."""
    layers, fitting = [], []
    for prefix, module in model.named_modules():
        weight = next(module.parameters(recurse=False), None)
        if weight is None:
            continue
        layers.append((prefix, module))
        has_row_per_output = nn.parameter.is_lazy(weight) or weight.shape[:1] == (outputs,)
        if has_row_per_output and not isinstance(module, nn.Embedding):
            fitting.append((prefix, module))
    if not layers:
        return set()
    prefix, head = (fitting or layers)[-1]
    return set(head.state_dict(prefix=f"{prefix}." if prefix else ""))


def _mismatch(own: torch.Tensor | None, saved: torch.Tensor | None) -> str | None:
    if own is None:
        assert saved is not None
        return f"{list(saved.shape)} there, absent here"
    if nn.parameter.is_lazy(own):
        return "absent there" if saved is None else None
    if saved is None:
        return f"absent there, {list(own.shape)} here"
    return (
        None if own.shape == saved.shape else f"{list(saved.shape)} there, {list(own.shape)} here"
    )


def _settings_to_match(spec: ModelSpec, run: RunFolder | None) -> str:
    theirs = run.read_settings()["model"] if run else {}
    if theirs.get("name", spec.name) != spec.name:
        return f"That run trained model={theirs['name']}, so only that model can start from it."
    ours = spec.model_dump(mode="json")
    changes = [
        f"model.{key}={json.dumps(value, separators=(',', ':'))}"
        for key, value in theirs.items()
        if key not in ModelSpec.model_fields and ours.get(key) != value
    ]
    if changes:
        return f"That run had {' '.join(changes)}. Set the same here."
    return "Use the network and the inputs that those weights were trained with."


class _Inert:
    """Accepts whatever a pickle does to an object."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _ignore(self, *_: Any, **__: Any) -> "_Inert":
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _TENSOR_BUILDERS:
            return super().find_class(module, name)
        return type("Inert", (_Inert,), {})  # A new class each time, since a pickle may alter it.


def _read_checkpoint(path: Path, wanted: Collection[str]) -> dict[str, torch.Tensor]:
    """Returns the weights in a checkpoint of ours or Lightning's, and runs no code from the file.

    Torch's `weights_only` refuses a whole file that holds an object such as a Hydra config. Here
    every class that tensors do not need is replaced by one that does nothing.
    """
    problem = f"model.init_from: {short_path(path)}"
    reader = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)
    try:
        # Torch would hand a TorchScript archive, or a file that is no zip, to other readers.
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            is_script = any(name.endswith("constants.pkl") for name in archive.namelist())
            if is_script or file.read(4) != b"PK\x03\x04":
                raise ValueError("torch.save did not write it")
        checkpoint = torch.load(path, "cpu", reader, weights_only=False)
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{problem} cannot be read as a checkpoint: {error}.") from error
    entries = checkpoint if isinstance(checkpoint, dict) else {}
    state = entries.get("model" if "journal" in entries else "state_dict")
    if not isinstance(state, dict):
        raise UserError(f"{problem} has no state_dict, and is no checkpoint of a run.")
    weights = {
        name.replace("_orig_mod.", ""): value  # torch.compile adds this.
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    return _without_prefix(weights, wanted)


def _without_prefix(
    weights: dict[str, torch.Tensor], wanted: Collection[str]
) -> dict[str, torch.Tensor]:
    """Finds the wanted weights where the module held the network as one of its attributes."""
    if not wanted or not weights.keys().isdisjoint(wanted):
        return weights
    first = next(iter(wanted))
    prefixes = [name.removesuffix(first) for name in weights if name.endswith(f".{first}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + name in weights for name in wanted)]
    if len(prefixes) != 1:  # A module may hold a network and its average. The error names both.
        return weights
    return {n.removeprefix(prefixes[0]): v for n, v in weights.items() if n.startswith(prefixes[0])}
