"""Puts a stored LightningModule on the route by which it is served.

Keeps a model's outputs on a few of its rows, to tell later whether the code still gives them.
"""

import dataclasses
import json
import math
import re
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch
from numpy.typing import NDArray
from torch import nn

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.export.verify import Answering, to_tensor
from pipeline.components.models.build import is_lightning_module, load_data
from pipeline.components.models.check import loaded_inputs, serves_through_hooks
from pipeline.components.serving.check import find_route
from pipeline.components.serving.route import Route, Served
from pipeline.components.trainers.lightning.kept import session_of
from pipeline.components.trainers.lightning.user_data import lightning_reads_loaders
from pipeline.core.compat.lightning import overrides
from pipeline.core.config.validate import Absent
from pipeline.core.console import warn_once
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Data, Schema
from pipeline.store import code
from pipeline.store.folder import RunFolder
from pipeline.store.result import Result, describe
from pipeline.store.tensors import read_sample


def on_route(folder: RunFolder, config: Config, model: nn.Module) -> nn.Module:
    """Returns a user's LightningModule as `Served`, and any other network as it is."""
    if not is_lightning_module(model):
        return _through_hooks(folder, config, model)
    stored, schema = folder.read_result().serving, folder.read_schema()
    route = Route.model_validate(stored or {})
    # The user may since have written the predict_step that a refusal asked for.
    has_same_step = overrides(model, "predict_step") == (route.step == "predict_step")
    if stored and has_same_step and not route.problem:
        datamodule = stored_datamodule(folder, config, model) if route.datamodule else None
        return Served(model, schema, route, datamodule)
    try:
        datamodule = stored_datamodule(folder, config, model)
        data = dataclasses.replace(load_data(config, schema), datamodule=datamodule)
    except (UserError, OSError) as error:
        if route.problem:
            return Served(model, schema, route)
        if stored:
            raise
        warn_once(
            f"{folder} does not record how it is served, and its data cannot be loaded to find "
            f"out. So only `forward` is called, without batch hooks or predict_step. {error}"
        )
        return Served(model, schema, Route())
    return Served(model, schema, _route_now(folder, model, data), data.datamodule)


def _through_hooks(folder: RunFolder, config: Config, network: nn.Module) -> nn.Module:
    """Returns a plain network behind its DataModule's batch hooks, if it was trained so."""
    result, schema = folder.read_result(), folder.read_schema()
    if result.serving:
        route = Route.model_validate(result.serving)
        datamodule = stored_datamodule(folder, config, network) if route.datamodule else None
        return Served(network, schema, route, datamodule)
    if result.is_complete or not isinstance(config.data, Custom):
        return network
    data = load_data(config, schema)  # A run records its route only when it ends.
    if not serves_through_hooks(config, data):
        return network
    return Served(network, schema, find_route(network, data), data.datamodule)


def _route_now(folder: RunFolder, module: nn.Module, data: Data) -> Route:
    result = folder.read_result()
    if result.serving or not result.is_complete:
        return find_route(module, data)
    # An earlier release described the inputs as they were after a DataModule's hooks.
    fields, _ = loaded_inputs(data)
    if fields.get("input_shape", data.schema.input_shape) != data.schema.input_shape:
        return Route()
    route = find_route(module, data)
    if not (route.is_plain or route.problem):
        warn_once(
            f"{folder} now predicts through its batch hooks and predict_step, so give it rows as "
            "its loader does. Exports by an earlier release call only `forward`: replace them "
            "with `pipeline export`."
        )
    return route


def stored_datamodule(folder: RunFolder, config: Config, model: nn.Module) -> Any:
    """Returns the DataModule as training set it up, since its hooks may depend on its split."""
    if isinstance(config.data, Absent):
        raise UserError(config.data.why_absent)
    schema = folder.read_schema()
    if not isinstance(config.data, Custom):
        return None
    if lightning_reads_loaders(config, Data(schema, {}, "", None), model):
        return session_of(model).open_data(config).datamodule
    return load_data(config, schema).datamodule


def datamodule_to_predict(folder: RunFolder, config: Config, served: Served) -> Any:
    """Returns the DataModule for a prediction on the project's own loader, if there is one."""
    if not isinstance(config.data, Custom):
        raise UserError(
            f"Give the rows to predict on: {folder} trained on data={config.data.name}."
        )
    datamodule = stored_datamodule(folder, config, served.module)
    if overrides(datamodule, "predict_dataloader"):
        return datamodule
    if datamodule is None and overrides(served.module, "predict_dataloader"):
        return None
    raise UserError(
        f"Give the rows to predict on: the project of {folder} has no predict_dataloader."
    )


