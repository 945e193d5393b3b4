"""Keeps the rows that a model has trained on out of its validation and test splits.

A row is known by a hash of its content. Copies of a row share a split, unless they repeat by
chance. After a warm start, rows keep the split that they had in the parent run.

Runs store these hashes and their splits depend on them, so a change here needs a new
`split_version`.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.components.data.partition import RowNumbers, fractions, partition
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Data, DataContext, DataSpec, RowSplits, Split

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

Codes = NDArray[np.int8]
"""Each row's split, as its place in SPLITS."""
SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST, NO_SPLIT = range(4)
FEW_COPIES = 0.02
"""Up to this share of the rows, copies are moved, and all other rows keep their plain split."""
SHARED_BY_CHANCE = 0.01


class RowKeys(NamedTuple):
    keys: Keys
    """The high bits hash a row's inputs, and the low bits its targets."""
    is_common: NDArray[np.bool_]
    """Whether the row's inputs repeat naturally, as in a table of a few categories."""


class KeyedRows(NamedTuple):
    """Labelled rows in their own order, with what tells whether a run has seen each."""

    split: Split
    keys: RowKeys
    groups: NDArray[Any] | None = None


def input_part(keys: Keys) -> Keys:
    return keys >> np.uint64(TARGET_BITS)


def target_part(keys: Keys) -> Keys:
    return keys & np.uint64(2**TARGET_BITS - 1)


def text_numbers(texts: Iterable[str]) -> Cells:
    """Returns a hash of each text, as a number that can stand in a cell."""
    return content_numbers(text.encode(errors="surrogatepass") for text in texts)


def content_numbers(contents: Iterable[bytes]) -> Cells:
    """Returns a six-byte hash of each content, which a float64 holds exactly."""
    digests = (hashlib.sha256(content).digest()[:6] for content in contents)
    return np.array([int.from_bytes(digest) for digest in digests], np.float64)


def keys_of_images(contents: Cells, labels: NDArray[Any]) -> RowKeys:
    """Returns the keys of images, given a hash of each. Images never repeat by chance."""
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
    """Hashes the rows in one pass. If any repeat, a second pass tells copies from chance."""
    keys, sample_hashes, sample = _keys_and_sample(chunks, len(is_category))
    found = RowKeys(keys, np.zeros(len(keys), bool))
    rows = _repeating_rows(keys)
    if not len(rows):
        return found
    hashes, firsts, set_of_row, sizes = np.unique(
        input_part(keys[rows]), return_index=True, return_inverse=True, return_counts=True
    )
    different = len(keys) - len(rows) + len(sizes)
    if different * MANY_REPEATS <= len(keys) and _are_categories(sample, is_category):
        return RowKeys(keys, np.ones(len(keys), bool))
    # A copy has the target of its original, so equal inputs with other targets suggest chance.
    targets_vary = np.bincount(set_of_row, keys[rows] != keys[rows[firsts]][set_of_row]) > 0
    if targets_vary.mean() > BY_CHANCE and _rare_rows_seldom_repeat(
        sample, np.isin(sample_hashes, hashes)
    ):
        found.is_common[rows] = True
        return found
    is_common = (targets_vary & (sizes >= MANY_REPEATS)) | (sizes > len(keys) / 10)
    # A row is also common if, with independent columns, a table of this size would hold it anyway.
    in_order = np.argsort(firsts)
    log_chances = _log_chances(_pick(chunks, rows[firsts[in_order]]), sample)
    is_common[in_order] |= np.log(len(keys)) + log_chances >= 0
    found.is_common[rows] = is_common[set_of_row]
    return found


def _repeating_rows(keys: Keys) -> NDArray[np.int64]:
    """Returns the rows whose inputs another row has too. It works in chunks, to save memory."""
    hashes = input_part(keys)
    hashes.sort()
    repeated = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
    pieces = (keys[first : first + CHUNK_CELLS] for first in range(0, len(keys), CHUNK_CELLS))
    return np.flatnonzero(np.concatenate([np.isin(input_part(p), repeated) for p in pieces]))


def _keys_and_sample(chunks: Chunks, columns: int) -> tuple[Keys, Keys, Cells]:
    """Returns all rows' keys, and the input hashes and the inputs of a sample of distinct rows.

    The sample has the smallest hashes, so it does not depend on the order of the rows.
    """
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
    """Yields the inputs of the rows that have these numbers, which must be sorted."""
    first = 0
    for inputs, _ in chunks():
        start, end = np.searchsorted(rows, [first, first + len(inputs)])
        if end > start:
            yield inputs[rows[start:end] - first]
        first += len(inputs)


