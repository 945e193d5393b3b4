"""Predicts with a stored run, a chunk at a time."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch

from pipeline.console import warn
from pipeline.data.forms import encode_rows, form_of
from pipeline.errors import UserError
from pipeline.export.answers import Answering
from pipeline.export.standalone import answer_columns
from pipeline.plugin.form import Chunk
from pipeline.record.folder import RunFolder
from pipeline.saved.config import read_config
from pipeline.saved.network import rebuild_or_stand_in
from pipeline.saved.output import is_present

if TYPE_CHECKING:
    import pandas as pd

# Flat rows go through the network in large batches. Images and text widen inside it.
FLAT_BATCH_VALUES = 2**18
CHUNK_VALUES = 2**22


class Predictor:
    def __init__(self, folder: RunFolder) -> None:
        config = read_config(folder)
        network = rebuild_or_stand_in(folder, config)
        self.schema = schema = folder.read_schema()
        if not (schema.input_shape or schema.named_inputs) and schema.task is None:
            raise UserError(
                f"The batches of {folder} were not single tensors, so there is no form to give "
                "rows in. Call pipeline.load(RUN).model yourself."
            )
        self.form, self.model = form_of(schema), Answering(network, schema)
        # A few columns may widen to thousands of inputs or classes.
        widest = max(math.prod(schema.input_shape), schema.outputs, 64)
        self.chunk_size = max(1, CHUNK_VALUES // widest)
        self.batch_size = config.data.batch_size
        if schema.is_flat:
            self.batch_size = max(self.batch_size, FLAT_BATCH_VALUES // widest)

    def tables(self, source: Any, keep: Sequence[str] = ()) -> Iterator[pa.Table]:
        """The answers in order. There is always one table at least, to give the columns."""
        is_path = isinstance(source, str | os.PathLike)
        if is_path and not is_present(source := Path(source).expanduser()):
            raise UserError(f"There is no file '{source}'. {self.form.source_hint}".strip())
        source = list(source) if isinstance(source, Iterator) else source
        chunk, self.form = None, form_of(self.schema)  # A form counts what is odd in its rows.
        for chunk in self.form.read(source, self.chunk_size, keep):
            if absent := [name for name in keep if name not in chunk.columns]:
                raise UserError(f"--keep: this run reads no table, so there is no '{absent[0]}'.")
            yield self._answer(chunk)
        for line in self.form.notes():
            warn(line)
        if chunk is None:
            blank = self.form.blank()
            columns = {name: [""] for name in keep} | dict(blank.columns)
            yield self._answer(dataclasses.replace(blank, columns=columns))[:0]

    def frame(self, source: Any) -> pd.DataFrame:
        import pandas as pd

        frame = pa.concat_tables(self.tables(source)).to_pandas()
        return frame.set_axis(source.index) if isinstance(source, pd.DataFrame) else frame

    def expected_rows(self, path: Path) -> int | None:
        with suppress(OSError, ValueError):  # Reading it will say what is wrong.
            return self.form.count_rows(path)
        return None

    @torch.inference_mode()
    def _answer(self, chunk: Chunk) -> pa.Table:
        task, parts = self.model.task, []
        # Text is encoded by the batch, so that each is padded to its own longest row.
        whole = None if self.schema.named_inputs else encode_rows(self.form, chunk.rows)
        for first in range(0, len(chunk.rows), self.batch_size):
            span = slice(first, first + self.batch_size)
            lengths = None if chunk.lengths is None else torch.from_numpy(chunk.lengths[span])
            values = encode_rows(self.form, chunk.rows[span]) if whole is None else whole[span]
            parts.append(task.row_answers(self.model(values), lengths))
        joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        if any(answer.shape[:1] != (len(chunk.rows),) for answer in joined.values()):
            raise UserError("The model's `forward` does not give one answer for each row.")
        columns = answer_columns(self.model.to_arrays(joined), task.answer_columns)
        if taken := [name for name in chunk.columns if name in columns]:
            raise UserError(f"--keep: the answers have a column '{taken[0]}' too. Rename yours.")
        return pa.table({**chunk.columns, **columns})