OUTPUTS_FILE = "sample_outputs.safetensors"
FORWARD, SERVED = "forward", "served"
ROWS = 16
MAX_VALUES = 4096
"""Of each output. A language model gives millions, of which evenly spaced ones are kept."""
# Shares of an output's range. Threads and processors round differently, by about a millionth.
TOLERANCE = 1e-3
# When no file of the project has changed, only a gross difference is blamed on other code,
# such as a library's. A model may compute in half precision, or magnify its rounding.
GROSS_TOLERANCE = 0.02
NOISE_MARGIN = 4

Outputs = dict[str, NDArray[np.float64]]


class CodeChanged(UserError):
    """Today's code makes another function of the run's weights, or may do so."""


def keep_outputs(folder: RunFolder, config: Config, data: Data, model: nn.Module) -> None:
    """`model` is the one that is served, with the kept weights. It is moved to the CPU."""
    if data.sample is None:
        return
    is_ours = type(config.model).__module__.startswith("pipeline.")
    may_be_random = isinstance(config.model, Custom) or not is_ours
    kept: Outputs = {}
    noise: dict[str, float] = {}
    is_random = False
    for path, network in _paths(model.cpu().eval()).items():
        try:
            outputs = _outputs(path, network, data.schema, _encoded(data))
            if may_be_random:
                # A generator of the model's own does not follow the seed.
                repeated = _outputs(path, network, data.schema, _encoded(data))
                reseeded = _outputs(path, network, data.schema, _encoded(data), seed=1)
                is_random |= any(_gaps(reseeded[name], outputs[name]).any() for name in outputs)
                noise |= {name: _gaps(repeated[name], outputs[name]).max() for name in outputs}
        except Exception:  # The user's model may have no `forward`, or one that needs a GPU.
            continue
        kept |= outputs
    facts = {"steps": folder.read_result().steps, "noise": noise, "is_random": is_random}
    content = safetensors.numpy.save(kept, {"facts": json.dumps(facts)})
    # A plain write keeps a trial cheap. A file that was cut short counts as absent.
    folder.inventory.add(folder.path / OUTPUTS_FILE).write_bytes(content)


def _paths(model: nn.Module) -> dict[str, nn.Module]:
    """The ways in which the model is called: `eval` and `load` use one, and `predict` another."""
    if not isinstance(model, Served):
        return {FORWARD: model}
    paths = {} if model.route.datamodule else {FORWARD: model.module}
    return paths if model.route.is_plain or model.route.problem else paths | {SERVED: model}


_last_encoded: list[tuple[Any, Schema, Any]] = []


def _encoded(data: Data) -> Any:
    """The trials of a stack share their data, and encoding a table takes milliseconds."""
    if not any(rows is data.sample and schema is data.schema for rows, schema, _ in _last_encoded):
        _last_encoded[:] = [(data.sample, data.schema, to_tensor(data.schema, data.sample[:ROWS]))]
    return _last_encoded[0][2]


def require_same_outputs(folder: RunFolder, config: Config, model: nn.Module) -> None:
    """Raises CodeChanged unless the rebuilt model, with the kept weights, is the trained one."""
    result = folder.read_result()
    changed = code.changed_files(folder, result.used_code)
    kept, facts = _read_outputs(folder, result)
    sample = read_sample(folder)
    if not kept or sample is None:
        return _require_same_code(folder, config, changed)
    if facts["is_random"] and not changed:
        return  # Another processor or release of torch may draw other numbers from one seed.
    schema, route = folder.read_schema(), Route.model_validate(result.serving or {})
    if route.datamodule and not changed:
        return  # Building the DataModule would load the training data.
    networks = {FORWARD: model}
    if any(name.startswith(SERVED) for name in kept):
        datamodule = stored_datamodule(folder, config, model) if route.datamodule else None
        networks[SERVED] = Served(model, schema, route, datamodule)
    outputs: Outputs = {}
    try:
        for path, network in networks.items():
            if any(name.startswith(path) for name in kept):
                outputs |= _outputs(path, network, schema, to_tensor(schema, sample[:ROWS]))
    except Exception as error:  # The user's code may fail in any way.
        problem = f"the model now fails on the run's sample rows ({describe(error)})"
        raise _refusal(folder, changed, problem) from error
    for name, expected in kept.items():
        if not _agree(
            outputs.get(name), expected, facts["noise"].get(name, 0), strictly=bool(changed)
        ):
            problem = "the model no longer gives the outputs that it gave after training"
            raise _refusal(folder, changed, problem)


