"""Reads and writes weights and sample rows, in formats that run no code when they load."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.console import short_path
from pipeline.core.errors import RunError, UserError
from pipeline.core.files import PARTIAL_SUFFIX, replacing
from pipeline.store.folder import RunFolder

if TYPE_CHECKING:
    import torch


def write_weights(path: Path, weights: Mapping[str, torch.Tensor]) -> None:
    """Saves the weights, and copies only those tensors that share their memory."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors, storages = {}, set()
    for name, value in weights.items():
        value = value.detach().cpu().contiguous()
        # safetensors refuses tied weights, and views of a larger tensor.
        storage = value.untyped_storage()
        is_shared = storage.data_ptr() in storages or storage.nbytes() != value.nbytes
        tensors[name] = value.clone() if is_shared else value
        storages.add(storage.data_ptr())
    # safetensors writes a temporary file with a name and a mode of its own, so it gets a folder.
    with replacing(path) as partial, TemporaryDirectory(PARTIAL_SUFFIX, ".", path.parent) as stage:
        staged = Path(stage, path.name)
        try:
            save_file(tensors, staged)
        except SafetensorError as error:
            raise RunError(
                f"Cannot write to {short_path(path.parent)}: {error}. What was saved is safe."
            ) from error
        partial.touch()
        shutil.copymode(partial, staged)
        staged.replace(partial)


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read the weights {short_path(path)}: {error}") from error


def write_sample(folder: RunFolder, sample: Any) -> None:
    if isinstance(sample, np.ndarray):
        with replacing(folder.path / "sample.npy") as partial, partial.open("wb") as file:
            np.save(file, sample, allow_pickle=False)
    elif sample is not None:
        import pyarrow.parquet

        with replacing(folder.path / "sample.parquet") as partial:
            pyarrow.parquet.write_table(sample, partial)


def read_sample(folder: RunFolder) -> Any:
    """Returns the raw rows that exports are checked with, or None if the run kept none."""
    if (folder.path / "sample.npy").is_file():
        return np.load(folder.path / "sample.npy", allow_pickle=False)
    if (folder.path / "sample.parquet").is_file():
        import pyarrow.parquet

        return pyarrow.parquet.read_table(folder.path / "sample.parquet")
    return None
