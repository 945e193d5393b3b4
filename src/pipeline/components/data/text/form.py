"""The forms of running text: `text` for a model of bytes, and `prompt` for one of tokens."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.components.data.arrays.form import ArrayForm, is_array
from pipeline.core.errors import UserError
from pipeline.core.plugin.form import Chunk, Form, Serving, count_lines
from pipeline.core.plugin.hooks import hookimpl


class TextForm(ArrayForm):
    """A row is a line of text, or its bytes."""

    source_hint = "To predict on text itself, give it in a list."

    def read(self, source: Any, size: int, keep: Sequence[str] = ()) -> Iterator[Chunk]:
        if not is_array(source):
            yield from self._last_bytes(
                _lines(source) if isinstance(source, Path) else source, size
            )
            return
        for chunk in super().read(source, size):
            if not 0 <= chunk.rows.min() <= chunk.rows.max() < self.schema.outputs:
                raise UserError(f"The model takes tokens from 0 to {self.schema.outputs - 1}.")
            yield chunk

    def count_rows(self, path: Path) -> int | None:
        return super().count_rows(path) if is_array(path) else count_lines(path)

    def fallback_data(self) -> None:
        return None

    def _last_bytes(self, texts: Iterable[str | bytes], size: int) -> Iterator[Chunk]:
        """Yields each text's last bytes, padded at the end, where a causal model does not look."""
        import numpy as np

        (length,) = self.schema.input_shape
        ends = ((t.encode() if isinstance(t, str) else t)[-length:] or b"\n" for t in texts)
        while part := list(itertools.islice(ends, size)):
            padded = np.frombuffer(b"".join(text.ljust(length) for text in part), np.uint8)
            yield Chunk(padded.reshape(-1, length), lengths=np.array([len(text) for text in part]))


class PromptForm(Form):
    """A row is a line of text, which the model's tokenizer reads."""

    source_hint = TextForm.source_hint

    def read(self, source: Any, size: int, keep: Sequence[str] = ()) -> Iterator[Chunk]:
        import pyarrow as pa

        if is_array(source):
            raise UserError("This run takes a list of texts, or a file with one on each line.")
        texts = iter(_lines(source) if isinstance(source, Path) else source)
        while part := list(itertools.islice(texts, size)):
            try:
                yield Chunk(pa.table({"text": pa.array(part, pa.string())}))
            except pa.ArrowInvalid as error:
                raise UserError("The text is not UTF-8. Save it as UTF-8.") from error

    def blank(self) -> Chunk:
        return next(self.read([""], 1))

    def count_rows(self, path: Path) -> int | None:
        return count_lines(path)

    def encode(self, rows: Any) -> Any:
        import numpy as np

        return np.zeros((len(rows), 0), np.float32)

    @property
    def text_columns(self) -> list[str]:
        return ["text"]

    def feeds(self, rows: Any) -> dict[str, Any]:
        return {"text": rows["text"].to_numpy()}

    def serving(self) -> Serving:
        return Serving(Path(__file__).with_name("serving.py"), {}, {"text": "text"})


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from (line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n") for line in file)
    except OSError as error:
        raise UserError(f"Cannot read '{path}': {error.strerror}.") from error


@hookimpl
def pipeline_components() -> dict[str, type[Form]]:
    return {"text": TextForm, "prompt": PromptForm}