def _require_same_code(folder: RunFolder, config: Config, changed: list[str]) -> None:
    """For a run without outputs, such as an interrupted one: the model's own files must match."""
    result, settings = folder.read_result(), config.as_dict()["model"]
    of_model, contents = code.used_files(settings), code.snapshot()
    sources = [contents[file] or b"" for file in of_model]
    # `forward` may import a file that building the model has not, but then its name is spelled.
    words = set(re.findall(rb"\w+", b" ".join([str(settings).encode(), *sources])))
    changed = [file for file in changed if file in of_model or _module_name(file) in words]
    if (result.serving or {}).get("problem"):  # The user was asked to write a method.
        changed = [file for file in changed if not code.only_adds(folder, file, result.code[file])]
    if changed:
        problem = "it kept no outputs by which to tell that the model is still the same"
        raise _refusal(folder, changed, problem)


def _module_name(file: str) -> bytes:
    """The last part of the name of a module, or of a notebook's class."""
    return re.split(r"[./]", file.removesuffix(".py").removesuffix("/__init__"))[-1].encode()


def _refusal(folder: RunFolder, changed: list[str], problem: str) -> CodeChanged:
    if not changed:
        return CodeChanged(
            f"No file that {folder} imported from this project has changed, but {problem}.\n"
            "Restore its weights, and any library or other file that the model depends on. "
            f"The versions are in {folder}/provenance. A LightningModule must keep what it learns "
            "in buffers, or add it in on_save_checkpoint."
        )
    return CodeChanged(
        f"{', '.join(changed)} changed since {folder} was trained, and {problem}.\n"
        f"Restore the code, of which {folder}/{code.FOLDER} holds a copy, or train again."
    )


def _read_outputs(folder: RunFolder, result: Result) -> tuple[Outputs, dict[str, Any]]:
    """Empty if there are none, or if a resume has since trained on."""
    try:
        with safetensors.safe_open(folder.path / OUTPUTS_FILE, "numpy") as file:
            facts = json.loads(file.metadata()["facts"])
            outputs = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError):
        return {}, {}
    return (outputs if result.is_done and facts["steps"] == result.steps else {}), facts


def _outputs(path: str, model: nn.Module, schema: Schema, inputs: Any, seed: int = 0) -> Outputs:
    """The answers that `predict` starts from. The model may change its inputs in place."""
    is_named = isinstance(inputs, dict)
    inputs = {name: value.clone() for name, value in inputs.items()} if is_named else inputs.clone()
    answering = Answering(model, schema)
    with isolated_randomness(seed), torch.no_grad():
        if isinstance(model, Served):
            # In Lightning's own loop, since a module may prepare itself in `on_predict_start`.
            from pipeline.components.serving.route import predict

            (given,) = predict(model, [answering.normalise(inputs)])
            answers = answering.decode(given, inputs)
        else:
            answers = answering(inputs)
    # Rounding may turn a near tie into another class, so the scores are kept and not the choice.
    scores = {name: answer for name, answer in answers.items() if answer.is_floating_point()}
    thinned = {name: _thinned(answer) for name, answer in (scores or answers).items()}
    return {f"{path}/{name}": values for name, values in thinned.items() if values.size}


def _thinned(answer: torch.Tensor) -> NDArray[np.float64]:
    values = answer.detach().flatten()
    if len(values) > MAX_VALUES:
        stride = len(values) // MAX_VALUES + 1
        while math.gcd(stride, answer.shape[-1]) > 1:  # Or it would meet only some of the classes.
            stride += 1
        values = values[::stride]
    return values.double().contiguous().numpy()


def _gaps(given: NDArray[np.float64], expected: NDArray[np.float64]) -> NDArray[np.float64]:
    """Zero where both are NaN or the same infinity, and infinite where only one is."""
    is_same = (given == expected) | (np.isnan(given) & np.isnan(expected))
    with np.errstate(invalid="ignore"):
        gaps = np.abs(given - expected)
    return np.where(is_same, 0.0, np.where(np.isnan(gaps), np.inf, gaps))


def _agree(
    given: NDArray[np.float64] | None, expected: NDArray[np.float64], noise: float, strictly: bool
) -> bool:
    if given is None or given.shape != expected.shape:
        return False
    finite = expected[np.isfinite(expected)]
    spread = float(np.ptp(finite)) if finite.size else 0.0
    slack = 1e-5 * float(np.abs(finite).max(initial=0)) + NOISE_MARGIN * noise
    gaps = _gaps(given, expected)
    if strictly:
        return bool(gaps.max() <= TOLERANCE * spread + slack)
    return bool(gaps.mean() <= GROSS_TOLERANCE * spread + slack)
