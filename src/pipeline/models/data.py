"""Loads a run's data, preprocessed as its model asks."""

import dataclasses
import json
from weakref import WeakKeyDictionary

from torch import nn

from pipeline.compat.lightning import is_subclass
from pipeline.console import say
from pipeline.data.custom.load import undescribed
from pipeline.data.custom.options import CustomOptions
from pipeline.data.custom.splits import StreamSplit
from pipeline.data.input_files import watching_load
from pipeline.data.randomness import RandomState
from pipeline.data.splits import FeatureSplit, IndexedSplit
from pipeline.data.tokens import TokenSplit, tokenizer_of
from pipeline.models.adapt import with_loaded_inputs, with_one_input
from pipeline.models.build import gives_its_own_data, with_data_arguments
from pipeline.models.check import trial_mode
from pipeline.models.warm_start import (
    data_context,
    inherited_rows,
    leaks_from_source,
    require_recognised_rows,
)
from pipeline.plugin.config import Config
from pipeline.plugin.custom import KEYWORDS, Custom, locate
from pipeline.plugin.data import Data, DataContext, Plan, Split
from pipeline.plugin.schema import Schema
from pipeline.record.status import describe

CALIBRATION_BATCH_ROWS = 64
# Trials that share their data share these too.
_FEATURES: WeakKeyDictionary[Split, Split] = WeakKeyDictionary()


def data_key(config: Config) -> str:
    """Runs with the same key can share one loaded Data."""
    is_custom = isinstance(config.data, Custom)
    # A user's DataModule is given the batch size when it is built.
    unused = set() if is_custom else {"batch_size", "shuffle"}
    asked = {"init_from", "new_head", *config.model.preprocessing_options}
    return json.dumps(
        [
            config.data.model_dump(mode="json", exclude=unused),
            config.model.model_dump(mode="json", include=asked),
            type(config.model).preprocessing.__qualname__,
            getattr(config.model, "import_path", None) if is_custom else None,
            # A module that gives its own data is described with its own arguments.
            config.model.model_dump(mode="json") if _shares_target(config) else None,
        ],
        sort_keys=True,
    )


def _shares_target(config: Config) -> bool:
    path = getattr(config.model, "import_path", None)
    return path is not None and path == getattr(config.data, "import_path", None)


def load_data(config: Config, schema: Schema | None = None) -> Data:
    """With a stored run's schema, its preprocessing and labels are reused."""
    context = DataContext(schema) if schema else data_context(config)
    inherited, doubts = inherited_rows(config)
    context = dataclasses.replace(
        context, split_version=config.lineage.split_version, inherited=inherited
    )
    # Data that a user's code draws at random is then the same for every seed and on a resume.
    with RandomState(config.data.split_seed), watching_load(config.data) as files_read:
        data = _load(config, context)
        stream = data.splits.get("train")
        if isinstance(stream, StreamSplit) and stream.watch:
            stream.watch.only_warns = config.origin.has_first_defaults
        data = with_loaded_inputs(data, config.model, keeps_schema=context.schema is not None)
        data = with_one_input(data, config.model)
    cut = [
        f"{split.cut_rows:,} of the {split.rows:,} {name} rows have more than "
        f"{tokenizer_of(data.schema).max_length} tokens, and are cut."
        for name, split in data.splits.items()
        if isinstance(split, TokenSplit) and split.cut_rows
    ]
    if not schema and inherited is not None:
        require_recognised_rows(config, data)
    if not schema and (inherited is None or data.row_splits is None):
        doubts = leaks_from_source(config, data) or doubts
    return dataclasses.replace(
        data,
        schema=context.with_files(data.schema),
        notes=[*data.notes, *cut],
        warnings=data.warnings + doubts,
        inherited=inherited,
        files_read=files_read,
    )


def _load(config: Config, context: DataContext) -> Data:
    spec, model = config.data, config.model
    if not (isinstance(spec, CustomOptions) and _may_give_lightning_module(model)):
        return spec.load(context)
    # A run that began with other arguments for its data than for its module goes on that way.
    if gives_its_own_data(config) and not config.origin.has_first_defaults:
        shared = with_data_arguments(config)
        assert isinstance(shared, Custom)
        given = spec.source_arguments() | shared.arguments
        size = {"batch_size": given["batch_size"]} if "batch_size" in given else {}
        spec = spec.model_copy(update={KEYWORDS: given, **size})
    try:
        return spec.load(context)
    except (AttributeError, TypeError) as error:
        # This is what reading a module that is not there yet raises. Any other fault of the kind
        # comes again in training, with its traceback.
        if not _names_class(spec, "LightningModule", "LightningDataModule"):
            raise
        return undescribed(spec, describe(error))


def _may_give_lightning_module(spec: object) -> bool:
    """What a function gives is not known until the model is built, which follows the data."""
    if not isinstance(spec, Custom):
        return False
    target = locate(spec.import_path, "model._target_")
    return not isinstance(target, type) or is_subclass(target, "LightningModule")


def _names_class(spec: object, *bases: str) -> bool:
    if not isinstance(spec, Custom):
        return False
    return is_subclass(locate(spec.import_path, f"{getattr(spec, 'kind', '')}._target_"), *bases)


def with_frozen_features(config: Config, data: Data, model: nn.Module) -> Data:
    """Runs the frozen part of the model once on each row, unless the rows are augmented."""
    if (features := config.model.frozen_features(model)) is None:
        return data
    fixed = [s for s in data.splits.values() if isinstance(s, IndexedSplit) and not s.augments]
    if missing := [split for split in fixed if split not in _FEATURES]:
        say(f"Computing the frozen features of {sum(split.rows for split in missing):,} rows.")
        device = config.trainer.whole_model_device()
        with trial_mode(model.to(device)):
            for split in missing:
                _FEATURES[split] = FeatureSplit(split, lambda inputs: features(inputs.to(device)))
        model.cpu()
    splits = {name: _FEATURES.get(split, split) for name, split in data.splits.items()}
    return dataclasses.replace(data, splits=splits)


def calibrate(config: Config, data: Data, model: nn.Module) -> None:
    spec = config.model
    if (spec.init_from and not spec.new_head) or (read := spec.calibration(model)) is None:
        return
    device = config.trainer.whole_model_device()
    plan = Plan(CALIBRATION_BATCH_ROWS, training=True, shuffle=True)
    batches = data.splits["train"].batches(plan)
    with trial_mode(model.to(device)):
        read(batch._replace(inputs=batch.inputs.to(device)) for batch in batches)
    model.cpu()
