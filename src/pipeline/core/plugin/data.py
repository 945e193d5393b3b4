"""The contract of a data plugin: the schema, the splits and their batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, field_validator

from pipeline.core.errors import UserError
from pipeline.core.plugin.spec import InputPath, Spec

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from PIL.Image import Image


Fraction = Annotated[float, Field(ge=0, lt=1)]
TOKENIZER_FILE = "tokenizer.json"
SPLIT_VERSION = 2
"""Version 1 ignored duplicate rows, and the rows that a warm start's parent trained on.
It also balanced classes without their row weights, and read tables as `Notation.version` 1 does.
Its language models trained without the tokens that begin a prompt."""
FEATURES = "features"
"""The named input that holds the encoded columns other than text."""


class Schema(BaseModel):
    """Says how raw rows become inputs and outputs become predictions. Saved as schema.json."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    task: str | None
    """The name of a Task, or None for batches that only a user's LightningModule can read."""
    form: str = "array"
    """The name of a Form, which says what a raw row is."""
    input_shape: tuple[int, ...]
    """The shape of one model input, without the batch dimension."""
    input_dtype: Literal["float32", "int64"] = "float32"
    named_inputs: bool = False
    """Whether the model takes NamedTensors, whose second axis may vary from batch to batch."""
    categories: tuple[int, ...] = ()
    """The last len(categories) inputs are codes of large category columns, of these sizes."""
    outputs: int
    """One logit per class (two for two classes), one per token, or one value per target."""
    target_names: tuple[str, ...] = ()
    """The names of the targets, where there are several."""
    labels: tuple[bool, ...] | tuple[int, ...] | tuple[float, ...] | tuple[str, ...] = ()
    input_mean: tuple[float, ...] = (0.0,)
    input_scale: tuple[float, ...] = (1.0,)
    """Arrays and images: input = (raw - mean) / scale, one value or one per first-axis entry."""
    target_mean: tuple[float, ...] = (0.0,)
    target_scale: tuple[float, ...] = (1.0,)
    """Regression: answer = output * scale + mean."""
    preprocessing: dict[str, Any] = {}
    """What else this form needs, such as a table's columns."""
    files: dict[str, bytes] = Field({}, exclude=True, repr=False)
    """Files that the model asked to keep, such as a tokenizer. They go in the run's files/."""

    def file(self, name: str) -> bytes:
        if name not in self.files:
            raise UserError(f"The run's folder has no files/{name}. Copy the whole folder.")
        return self.files[name]

    @property
    def is_flat(self) -> bool:
        """Whether a row is a plain vector of numbers, which is cheap to run in large batches."""
        is_vector = len(self.input_shape) == 1 and self.input_dtype == "float32"
        return is_vector and not self.named_inputs


class NamedTensors(dict[str, "torch.Tensor"]):
    """A model's inputs by name, each with rows first. `.to()` and indexing act on them all."""

    def to(self, *args: Any, **kwargs: Any) -> NamedTensors:
        return NamedTensors({name: value.to(*args, **kwargs) for name, value in self.items()})

    def cpu(self) -> NamedTensors:
        return self.to("cpu")

    def __getitem__(self, key: Any) -> Any:
        """Returns the tensor of that name or, for any other index, those rows of each tensor."""
        if isinstance(key, str):
            return super().__getitem__(key)
        return NamedTensors({name: value[key] for name, value in self.items()})


Inputs: TypeAlias = "torch.Tensor | NamedTensors"


class Batch(NamedTuple):
    """One rank's part of a batch."""

    inputs: Any
    """A tensor, or NamedTensors if the schema says so."""
    targets: torch.Tensor
    """As the task encodes them, such as class indices [rows] or scaled values [rows, outputs]."""
    weights: torch.Tensor | None
    rows: int
    """Rows in the whole batch, over all ranks."""
    weight: float
    """The sum of the whole batch's row weights; its row count when there are none."""
    share: float = 1.0
    """This rank's fraction of `weight`. A rank with no rows gets a dummy row and a share of 0."""
    original: Any = None
    """The batch as a user's own Dataset or loader made it."""


@dataclass(frozen=True)
class Plan:
    """One pass over a split. The batches depend on these values and on nothing else."""

    batch_size: int
    """Rows across all ranks."""
    training: bool = False
    """Whether to augment, and to apply class weights."""
    shuffle: bool = False
    seed: int = 0
    epoch: int = 0
    start: int = 0
    """How many batches to skip."""
    every_nth: int = 1
    """Keeps rows 0, n, 2n and so on."""
    rank: int = 0
    world_size: int = 1
    device: torch.device | str = "cpu"
    """Where the batches will be used. A split may deliver them there or on the CPU."""
    skipped_rows: int = 0
    """Rows to leave out of the first batch. It is always 0 for a plugin's split."""


