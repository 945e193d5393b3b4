"""Keeps a model's outputs on a few of its rows, to tell later whether the code still gives them."""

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
from pipeline.components.models.build import load_data
from pipeline.components.serving.route import Route, Served, predict
from pipeline.components.trainers.lightning.kept import session_of
from pipeline.components.trainers.lightning.user_data import lightning_reads_loaders
from pipeline.core.config.validate import Absent
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Data, Schema
from pipeline.store import code
from pipeline.store.folder import RunFolder
from pipeline.store.result import Result, describe
from pipeline.store.tensors import read_sample

OUTPUTS_FILE = "sample_outputs.safetensors"
FORWARD, SERVED = "forward", "served"
ROWS = 16
MAX_VALUES = 4096
"""The most values kept of each output. A language model gives millions."""
# A tolerance is a share of an output's range. Processors round differently, by about a millionth.
TOLERANCE = 1e-3
# When no file of the project has changed, only a gross difference is blamed on other code,
# such as a library's. A model may compute in half precision, or magnify its rounding.
GROSS_TOLERANCE = 0.02
NOISE_MARGIN = 4

Outputs = dict[str, NDArray[np.float64]]


class CodeChanged(UserError):
    """The model's code has changed, so the run's weights may no longer give the same outputs."""


def keep_outputs(
    folder: RunFolder, config: Config, data: Data, model: nn.Module, as_trained: bool = False
) -> None:
    """Stores the outputs of the served model with the kept weights, and moves it to the CPU.

    Set `as_trained` for the very object that trained, which a rebuilt one must then agree with.
    """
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
    facts["as_trained"] = as_trained
    content = safetensors.numpy.save(kept, {"facts": json.dumps(facts)})
    # A plain write keeps a trial cheap. A file that was cut short counts as absent.
    folder.inventory.add(folder.path / OUTPUTS_FILE).write_bytes(content)


def _paths(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the ways to call the model. `eval` and `load` use one, and `predict` the other."""
    if not isinstance(model, Served):
        return {FORWARD: model}
    paths = {} if model.route.datamodule else {FORWARD: model.module}
    return paths if model.route.is_plain or model.route.problem else paths | {SERVED: model}


_last_encoded: list[tuple[Any, Schema, Any]] = []


def _encoded(data: Data) -> Any:
    """Returns the encoded sample rows. They are cached, as the trials of a stack share them."""
    if not any(rows is data.sample and schema is data.schema for rows, schema, _ in _last_encoded):
        _last_encoded[:] = [(data.sample, data.schema, to_tensor(data.schema, data.sample[:ROWS]))]
    return _last_encoded[0][2]


def require_whole_state(folder: RunFolder, config: Config, model: nn.Module) -> None:
    """Refuses a rebuilt model that answers otherwise than the object that trained.

    Once one has agreed, its own outputs replace the trained object's, and this does nothing.
    """
    kept, facts = _read_outputs(folder, folder.read_result())
    sample = read_sample(folder) if kept and facts.get("as_trained") else None
    if sample is None:
        return
    schema = folder.read_schema()
    outputs = _outputs(FORWARD, model.eval(), schema, to_tensor(schema, sample[:ROWS]))
    was_rounded = str(getattr(config.trainer, "precision", "")).endswith("16-true")
    for name, expected in kept.items():
        noise = facts["noise"].get(name, 0)
        if not _agree(outputs.get(name), expected, noise, strictly=not was_rounded):
            raise UserError(
                f"model: with the same weights, a new {type(model).__name__} gives other outputs "
                "than the one that trained, so its scores and answers would be wrong. It keeps "
                "state outside its state_dict, unless its code has changed.\n"
                "Keep all that `forward` needs in parameters and persistent buffers, as with "
                "`self.register_buffer(NAME, tensor)`, and train again."
            )


def require_same_outputs(folder: RunFolder, config: Config, model: nn.Module) -> None:
    """Raises CodeChanged unless the rebuilt model, with the kept weights, is the trained one."""
    require_whole_state(folder, config, model)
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
    """Raises CodeChanged if the model's own files changed. It is for runs without outputs."""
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
    """Returns the last part of the name of a module, or of a notebook's class."""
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
    """Returns the kept outputs, or none if a resume has trained on since, and their facts."""
    try:
        with safetensors.safe_open(folder.path / OUTPUTS_FILE, "numpy") as file:
            facts = json.loads(file.metadata()["facts"])
            outputs = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError):
        return {}, {}
    has_trained = result.is_done or facts.get("as_trained")
    return (outputs if has_trained and facts["steps"] == result.steps else {}), facts


def _outputs(path: str, model: nn.Module, schema: Schema, inputs: Any, seed: int = 0) -> Outputs:
    """Returns the model's answers on a copy of the inputs, which it may change in place."""
    is_named = isinstance(inputs, dict)
    inputs = {name: value.clone() for name, value in inputs.items()} if is_named else inputs.clone()
    answering = Answering(model, schema)
    with isolated_randomness(seed), torch.no_grad():
        if isinstance(model, Served):
            # Lightning's own loop runs, since a module may prepare itself in `on_predict_start`.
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
        while math.gcd(stride, answer.shape[-1]) > 1:  # The stride must visit every class.
            stride += 1
        values = values[::stride]
    return values.double().contiguous().numpy()


def _gaps(given: NDArray[np.float64], expected: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the absolute differences. Two NaNs count as equal, and one as infinitely far off."""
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
