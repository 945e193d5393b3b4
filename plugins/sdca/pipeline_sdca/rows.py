"""The training rows as one sparse matrix, and the way from its columns back to the model."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from pipeline import Data, Plan, UserError

# At eight bytes each, this many values take 2 GiB, and twice that while they are read.
MAX_VALUES = 2**28
BATCH_VALUES = 2**20


@dataclass(frozen=True)
class Rows:
    matrix: Any
    """A CSR matrix of the plain inputs, each large category column as one-hot, and a constant 1."""
    targets: NDArray[Any]
    weights: NDArray[np.float64]


def check_rows(data: Data) -> None:
    """Estimates the size from the first batch, so that a refusal is quick."""
    split, plan = data.splits["train"], _plan(data)
    inputs = next(split.batches(plan)).inputs
    if not torch.equal(inputs, next(split.batches(replace(plan, training=False))).inputs):
        raise UserError(
            "trainer=sdca needs the same rows at each pass, so it cannot honour augmentation, "
            "such as data.crop or data.flip, or a loader that shuffles. Turn that off."
        )
    values = _values(_expand(inputs, data.schema.categories), data)
    _check_size(values * (split.rows or 0) // len(inputs))


def read_rows(data: Data) -> Rows:
    blocks, targets, weights, values = [], [], [], 0
    for batch in data.splits["train"].batches(_plan(data)):
        blocks.append(_expand(batch.inputs, data.schema.categories))
        targets.append(batch.targets)
        weights.append(torch.ones(batch.rows) if batch.weights is None else batch.weights)
        values += _values(blocks[-1], data)
        _check_size(values)
    matrix = sparse.vstack(blocks, format="csr")
    return Rows(matrix, torch.cat(targets).numpy(), torch.cat(weights).double().numpy())


def model_state(weights: NDArray[np.float64], data: Data) -> dict[str, torch.Tensor]:
    """Converts the solver's [scores, columns] weights to the state of model=linear."""
    solved, sizes = torch.from_numpy(weights), data.schema.categories
    if len(solved) < data.schema.outputs:
        # Two classes have one score, and the softmax of [0, z] is the sigmoid of z.
        solved = torch.cat([torch.zeros_like(solved), solved])
    plain, *tables, bias = solved.split([solved.shape[1] - sum(sizes) - 1, *sizes, 1], dim=1)
    state = {f"tables.{column}.weight": table.T for column, table in enumerate(tables)}
    return state | {"weight": plain, "bias": bias[:, 0]}


def _plan(data: Data) -> Plan:
    # A training plan is used because it includes the class weights.
    return Plan(max(1, BATCH_VALUES // math.prod(data.schema.input_shape)), training=True)


def _expand(inputs: torch.Tensor, categories: tuple[int, ...]) -> Any:
    flat = inputs.flatten(1).float().numpy()
    rows, plain = len(flat), flat.shape[1] - len(categories)
    ones, starts = np.ones(rows, np.float32), np.arange(rows + 1, dtype=np.int32)
    codes = [*flat[:, plain:].T.astype(np.int32), np.zeros(rows, np.int32)]
    one_hot = (
        sparse.csr_array((ones, column, starts), shape=(rows, size))
        for column, size in zip(codes, (*categories, 1), strict=True)
    )
    return sparse.hstack([sparse.csr_array(flat[:, :plain]), *one_hot], format="csr")


def _values(block: Any, data: Data) -> int:
    """Counts the nonzero inputs, plus a target and a dual variable for each row and output."""
    return int(block.nnz + 2 * block.shape[0] * data.schema.outputs)


def _check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise UserError(
            f"trainer=sdca holds the training rows in memory, up to {MAX_VALUES:,} values, "
            "and this data has more. Use trainer=lightning model=linear."
        )
