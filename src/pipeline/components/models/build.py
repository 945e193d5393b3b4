"""Builds a run's model, and loads its data with the preprocessing that the model asks for."""

import dataclasses
import json
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from pipeline.components.data.custom.load import undescribed
from pipeline.components.data.custom.specs import CustomOptions
from pipeline.components.data.custom.splits import StreamSplit
from pipeline.components.data.input_files import watching_load
from pipeline.components.data.randomness import RandomState
from pipeline.components.data.splits import FeatureSplit, IndexedSplit, TokenSplit, tokenizer_of
from pipeline.components.models.adapt import adapt, names_class, with_loaded_inputs, with_one_input
from pipeline.components.models.check import check_model as check_model
from pipeline.components.models.check import is_lightning_module as is_lightning_module
from pipeline.components.models.check import trial_mode
from pipeline.components.models.networks import Embedded, embedding_width
from pipeline.components.models.warm_start import (
    data_context,
    inherited_rows,
    leaks_from_source,
    load_first_weights,
    require_recognised_rows,
)
from pipeline.core.compat.lightning import is_subclass, makes_layers_late
from pipeline.core.console import say
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import KEYWORDS, Custom, locate
from pipeline.core.plugin.data import Data, DataContext, Plan, Schema, Split
from pipeline.core.plugin.model import ModelContext, ModelSpec
from pipeline.store.result import describe

CALIBRATION_BATCH_ROWS = 64
# Trials that share their data also share its frozen features.
_FEATURES: WeakKeyDictionary[Split, Split] = WeakKeyDictionary()
_FROZEN_WHEN_BUILT: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
_WAITING_WEIGHTS: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


def build_model(
    config: Config,
    schema: Schema,
    *,
    warm_start: bool = True,
    datamodule: Any = None,
    set_up: bool = True,
) -> nn.Module:
    """Returns a new model, drawn from torch's global random state, which the caller seeds.

    With `warm_start=False`, the caller loads stored weights afterwards. With `set_up=False`, the
    caller runs a LightningModule's `setup`, and loads the first weights if that makes layers.
    """
    spec = with_data_arguments(config)
    context = ModelContext(schema.input_shape, schema.outputs, schema, not warm_start)
    model = _embedded(spec, context)
    if model is None:
        model = _network(spec, context)
    # Only a LightningModule needs the trainer here, whose plugin may not be installed.
    if set_up and is_lightning_module(model):
        config.trainer.prepare_model(model, datamodule)
    if warm_start and spec.init_from is not None and (set_up or not makes_layers_late(model)):
        load_first_weights(model, spec, schema)
    if _rebuilds(config):
        _FROZEN_WHEN_BUILT[model] = _frozen_names(model)
    return model


def gives_its_own_data(config: Config) -> bool:
    """Returns whether `model` and `data` name one LightningModule, which is built once."""
    return _shares_target(config) and names_class(config.model, "LightningModule")


def with_data_arguments(config: Config) -> ModelSpec:
    """Returns the model's spec, with the data's arguments too if both name one module."""
    if not gives_its_own_data(config):
        return config.model
    assert isinstance(config.model, Custom)
    assert isinstance(config.data, CustomOptions)
    arguments = config.data.source_arguments() | config.model.arguments
    return config.model.model_copy(update={KEYWORDS: arguments})


def checkpoint_weights(config: Config, model: nn.Module) -> dict[str, Any]:
    """Returns the model's state without the frozen weights that its spec can build again."""
    state = model.state_dict()
    for name in _rebuilt_names(model):
        del state[name]
    return state


def restore_model(
    config: Config, schema: Schema, weights: dict[str, Any], datamodule: Any = None
) -> nn.Module:
    """Builds the model again, and loads the weights that `checkpoint_weights` returned."""
    set_up = not config.trainer.sets_up_modules
    model = build_model(
        config, schema, warm_start=_rebuilds(config), datamodule=datamodule, set_up=set_up
    )
    if not set_up and makes_layers_late(model):
        _WAITING_WEIGHTS[model] = weights
        return model
    rebuilt = _rebuilt_names(model)
    if rebuilt:
        weights = {name: model.get_parameter(name) for name in rebuilt} | weights
    model.load_state_dict(weights)
    return model


def take_waiting_weights(model: nn.Module) -> dict[str, Any] | None:
    """Returns the weights that `restore_model` kept back until `setup` has made the layers."""
    return _WAITING_WEIGHTS.pop(model, None)


def _rebuilds(config: Config) -> bool:
    # The source of init_from may have trained further since, or be gone.
    return config.model.rebuilds_frozen and config.model.init_from is None


