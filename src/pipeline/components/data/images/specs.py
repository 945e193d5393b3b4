"""The `images` data plugin, and the base of plugins that supply images as arrays."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat

from pipeline.components.data.folds import CrossValidated
from pipeline.core.plugin.data import Data, DataContext, Schema, Split
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import InputPath, Spec

Side = Annotated[int, Field(ge=1, le=4096)]


class ImageOptions(CrossValidated):
    """What all image data shares. A split that is given as a path has a folder per class."""

    form: ClassVar[str] = "image"

    task: Literal["classification"] | None = None
    """Always classification."""
    crop: int = Field(0, ge=0, le=4096)
    """In training, pad each side by this many pixels and crop at a random place."""
    flip: bool = False
    """In training, mirror half of the images left to right."""
    class_weights: Literal["balanced"] | list[PositiveFloat] | None = None
    """`balanced`, or a weight for each label in sorted order. They count in training only."""

    def load_split(self, path: str, schema: Schema) -> Split:
        from pipeline.components.data.images.load import load_extra_split

        return load_extra_split(self, path, schema)


class ImageDataSpec(ImageOptions):
    """A data plugin that supplies images, which are then split, scaled and augmented for it."""

    @abstractmethod
    def arrays(self) -> Mapping[str, Any]:
        """`x`, uint8 [rows, 1 or 3, height, width], and the labels `y`. Optional: fixed splits as
        `x_test`, `y_test`, `x_validation` and `y_validation`, which replace the fractions."""

    def load(self, context: DataContext) -> Data:
        from pipeline.components.data.images.load import load_arrays

        return load_arrays(self, context)


class Images(ImageOptions):
    """Image files of any size, in a folder per class."""

    path: InputPath
    """The folder that holds the class folders."""
    size: Side | tuple[Side, Side] | None = None
    """A side, or [height, width]. Null: the usual size of the images, scaled down to at most 64."""
    resize: Literal["crop", "pad", "stretch"] = "crop"
    """How an image of other proportions is fitted: cut to its centre, framed, or distorted."""
    channels: Literal[1, 3] | None = None
    """1 for grey, 3 for colour. Null: grey if every training image is."""
    in_memory: bool | None = None
    """Keep the decoded images, or else decode each batch. Null: keep them if memory allows."""

    def load(self, context: DataContext) -> Data:
        from pipeline.components.data.images.load import load_folder

        return load_folder(self, context)


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"images": Images}
