"""Predicts with a stored run, a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch

from pipeline.errors import UserError
from pipeline.export.answers import Answering, to_arrays, to_tensor
from pipeline.export.standalone import answer_columns
from pipeline.record.folder import RunFolder
from pipeline.saved.config import read_config
from pipeline.saved.inputs import Chunk, read_chunks
from pipeline.saved.network import rebuild_or_stand_in

if TYPE_CHECKING:
    import pandas as pd

# Flat rows go through the network in large batches. Images and text widen inside it.
FLAT_BATCH_VALUES = 2**18


class Predictor:
    def __init__(self, folder: RunFolder) -> None:
        config = read_config(folder)
        network = rebuild_or_stand_in(folder, config)
        self.schema = schema = folder.read_schema()
        if not schema.input_shape and schema.task is None:
            raise UserError(
                f"The batches of {folder} were not single tensors, so there is no form to give "
                "rows in. Call pipeline.load(RUN).model yourself."
            )
        self.model = Answering(network, schema)
        self.batch_size = config.data.batch_size
        if len(schema.input_shape) == 1 and schema.input_dtype == "float32":
            widest = max(schema.input_shape[0], schema.outputs, 64)
            self.batch_size = max(self.batch_size, FLAT_BATCH_VALUES // widest)

    def tables(self, source: Any) -> Iterator[pa.Table]:
        """The answers in order. There is always one table at least, to give the columns."""
        chunk = None
        for chunk in read_chunks(source, self.schema):
            yield self._answer(chunk, to_tensor(self.schema, chunk.rows))
        if chunk is None:
            blank = np.zeros((1, *self.schema.input_shape), self.schema.input_dtype)
            lengths = np.array([1]) if self.schema.form == "text" else None
            yield self._answer(Chunk(blank, lengths=lengths), torch.from_numpy(blank))[:0]

    def frame(self, source: Any) -> pd.DataFrame:
        import pandas as pd

        frame = pa.concat_tables(self.tables(source)).to_pandas()
        return frame.set_axis(source.index) if isinstance(source, pd.DataFrame) else frame

    @torch.inference_mode()
    def _answer(self, chunk: Chunk, values: torch.Tensor) -> pa.Table:
        parts = []
        for first in range(0, len(values), self.batch_size):
            span = slice(first, first + self.batch_size)
            answers = self.model(values[span])
            if self.schema.task == "next_token":
                answers = _next_token(answers["logits"], chunk.lengths, span)
            parts.append(answers)
        joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        if any(answer.shape[:1] != values.shape[:1] for answer in joined.values()):
            raise UserError("The model's `forward` does not give one answer for each row.")
        columns = answer_columns(to_arrays(joined, self.schema), self.schema.labels)
        return pa.table(({"file": chunk.files} if chunk.files else {}) | columns)


def _next_token(logits: torch.Tensor, lengths: Any, span: slice) -> dict[str, torch.Tensor]:
    """The likeliest token after the end of each row."""
    ends = -1 if lengths is None else torch.from_numpy(lengths[span] - 1)
    probability, token = logits[torch.arange(len(logits)), ends].softmax(1).max(1)
    return {"prediction": token, "probability": probability}
