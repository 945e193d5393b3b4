"""Knows a row by a hash of its content, and tells copies from rows that repeat by chance.

Runs store these hashes and their splits depend on them, so a change here needs a new
`split_version`.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Cells = NDArray[np.float64]
Chunks = Callable[[], Iterable[tuple[Cells, Cells]]]
"""Makes a pass over the rows, giving their inputs and their targets as [rows, columns]."""

TARGET_BITS = 16
CHUNK_CELLS = 2**20
SAMPLE_ROWS = 20_000
MANY_REPEATS = 10
BY_CHANCE = 0.02
FEW_COLUMNS = 32
SMALL_NUMBER = 64


class RowKeys(NamedTuple):
    keys: Keys
    """The high bits hash a row's inputs, and the low bits its targets."""
    is_common: NDArray[np.bool_]
    """Whether the row's inputs repeat naturally, as in a table of a few categories."""


def input_part(keys: Keys) -> Keys:
    return keys >> np.uint64(TARGET_BITS)


def target_part(keys: Keys) -> Keys:
    return keys & np.uint64(2**TARGET_BITS - 1)


def text_numbers(texts: Iterable[str]) -> Cells:
    """A number to stand for each text in a cell."""
    return content_numbers(text.encode(errors="surrogatepass") for text in texts)


def content_numbers(contents: Iterable[bytes]) -> Cells:
    """Each has six bytes, which a float holds exactly."""
    digests = (hashlib.sha256(content).digest()[:6] for content in contents)
    return np.array([int.from_bytes(digest) for digest in digests], np.float64)


def keys_of_images(contents: Cells, labels: NDArray[Any]) -> RowKeys:
    """Images never repeat by chance. `contents` has a number for each image's pixels."""
    keys = _keys(contents[:, None], _target_cells(labels))
    return RowKeys(keys, np.zeros(len(keys), bool))


