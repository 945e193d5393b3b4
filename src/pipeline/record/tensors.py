"""Weights and sample rows on disk, in formats that run no code when they load."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.console import short_path
from pipeline.errors import UserError
from pipeline.record.files import replacing
from pipeline.record.folder import RunFolder

if TYPE_CHECKING:
    import torch


def write_weights(path: Path, weights: Mapping[str, torch.Tensor]) -> None:
    from safetensors.torch import save

    # Copies, because safetensors refuses tied weights.
    copies = {name: value.detach().cpu().contiguous().clone() for name, value in weights.items()}
    with replacing(path) as partial:
        partial.write_bytes(save(copies))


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
    """The raw rows that exports are checked with, or None."""
    if (folder.path / "sample.npy").is_file():
        return np.load(folder.path / "sample.npy", allow_pickle=False)
    if (folder.path / "sample.parquet").is_file():
        import pyarrow.parquet

        return pyarrow.parquet.read_table(folder.path / "sample.parquet")
    return None
