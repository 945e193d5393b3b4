"""The `image` form: a row is an image file, or its pixels at the model's size."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.components.data.arrays.form import ArrayForm, is_array
from pipeline.core.errors import UserError
from pipeline.core.plugin.form import Chunk, Form
from pipeline.core.plugin.hooks import hookimpl


class ImageForm(ArrayForm):
    """A row is an image file, or its pixels at the model's size."""

    def read(self, source: Any, size: int, keep: Sequence[str] = ()) -> Iterator[Chunk]:
        from pipeline.components.data.images.read import read_images

        if is_array(source):
            yield from super().read(source, size)
            return
        files = _image_files([source] if isinstance(source, Path) else source)
        for first in range(0, len(files), size):
            part = files[first : first + size]
            yield Chunk(read_images(part, self.schema), {"file": part})

    def count_rows(self, path: Path) -> int | None:
        return len(_image_files([path])) if path.is_dir() else super().count_rows(path)


def _image_files(paths: Iterable[Any]) -> list[str]:
    from pipeline.components.data.images.read import is_image, visible_files

    files = []
    for path in map(Path, paths):
        found = list(filter(is_image, visible_files(path))) if path.is_dir() else [path]
        if not found:
            raise UserError(f"There is no image in '{path}' or below it.")
        files += [str(file) for file in found]
    return files


@hookimpl
def pipeline_components() -> dict[str, type[Form]]:
    return {"image": ImageForm}