def keys_of_arrays(x: NDArray[Any], y: NDArray[Any]) -> RowKeys:
    step = max(1, CHUNK_CELLS // x[0].size)

    def chunks() -> Iterator[tuple[Cells, Cells]]:
        for first in range(0, len(x), step):
            # The model reads float32, so finer differences do not make another row.
            inputs = x[first : first + step].astype(np.float32).astype(np.float64)
            yield inputs.reshape(len(inputs), -1), _target_cells(y[first : first + step])

    return keys_of_rows(chunks, [False] * x[0].size)


def keys_of_rows(chunks: Chunks, is_category: Sequence[bool]) -> RowKeys:
    """Takes one pass, and a second if any row repeats."""
    keys, sample_hashes, sample = _keys_and_sample(chunks, len(is_category))
    found = RowKeys(keys, np.zeros(len(keys), bool))
    rows = repeating_rows(keys)
    if not len(rows):
        return found
    hashes, firsts, set_of_row, sizes = np.unique(
        input_part(keys[rows]), return_index=True, return_inverse=True, return_counts=True
    )
    different = len(keys) - len(rows) + len(sizes)
    if different * MANY_REPEATS <= len(keys) and _are_categories(sample, is_category):
        return RowKeys(keys, np.ones(len(keys), bool))
    # A copy has the target of its original.
    targets_vary = np.bincount(set_of_row, keys[rows] != keys[rows[firsts]][set_of_row]) > 0
    if targets_vary.mean() > BY_CHANCE and _spare_rare_rows(sample, np.isin(sample_hashes, hashes)):
        found.is_common[rows] = True
        return found
    is_common = (targets_vary & (sizes >= MANY_REPEATS)) | (sizes > len(keys) / 10)
    # A row is also common if, with independent columns, a table of this size would hold it anyway.
    in_order = np.argsort(firsts)
    log_chances = _log_chances(_pick(chunks, rows[firsts[in_order]]), sample)
    is_common[in_order] |= np.log(len(keys)) + log_chances >= 0
    found.is_common[rows] = is_common[set_of_row]
    return found


def repeating_rows(keys: Keys) -> NDArray[np.int64]:
    """The rows whose inputs another row has too, found with little memory for a long table."""
    hashes = input_part(keys)
    hashes.sort()
    repeated = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
    pieces = (keys[first : first + CHUNK_CELLS] for first in range(0, len(keys), CHUNK_CELLS))
    return np.flatnonzero(np.concatenate([np.isin(input_part(p), repeated) for p in pieces]))


def _keys_and_sample(chunks: Chunks, columns: int) -> tuple[Keys, Keys, Cells]:
    """The sample holds different rows, picked by their hashes, so their order does not matter."""
    size = min(SAMPLE_ROWS, max(100, CHUNK_CELLS // columns))
    keys, sample_keys, sample = [], np.empty(0, np.uint64), np.empty((0, columns))
    for inputs, targets in chunks():
        keys.append(_keys(inputs, targets))
        hashes = input_part(keys[-1])
        may_enter = hashes < sample_keys[-1] if len(sample) == size else slice(None)
        different, first = np.unique(np.append(sample_keys, hashes[may_enter]), return_index=True)
        sample_keys = different[:size]
        sample = np.concatenate([sample, inputs[may_enter]])[first[:size]]
    return np.concatenate(keys), sample_keys, sample


def _pick(chunks: Chunks, rows: NDArray[np.int64]) -> Iterator[Cells]:
    """The inputs of the rows that have these numbers, which are sorted."""
    first = 0
    for inputs, _ in chunks():
        start, end = np.searchsorted(rows, [first, first + len(inputs)])
        if end > start:
            yield inputs[rows[start:end] - first]
        first += len(inputs)


def _log_chances(pieces: Iterable[Cells], sample: Cells) -> Cells:
    """For each row, the sum of the logs of its values' shares in the sample."""
    known, chances = np.sort(_bits(sample).T), []
    for inputs in pieces:
        total = np.zeros(len(inputs))
        for column, values in zip(known, _bits(inputs).T, strict=True):
            counts = np.searchsorted(column, values, "right") - np.searchsorted(column, values)
            total += np.log(np.maximum(counts, 1) / len(sample))
        chances.append(total)
    return np.concatenate(chances)


def _spare_rare_rows(sample: Cells, repeats: NDArray[np.bool_]) -> bool:
    """Whether the rarest quarter hardly repeats. Copying would repeat it like the other rows."""
    by_rarity = np.argsort(_log_chances([sample], sample), kind="stable")
    rarest = repeats[by_rarity[: len(sample) // 4]]
    if_copied = repeats.mean() * len(rarest)
    allowed = min(if_copied / 5, BY_CHANCE * len(rarest))
    return bool(if_copied >= MANY_REPEATS and rarest.sum() <= allowed)


def _are_categories(sample: Cells, is_category: Sequence[bool]) -> bool:
    """Whether the columns are few, and each holds categories or small whole numbers."""
    numbers = np.nan_to_num(sample[:, ~np.array(is_category)])
    are_codes = (numbers == np.rint(numbers)) & (np.abs(numbers) < SMALL_NUMBER)
    return len(is_category) <= FEW_COLUMNS and bool(are_codes.all())


def _target_cells(targets: NDArray[Any]) -> Cells:
    if targets.dtype.kind == "U":
        labels, which = np.unique(targets, return_inverse=True)
        targets = text_numbers(labels)[which]
    return targets.astype(np.float64).reshape(len(targets), -1)


def _keys(inputs: Cells, targets: Cells) -> Keys:
    high = _hash_rows(inputs) << np.uint64(TARGET_BITS)
    return high | target_part(_hash_rows(targets))


def _hash_rows(cells: Cells) -> Keys:
    salts = _mix(np.arange(1, cells.shape[1] + 1, dtype=np.uint64))
    return np.asarray(_mix(_bits(cells) ^ salts).sum(axis=1, dtype=np.uint64))


def _bits(cells: Cells) -> Keys:
    """Equal values get equal bits, which 0.0 and -0.0, or two gaps, need not have."""
    return np.where(np.isnan(cells), np.nan, cells + 0.0).view(np.uint64)


def _mix(values: Keys) -> Keys:
    """SplitMix64's last step, after which each bit depends on all the others."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