def _log_chances(pieces: Iterable[Cells], sample: Cells) -> Cells:
    """Returns each row's log probability, if the sample's columns were independent."""
    known, chances = np.sort(_bits(sample).T), []
    for inputs in pieces:
        total = np.zeros(len(inputs))
        for column, values in zip(known, _bits(inputs).T, strict=True):
            counts = np.searchsorted(column, values, "right") - np.searchsorted(column, values)
            total += np.log(np.maximum(counts, 1) / len(sample))
        chances.append(total)
    return np.concatenate(chances)


def _rare_rows_seldom_repeat(sample: Cells, repeats: NDArray[np.bool_]) -> bool:
    """Returns whether the rarest quarter of the rows hardly repeats, which rules out copying."""
    by_rarity = np.argsort(_log_chances([sample], sample), kind="stable")
    rarest = repeats[by_rarity[: len(sample) // 4]]
    if_copied = repeats.mean() * len(rarest)
    allowed = min(if_copied / 5, BY_CHANCE * len(rarest))
    return bool(if_copied >= MANY_REPEATS and rarest.sum() <= allowed)


def _are_categories(sample: Cells, is_category: Sequence[bool]) -> bool:
    """Returns whether the columns are few, and each holds categories or small whole numbers."""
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
    salts = mix(np.arange(1, cells.shape[1] + 1, dtype=np.uint64))
    return np.asarray(mix(_bits(cells) ^ salts).sum(axis=1, dtype=np.uint64))


def _bits(cells: Cells) -> Keys:
    """Returns the cells' bits, with one pattern for 0.0 and -0.0, and one for every NaN."""
    return np.where(np.isnan(cells), np.nan, cells + 0.0).view(np.uint64)


def mix(values: Keys) -> Keys:
    """Applies SplitMix64's last step, after which each bit depends on all the others."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def as_codes(splits: Mapping[str, RowNumbers], rows: int) -> Codes:
    codes = np.full(rows, NO_SPLIT, np.int8)
    for name, numbers in splits.items():
        codes[numbers] = SPLITS.index(name)
    return codes


def as_splits(codes: Codes) -> dict[str, RowNumbers]:
    numbers = {name: np.flatnonzero(codes == code) for code, name in enumerate(SPLITS)}
    return {name: rows for name, rows in numbers.items() if len(rows)}


@dataclass
class Placement:
    """Moves copies and a parent run's rows among the splits that `partition` makes."""

    spec: DataSpec
    context: DataContext
    rows: RowKeys
    classes: NDArray[Any] | None = None
    groups: NDArray[Any] | None = None
    times: NDArray[Any] | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    validation_keys: Keys | None = None

    def place(self, plain: Codes | None = None) -> Codes:
        """Returns each row's final split. `plain` is the split that ignores copies and a parent."""
        count = len(self.rows.keys)
        if plain is None:
            plain = as_codes(partition(count, self.spec, self.classes), count)
        keeps_plain = self.context.split_version < 2 or (plain == TRAIN).all()
        codes = plain if keeps_plain else self._moved(plain)
        self._own = RowSplits(self.rows.keys, codes, has_moved=not np.array_equal(plain, codes))
        return codes

    def recorded_in(self, data: Data) -> Data:
        """Returns the data with each row's split, and with the notes and warnings about them."""
        return replace(
            data,
            notes=data.notes + self.notes,
            warnings=self.warnings + data.warnings,
            row_splits=self._own,
            validation_keys=self.validation_keys,
        )

    def _moved(self, plain: Codes) -> Codes:
        # Rows with the same time are together already, and at another time a row is a new event.
        copies = _copy_sets(self.rows) if self.times is None else None
        codes, units = plain, self.groups
        if copies is not None and self.groups is None:
            codes, units = self._with_copies_together(plain, copies), copies
        if self.context.inherited is not None:
            codes = self._with_earlier_splits(codes, units, self.context.inherited)
        codes = self._with_every_class_trained(plain, codes, units)
        if copies is not None and self.groups is not None:
            codes = self._without_held_out_copies(codes, copies)
        self._check_lost_splits(plain, codes)
        return codes

    def check_given_split(self, name: str, given: RowKeys, with_own: bool = True) -> None:
        """Warns if a split that the user gave has training rows. Its rows are never moved."""
        if name == "validation":
            self.validation_keys = given.keys
        own = self._own if with_own else None
        records = [record for record in (own, self.context.inherited) if record is not None]
        if not records:
            return
        trained = np.concatenate([record.keys[record.splits == TRAIN] for record in records])
        inputs = input_part(given.keys)
        is_common = np.isin(inputs, input_part(self.rows.keys[self.rows.is_common]))
        is_seen = np.isin(inputs, input_part(trained)) & ~(given.is_common | is_common)
        if is_seen.mean() > SHARED_BY_CHANCE:
            self.warnings.append(
                f"possible leak: the model trains, or has trained, on {is_seen.sum():,} of the "
                f"{len(inputs):,} rows given as the {name} split. Remove them there."
            )

    @property
    def _has_folds(self) -> bool:
        return bool(getattr(self.spec, "folds", None))

    def _with_copies_together(self, plain: Codes, copies: RowNumbers) -> Codes:
        later = np.flatnonzero(copies != np.arange(len(copies)))
        repeats = len(later)
        verb = "row repeats" if repeats == 1 else "rows repeat"
        self.notes.append(f"{repeats:,} {verb} an earlier one. Copies share a split.")
        if repeats > FEW_COPIES * len(copies):
            try:
                splits = partition(len(copies), self.spec, self.classes, copies)
            except UserError as error:
                raise UserError(
                    f"Copies of a row share a split, and these {len(copies):,} rows are copies of "
                    f"only {len(copies) - repeats:,}, each of which counts as a group. {error}"
                ) from error
            return as_codes(splits, len(copies))
        # Training comes first, so that it loses no class. With folds, each set is validated once.
        codes, rows = plain.copy(), np.union1d(later, copies[later])
        ranks = plain[rows] == TEST if self._has_folds else plain[rows]
        codes[rows] = _unify_splits(plain[rows], copies[rows], ranks)
        return codes

    def _with_earlier_splits(
        self, codes: Codes, units: NDArray[Any] | None, inherited: RowSplits
    ) -> Codes:
        earlier = earlier_splits(self.rows, inherited)
        is_fixed = earlier == TRAIN
        if self.times is None:
            is_fixed |= self._stays_held_out(codes, earlier)
        else:
            is_fixed &= ~self.rows.is_common  # An equal row at a later time is a new one.
            if self.groups is None and is_fixed.any():
                is_fixed = self.times <= self.times[is_fixed].max()
            earlier[is_fixed] = TRAIN
        placed = np.where(is_fixed, earlier, codes)
        if units is not None:
            placed = _unify_splits(placed, units, np.where(is_fixed, earlier, NO_SPLIT))
        if (placed != codes).any():
            self.notes.append(
                f"{(earlier == TRAIN).sum():,} rows stay in training, because the weights of "
                "model.init_from were trained on them."
            )
        return placed

    def _stays_held_out(self, codes: Codes, earlier: Codes) -> NDArray[np.bool_]:
        """Marks the rows that the parent held out, and that stay so to keep those splits' size."""
        names = fractions(self.spec).keys() - ({"validation"} if self._has_folds else set())
        stays = np.isin(earlier, [SPLITS.index(name) for name in names])
        left_to_train = (earlier == TRAIN) | ((codes == TRAIN) & ~stays)
        # Data that consists mostly of such rows was chosen in order to train on them.
        leaves_enough = 2 * left_to_train.sum() >= (codes == TRAIN).sum()
        return stays if leaves_enough else np.zeros_like(stays)

    def _with_every_class_trained(
        self, plain: Codes, codes: Codes, units: NDArray[Any] | None
    ) -> Codes:
        """Gives training a row, with its copies or its group, of each class that the moves took."""
        if self.classes is None:
            return codes
        lost = np.setdiff1d(self.classes[plain == TRAIN], self.classes[codes == TRAIN])
        if not len(lost):
            return codes
        units = np.arange(len(codes)) if units is None else units
        rows = np.flatnonzero(np.isin(self.classes, lost) & (plain == TRAIN))
        firsts = rows[np.unique(self.classes[rows], return_index=True)[1]]
        placed = np.where(np.isin(units, units[firsts]), np.int8(TRAIN), codes)
        # A table's classes are hashes here, so only those given as text can be named.
        names = f" ({', '.join(lost[:5])})" if lost.dtype.kind == "U" else ""
        cause = "copies of a row share a split"
        if self.context.inherited is not None:
            cause += ", and rows keep the split that they had in model.init_from"
        problem = f"{len(lost):,} class(es){names} would have no training row, because {cause}."
        for code in (VALIDATION, TEST):
            if (codes == code).any() and not (placed == code).any():
                raise UserError(
                    f"{problem} Training on them leaves nothing for the {SPLITS[code]} split. "
                    f"Add rows that differ, or set data.{SPLITS[code]} to 0 or to a path."
                )
        self.warnings.append(
            f"{problem} The model trains on them, so the scores may leave those classes out."
        )
        return placed

    def _without_held_out_copies(self, codes: Codes, copies: RowNumbers) -> Codes:
        """Drops held-out copies, since moving them to another split would divide their groups."""
        is_stray = codes != _unify_splits(codes, copies, codes)
        if is_stray.any():
            self.notes.append(
                f"Left out {is_stray.sum():,} held-out row(s) that repeat a row of another group "
                "in another split."
            )
        return np.where(is_stray, np.int8(NO_SPLIT), codes)

    def _check_lost_splits(self, plain: Codes, codes: Codes) -> None:
        for code in (VALIDATION, TEST):
            if (codes == code).any() or not (plain == code).any():
                continue
            problem = (
                f"no row is left for the {SPLITS[code]} split, because each is one that the model "
                "trains on, or that model.init_from has trained on."
            )
            if self._has_folds and code == VALIDATION:
                raise UserError(
                    f"data.fold: {problem} Validate on the fold that the earlier run validated "
                    "on, or leave data.folds out."
                )
            self.warnings.append(f"{problem} Add new rows, or name a file in data.{SPLITS[code]}.")


def with_ancestors(own: RowSplits, inherited: RowSplits | None) -> RowSplits:
    """Returns a run's rows, plus its ancestors' rows that it lacks or that only they trained on."""
    if inherited is None:
        return own
    inputs, theirs = input_part(own.keys), input_part(inherited.keys)
    known = np.where(
        inherited.splits == TRAIN,
        np.isin(theirs, inputs[own.splits == TRAIN]),
        np.isin(theirs, inputs),
    )
    return RowSplits(
        np.append(own.keys, inherited.keys[~known]), np.append(own.splits, inherited.splits[~known])
    )


def _copy_sets(rows: RowKeys) -> RowNumbers | None:
    """Returns the number of each row's first occurrence, or None if there are no copies."""
    copied = _repeating_rows(rows.keys)
    copied = copied[~rows.is_common[copied]]
    if not len(copied):
        return None
    _, first, sets = np.unique(
        input_part(rows.keys[copied]), return_index=True, return_inverse=True
    )
    originals = np.arange(len(rows.keys))
    originals[copied] = copied[first][sets]
    return originals


def _unify_splits(codes: Codes, units: NDArray[Any], ranks: NDArray[Any]) -> Codes:
    """Gives all rows of a unit the split of its lowest-ranked row, or of the first in a tie."""
    order = np.argsort(ranks, kind="stable")
    different, first = np.unique(units[order], return_index=True)
    return codes[order[first]][np.searchsorted(different, units)]


def earlier_splits(rows: RowKeys, inherited: RowSplits) -> Codes:
    """Returns each row's split in the parent: TRAIN if it was ever there, and NO_SPLIT if new."""
    earlier = np.full(len(rows.keys), NO_SPLIT, np.int8)
    inputs, theirs = input_part(rows.keys), input_part(inherited.keys)
    for code in (TEST, VALIDATION, TRAIN):
        earlier[np.isin(inputs, theirs[inherited.splits == code])] = code
    earlier[rows.is_common] = _matched_in_order(rows.keys[rows.is_common], inherited)
    return earlier


def _matched_in_order(keys: Keys, inherited: RowSplits) -> Codes:
    """Matches rows that repeat by chance in order: the third takes the parent's third's split."""
    order, their_order = np.argsort(keys, kind="stable"), np.argsort(inherited.keys, kind="stable")
    ours, theirs = keys[order], inherited.keys[their_order]
    turns = np.arange(len(ours)) - np.searchsorted(ours, ours)
    places = np.searchsorted(theirs, ours) + turns
    is_matched = places < np.searchsorted(theirs, ours, "right")
    earlier = np.full(len(keys), NO_SPLIT, np.int8)
    earlier[order[is_matched]] = inherited.splits[their_order[places[is_matched]]]
    return earlier