def _rebuilt_names(model: nn.Module) -> set[str]:
    """Returns the parameters that were frozen when the model was built, and still are."""
    names = _FROZEN_WHEN_BUILT.get(model)
    return names & _frozen_names(model) if names else set()


def _frozen_names(model: nn.Module) -> set[str]:
    parameters = model.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if not parameter.requires_grad}


def _embedded(spec: ModelSpec, context: ModelContext) -> nn.Module | None:
    """Returns the network behind category embeddings, or None if it needs none."""
    categories = context.schema.categories
    if spec.reads_category_codes or not categories or context.schema.named_inputs:
        return None
    width = context.input_shape[0] + sum(embedding_width(size) - 1 for size in categories)
    network = _network(spec, dataclasses.replace(context, input_shape=(width,)))
    return None if is_lightning_module(network) else Embedded(categories, network)


def _network(spec: ModelSpec, context: ModelContext) -> nn.Module:
    network = spec.build(context)
    if not isinstance(network, nn.Module):
        raise UserError(f"model={spec.name} built a {type(network).__name__}, not an nn.Module.")
    if isinstance(spec, Custom):
        adapt(network, context.schema)
    return network


def data_key(config: Config) -> str:
    """Returns a key that is equal for runs that can share one loaded Data."""
    is_custom = isinstance(config.data, Custom)
    # A user's DataModule is given the batch size when it is built.
    unused = set() if is_custom else {"batch_size", "shuffle"}
    asked = {"init_from", "init_layers", "new_head", *config.model.preprocessing_options}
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
    return path is not None and path == getattr(getattr(config, "data", None), "import_path", None)


def load_data(config: Config, schema: Schema | None = None) -> Data:
    """Loads the data. Given a stored run's schema, it reuses that preprocessing and labels."""
    context = DataContext(schema) if schema else data_context(config)
    inherited, warnings = inherited_rows(config)
    own_sets = [] if schema else [spec.own_set for spec in config.eval.values()]
    context = dataclasses.replace(
        context,
        split_version=config.lineage.split_version,
        inherited=inherited,
        own_sets=tuple(filter(None, own_sets)),
    )
    # Data that a user's code draws at random is then the same for every seed and on a resume.
    with RandomState(config.data.split_seed), watching_load(config.data) as files_read:
        data = _load(config, context)
        stream = data.splits.get("train")
        if isinstance(stream, StreamSplit) and stream.watch:
            stream.watch.only_warns = config.origin.has_first_defaults
        data = with_loaded_inputs(data, config, keeps_schema=context.schema is not None)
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
        warnings = leaks_from_source(config, data) or warnings
    return dataclasses.replace(
        data,
        schema=context.with_files(data.schema),
        notes=[*data.notes, *cut],
        warnings=data.warnings + warnings,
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
        # Loaders that read the training module raise these, as it does not exist yet. Any other
        # fault of this kind is raised again in training, with its traceback.
        if not names_class(spec, "LightningModule", "LightningDataModule"):
            raise
        return undescribed(spec, describe(error))


def _may_give_lightning_module(spec: object) -> bool:
    """Returns True for any function too, since it is called only after the data is loaded."""
    if not isinstance(spec, Custom):
        return False
    target = locate(spec.import_path, "model._target_")
    return not isinstance(target, type) or is_subclass(target, "LightningModule")


def with_frozen_features(config: Config, data: Data, model: nn.Module) -> Data:
    """Runs the frozen part of the model once on each row, unless the rows are augmented."""
    features = config.model.frozen_features(model)
    if features is None:
        return data
    fixed = [s for s in data.splits.values() if isinstance(s, IndexedSplit) and not s.augments]
    missing = [split for split in fixed if split not in _FEATURES]
    if missing:
        say(f"Computing the frozen features of {sum(split.rows for split in missing):,} rows.")
        device = config.trainer.whole_model_device()
        with trial_mode(model.to(device)):
            for split in missing:
                _FEATURES[split] = FeatureSplit(split, lambda inputs: features(inputs.to(device)))
        model.cpu()
    splits = {name: _FEATURES.get(split, split) for name, split in data.splits.items()}
    return dataclasses.replace(data, splits=splits)


def calibrate(config: Config, data: Data, model: nn.Module) -> None:
    """Lets a model that asks for it set its first state from the training rows."""
    spec = config.model
    read = None if spec.init_from and not spec.new_head else spec.calibration(model)
    if read is None:
        return
    device = config.trainer.whole_model_device()
    plan = Plan(CALIBRATION_BATCH_ROWS, training=True, shuffle=True)
    batches = data.splits["train"].batches(plan)
    with trial_mode(model.to(device)):
        read(batch._replace(inputs=batch.inputs.to(device)) for batch in batches)
    model.cpu()
