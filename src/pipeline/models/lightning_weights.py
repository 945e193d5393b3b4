"""Reads the weights out of a Lightning checkpoint, and runs no code from it.

Torch's `weights_only` refuses the whole file if it holds hyperparameters such as a Hydra config.
Here every class and function that tensors do not need is replaced by one that does nothing.
"""

import pickle
import types
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from pipeline.console import short_path
from pipeline.errors import UserError

_NEEDED = {
    "collections.OrderedDict",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor_v2",
}


class _Inert:
    """Accepts whatever a pickle does to an object."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _ignore(self, *_: Any, **__: Any) -> "_Inert":
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _NEEDED:
            return super().find_class(module, name)
        return type("Inert", (_Inert,), {})  # A new class each time, since a pickle may alter it.


def read_lightning_weights(path: Path, wanted: Collection[str]) -> dict[str, torch.Tensor]:
    """`wanted` are the model's names. The module may have held it as one of its attributes."""
    problem = f"model.init_from: {short_path(path)}"
    reader = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)
    try:
        # Torch would hand a TorchScript archive, or a file that is no zip, to other readers.
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            is_script = any(name.endswith("constants.pkl") for name in archive.namelist())
            if is_script or file.read(4) != b"PK\x03\x04":
                raise ValueError("torch.save did not write it")
        checkpoint = torch.load(path, "cpu", reader, weights_only=False)
    except Exception as error:
        raise UserError(f"{problem} cannot be read as a checkpoint: {error}.") from error
    state = checkpoint.get("state_dict") if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict):
        raise UserError(f"{problem} has no state_dict. For a run of ours, name the run's folder.")
    weights = {
        name.replace("_orig_mod.", ""): value  # torch.compile adds this.
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    return _without_prefix(weights, wanted)


def _without_prefix(
    weights: dict[str, torch.Tensor], wanted: Collection[str]
) -> dict[str, torch.Tensor]:
    if not wanted or not weights.keys().isdisjoint(wanted):
        return weights
    first = next(iter(wanted))
    prefixes = [name.removesuffix(first) for name in weights if name.endswith(f".{first}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + name in weights for name in wanted)]
    if len(prefixes) != 1:  # Such as a network and its average: the mismatch names both.
        return weights
    return {n.removeprefix(prefixes[0]): v for n, v in weights.items() if n.startswith(prefixes[0])}
