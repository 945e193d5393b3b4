"""The data plugins that supply arrays: `digits`, `arrays` and `generated`."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, PositiveFloat

from pipeline.components.data.folds import CrossValidated
from pipeline.core.plugin.data import Data, DataContext, Schema, Split
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import InputPath, Spec


class ArrayDataSpec(CrossValidated):
    """A data plugin that supplies arrays, which are then split, scaled and batched for it."""

    standardize: bool = True
    """Scale the inputs by the training rows' mean and deviation, per feature or channel."""
    class_weights: Literal["balanced"] | list[PositiveFloat] | None = None
    """`balanced`, or a weight for each label in sorted order. They count in training only."""

    @abstractmethod
    def arrays(self) -> Mapping[str, Any]:
        """`x` and `y`, a row each. Optional: `weight`, and fixed splits as `x_test`, `y_test`,
        `x_validation` and `y_validation`, which replace the fractions."""

    def load(self, context: DataContext) -> Data:
        from pipeline.components.data.arrays.load import load_arrays

        return load_arrays(self, context)

    def load_split(self, path: str, schema: Schema) -> Split:
        from pipeline.components.data.arrays.load import encode_split, take_rows

        return encode_split(take_rows(self.read_file(path), path), schema, path)

    def read_file(self, path: str) -> Mapping[str, Any]:
        from pipeline.components.data.arrays.sources import read_npz

        return read_npz(path)


class Digits(ArrayDataSpec):
    """1,797 handwritten digits of 8x8 pixels, bundled with scikit-learn."""

    def arrays(self) -> Mapping[str, Any]:
        from pipeline.components.data.arrays.sources import read_digits

        images, labels = read_digits()
        return {"x": images[:, None], "y": labels}


class Arrays(ArrayDataSpec):
    """An .npz file with the inputs as `x` and the targets as `y`."""

    path: InputPath
    """The .npz file. It may hold fixed splits too, as x_test and y_test."""
    target: str | None = None
    """The array of targets, if it is not called y."""
    weight: str | None = None
    """An array of row weights."""

    def arrays(self) -> Mapping[str, Any]:
        return self.read_file(self.path)

    def read_file(self, path: str) -> Mapping[str, Any]:
        from pipeline.components.data.arrays.sources import read_npz

        return read_npz(path, self.target, self.weight)


class Generated(ArrayDataSpec):
    """Synthetic rows, the same on every run. The `quick` suite trains on them."""

    problem: Literal["clusters", "friedman", "patterns"] = "clusters"
    """32 features in 10 classes; Friedman's first regression problem; or 12x12 images."""
    rows: int = Field(20_000, ge=100, le=1_000_000)
    """How many to generate, for all splits together."""

    def arrays(self) -> Mapping[str, Any]:
        from pipeline.components.data.arrays.sources import PROBLEMS

        x, y = PROBLEMS[self.problem](self.rows)
        return {"x": x, "y": y}


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"digits": Digits, "arrays": Arrays, "generated": Generated}
