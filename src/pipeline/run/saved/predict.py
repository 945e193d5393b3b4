"""Predicts with a stored run, a chunk at a time."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.data.splits import encode_rows, form_of
from pipeline.components.export.standalone import Arrays, answer_columns
from pipeline.components.export.verify import Answering
from pipeline.components.serving.route import OwnAnswers, Served, predict, predict_own_loader
from pipeline.components.trainers.ranks import map_tensors
from pipeline.core.compat.lightning import overrides
from pipeline.core.console import warn
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.form import Chunk
from pipeline.run.saved.export import read_config
from pipeline.run.saved.network import (
    choose_device,
    hide_unused_gpus,
    on_route,
    rebuild_or_stand_in,
)
from pipeline.run.saved.output import is_present
from pipeline.run.saved.sample_outputs import stored_datamodule
from pipeline.store.folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd

# Flat rows go through the network in large batches. Images and text widen inside it.
FLAT_BATCH_VALUES = 2**18
CHUNK_VALUES = 2**22
_NOT_BY_ROW = "The model's `forward` or `predict_step` does not give one answer for each row."
_NOT_A_COLUMN = (
    "The output '{name}' of predict_step does not fit in a table. Return tensors, or lists of "
    "numbers or texts, with an entry of the same shape for each row."
)


class Predictor:
    def __init__(self, folder: RunFolder, accelerator: str | None = None) -> None:
        config = read_config(folder)
        hide_unused_gpus(config, accelerator)
        self.folder, self.config = folder, config
        self.network = on_route(folder, config, rebuild_or_stand_in(folder, config))
        self.device = choose_device(config, self.network, accelerator)
        if isinstance(self.network, Served):
            self.network.device = self.device
        if not (isinstance(self.network, Served) and self.network.is_lightning):
            self.network.to(self.device)
        self.schema = schema = folder.read_schema()
        self.form, self.model = form_of(schema), Answering(self.network, schema)
        # A few columns may widen to thousands of inputs or classes.
        widest = max(math.prod(schema.input_shape), schema.outputs, 64)
        self.chunk_size = max(1, CHUNK_VALUES // widest)
        self.batch_size = config.data.batch_size
        if schema.is_flat:
            self.batch_size = max(self.batch_size, FLAT_BATCH_VALUES // widest)

    def tables(self, source: Any, keep: Sequence[str] = ()) -> Iterator[pa.Table]:
        """Yields the answers in order, in at least one table, so that the columns are known.

        Without a source, the rows are those of the project's own predict_dataloader.
        """
        if source is None:
            yield from self._own_loader_tables(keep)
            return
        self._require_form()
        if isinstance(source, str | os.PathLike):
            source = Path(source).expanduser()
            if not is_present(source):
                raise UserError(f"There is no file '{source}'. {self.form.source_hint}".strip())
        source = list(source) if isinstance(source, Iterator) else source
        chunk, self.form = None, form_of(self.schema)  # A form counts what is odd in its rows.
        for chunk in self.form.read(source, self.chunk_size, keep):
            absent = [name for name in keep if name not in chunk.columns]
            if absent:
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

    def _require_form(self) -> None:
        schema = self.schema
        if isinstance(self.network, Served) and self.network.route.problem:
            problem = self.network.route.problem
            raise UserError(f"{self.folder} cannot predict on given rows: {problem}")
        if not (schema.input_shape or schema.named_inputs) and schema.task is None:
            raise UserError(
                f"The batches of {self.folder} were not single tensors, so there is no form to "
                "give rows in. Call pipeline.load(RUN).model yourself."
            )

    def _own_loader_tables(self, keep: Sequence[str]) -> Iterator[pa.Table]:
        served = self.network
        if not (isinstance(served, Served) and served.is_lightning):
            raise UserError(
                "Give the rows to predict on. Only your own LightningModule, with its code at "
                "hand, can take them from a predict_dataloader."
            )
        if keep:
            raise UserError("--keep needs an INPUT. Have predict_step return the column in a dict.")
        if not served.route.serves_own_loader:
            raise UserError(f"{self.folder} cannot predict: {served.route.problem}")
        datamodule = _datamodule_to_predict(self.folder, self.config, served)
        with isolated_randomness(self.config.seed):
            batches = predict_own_loader(served, datamodule)
        if not batches:
            raise UserError("The project's predict_dataloader gives no rows.")
        # These batches have their real targets, so nothing that the step returns is left out.
        whole = served.route.model_copy(update={"omitted": []})
        reader = Served(served.module, self.schema, whole)
        has_several_loaders = any(index for index, _ in batches)
        for index, outputs in batches:
            table = pa.table(self._columns([reader.read(outputs)], [None], [None]))
            loader = pa.array([index] * len(table), pa.int64())
            yield table.add_column(0, "dataloader_idx", loader) if has_several_loaders else table

    @torch.no_grad()
    def _answer(self, chunk: Chunk) -> pa.Table:
        inputs, lengths = [], []
        # Text is encoded by the batch, so that each is padded to its own longest row.
        whole = None if self.schema.named_inputs else encode_rows(self.form, chunk.rows)
        for first in range(0, len(chunk.rows), self.batch_size):
            span = slice(first, first + self.batch_size)
            lengths.append(None if chunk.lengths is None else torch.from_numpy(chunk.lengths[span]))
            values = encode_rows(self.form, chunk.rows[span]) if whole is None else whole[span]
            inputs.append(self.model.normalise(values))
        if isinstance(self.network, Served):
            outputs: Iterable[Any] = predict(self.network, inputs)
        else:
            outputs = (self.network(part.to(self.device)) for part in inputs)
        outputs = (map_tensors(torch.Tensor.cpu, output) for output in outputs)
        columns = self._columns(outputs, inputs, lengths)
        if any(len(values) != len(chunk.rows) for values in columns.values()):
            raise UserError(_NOT_BY_ROW)
        taken = [name for name in chunk.columns if name in columns]
        if taken:
            raise UserError(f"--keep: the answers have a column '{taken[0]}' too. Rename yours.")
        return pa.table({**chunk.columns, **columns})

    def _columns(self, outputs: Iterable[Any], inputs: list[Any], lengths: list[Any]) -> Arrays:
        """Joins the outputs of some batches into the columns of a table."""
        task, parts = self.model.task, []
        for output, batch, length in zip(outputs, inputs, lengths, strict=True):
            if isinstance(output, OwnAnswers):
                parts.append(_own_arrays(output))
            else:
                answers = task.row_answers(self.model.decode(output, batch), length)
                parts.append(self.model.to_arrays(answers))
        if any(len({values.shape[:1] for values in part.values()} - {()}) != 1 for part in parts):
            raise UserError(_NOT_BY_ROW)
        # A number for the whole batch, such as its loss, belongs to no row.
        names = [name for name, values in parts[0].items() if values.ndim]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in names}
        return answer_columns(joined, task.answer_columns)


def _own_arrays(answers: OwnAnswers) -> Arrays:
    arrays = {}
    for name, values in answers.items():
        try:
            arrays[name] = np.asarray(values)
        except (TypeError, ValueError) as error:
            raise UserError(_NOT_A_COLUMN.format(name=name)) from error
        if arrays[name].dtype == object and not all(isinstance(v, str) for v in arrays[name].flat):
            raise UserError(_NOT_A_COLUMN.format(name=name))
    return arrays


def _datamodule_to_predict(folder: RunFolder, config: Config, served: Served) -> Any:
    """Returns the DataModule for a prediction on the project's own loader, if there is one."""
    if not isinstance(config.data, Custom):
        raise UserError(
            f"Give the rows to predict on: {folder} trained on data={config.data.name}."
        )
    datamodule = stored_datamodule(folder, config, served.module)
    if overrides(datamodule, "predict_dataloader"):
        return datamodule
    if datamodule is None and overrides(served.module, "predict_dataloader"):
        return None
    raise UserError(
        f"Give the rows to predict on: the project of {folder} has no predict_dataloader."
    )
