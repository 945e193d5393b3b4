"""Loads a run's data, preprocessed as its model asks."""

import dataclasses
import json

from torch import nn

from pipeline.data.randomness import isolated_randomness
from pipeline.models.warm_start import data_context
from pipeline.plugin.config import Config
from pipeline.plugin.custom import Custom
from pipeline.plugin.data import Data, DataContext
from pipeline.plugin.schema import Schema


def data_key(config: Config) -> str:
    """Runs with the same key can share one loaded Data."""
    # A user's DataModule is given the batch size when it is built.
    unused = set() if isinstance(config.data, Custom) else {"batch_size", "shuffle"}
    asked = {"init_from", "new_head", *config.model.preprocessing_options}
    return json.dumps(
        [
            config.data.model_dump(mode="json", exclude=unused),
            config.model.model_dump(mode="json", include=asked),
            type(config.model).preprocessing.__qualname__,
        ],
        sort_keys=True,
    )


def load_data(config: Config, schema: Schema | None = None) -> Data:
    """With a stored run's schema, its preprocessing and labels are reused."""
    context = DataContext(schema) if schema else data_context(config)
    # Data that a user's code draws at random is then the same for every seed and on a resume.
    with isolated_randomness(config.data.split_seed):
        data = config.data.load(context)
    return dataclasses.replace(data, schema=context.with_files(data.schema))


def with_frozen_features(config: Config, data: Data, model: nn.Module) -> Data:
    return data