class Split(ABC):
    """Rows that can be read in batches, many times over."""

    rows: int | None
    """The number of rows, or None if only a full pass could tell."""
    warnings: Sequence[str] = ()
    """How these rows differ from the training rows, as lines for `pipeline eval` to show."""

    @abstractmethod
    def batches(self, plan: Plan) -> Iterator[Batch]:
        """Yields the same number of batches on every rank, without using global random state."""

    def batch_count(self, plan: Plan) -> int | None:
        """Returns the number of batches in a whole pass, whatever `plan.start` is."""
        if self.rows is None:
            return None
        return -(-len(range(0, self.rows, plan.every_nth)) // plan.batch_size)


class RowSplits(NamedTuple):
    """Which rows went to which split."""

    keys: NDArray[np.uint64]
    """A hash of each row's content."""
    splits: NDArray[np.int8]
    """0 for training, 1 for validation, 2 for the test split and 3 for none."""
    has_moved: bool = False
    """Whether rows changed split because they are duplicates, or because a parent run used them."""


@dataclass
class FilesRead:
    """The files that a user's own data code opened while it loaded, or that its arguments name."""

    stamps: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    """Each file's size and timestamps, by its path."""
    written: set[str] = field(default_factory=set)
    """The files that the code wrote itself, such as a cache."""
    in_folders: set[str] = field(default_factory=set)
    """The files that are known only because an argument names their folder."""
    listed: set[str] = field(default_factory=set)
    """The named files that lie in a folder which the code listed."""


@dataclass(frozen=True)
class Data:
    schema: Schema
    splits: dict[str, Split]
    """`train`, and `validation` and `test` where they have rows."""
    fingerprint: str
    """A hash that changes when the content changes, but not when the file moves."""
    sample: Any
    """Up to 64 raw training rows, to check exports with: a pyarrow Table, or a numpy array."""
    source: str = ""
    notes: list[str] = field(default_factory=list)
    """What was decided or skipped, as lines to show before training."""
    datamodule: Any = None
    """The user's LightningDataModule, for their module to find as `trainer.datamodule`."""
    warnings: list[str] = field(default_factory=list)
    """Reasons to distrust the scores, such as a likely leak."""
    row_splits: RowSplits | None = None
    """Stored with the run, so that a warm start from it knows which rows it trained on."""
    inherited: RowSplits | None = None
    """The row splits of the runs that this one descends from. The run sets it, not a plugin."""
    files_read: FilesRead | None = None
    """The files that `data=custom` read. The run sets this too."""
    validation_keys: NDArray[np.uint64] | None = None
    """The hashes of validation rows that were given apart, and so are not in `row_splits`."""


@dataclass(frozen=True)
class ImagePreprocessing:
    """Resize, crop to the centre, then (pixel - mean) / scale with pixels from 0 to 255."""

    resize: int | tuple[int, int]
    """The shorter side, or the height and width."""
    crop: tuple[int, int]
    resample: int
    """One of Pillow's `Resampling` filters."""
    mean: tuple[float, ...]
    """One for each channel."""
    scale: tuple[float, ...]

    def resize_and_crop(self, image: Image) -> Image:
        if isinstance(self.resize, int):
            size = [int(self.resize * side / min(image.size)) for side in image.size]
        else:
            size = list(reversed(self.resize))
        height, width = self.crop
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        return image.resize(size, self.resample).crop((left, top, left + width, top + height))


@dataclass(frozen=True)
class ModelPreprocessing:
    """What a model asks of the data, where it does not take the usual preprocessing."""

    tokenizer: bytes | None = None
    """A tokenizer.json of the `tokenizers` library. Text then arrives as the named inputs
    `input_ids`, `attention_mask` and, for several text columns, `token_type_ids`."""
    image: ImagePreprocessing | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    """By plain file name. They are kept in the run folder, and come back as `Schema.files`."""


@dataclass(frozen=True)
class DataContext:
    schema: Schema | None = None
    """When given, reuse its preprocessing and labels instead of fitting new ones."""
    new_targets: bool = False
    """Reuse only the input side of `schema`, and fit the task and labels afresh."""
    preprocessing: ModelPreprocessing = field(default_factory=ModelPreprocessing)
    split_version: int = SPLIT_VERSION
    """A stored run or sweep keeps the version that it began with."""
    inherited: RowSplits | None = None
    """With a warm start, the rows of the runs that the weights come from."""
    own_sets: tuple[str, ...] = ()
    """The sets of a user's own data, besides the three splits, that eval specs name."""

    def require_form(self, form: str) -> None:
        if self.schema is not None and self.schema.form != form:
            raise UserError(f"model.init_from: that run read {self.schema.form} data, not {form}.")

    def with_files(self, schema: Schema) -> Schema:
        files = dict(self.schema.files if self.schema else self.preprocessing.files)
        if self.preprocessing.tokenizer:
            files[TOKENIZER_FILE] = self.preprocessing.tokenizer
        return schema.model_copy(update={"files": {**files, **schema.files}})


class DataSpec(Spec):
    """Loads a data set and splits it."""

    kind: ClassVar[str] = "data"
    form: ClassVar[str] = "array"
    """The Form of its rows, for a model that chooses its own preprocessing."""

    task: str | None = None
    """Such as classification or regression. Null: inferred from the targets."""
    batch_size: int = Field(128, ge=1)
    """The rows in a batch, summed over all ranks, before gradient accumulation."""
    shuffle: bool = True
    """Reorder the training rows each epoch."""
    split_seed: int = Field(0, ge=0, lt=2**32)
    """Decides the split, whatever `seed` is."""
    validation: Fraction | InputPath = 0.1
    """The validation set, as a fraction of the rows or as a path."""
    test: Fraction | InputPath = 0.1
    """The test set, as a fraction of the rows or as a path."""

    @field_validator("validation", "test", mode="before")
    @classmethod
    def _refuse_other_numbers(cls, value: Any) -> Any:
        if isinstance(value, int | float) and not 0 <= value < 1:  # It is not a path either.
            raise ValueError("should be a fraction from 0 to below 1, or a path")
        return value

    @abstractmethod
    def load(self, context: DataContext) -> Data:
        """Loads the data. Trials share it, so it must not depend on `batch_size` or `shuffle`."""

    def load_split(self, path: str, schema: Schema) -> Split:
        """Reads further labelled rows, for an eval spec with a path of its own."""
        raise UserError(f"data={self.name} cannot read '{path}' as an extra evaluation set.")
