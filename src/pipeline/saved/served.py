"""Puts a stored LightningModule on the route by which it is served."""

import dataclasses
from typing import Any

from torch import nn

from pipeline.compat.lightning import overrides
from pipeline.config.validate import Absent
from pipeline.console import warn_once
from pipeline.errors import UserError
from pipeline.lightning.kept import session_of
from pipeline.models.adapt import loaded_inputs
from pipeline.models.build import is_lightning_module
from pipeline.models.data import load_data
from pipeline.plugin.config import Config
from pipeline.plugin.custom import Custom
from pipeline.plugin.data import Data
from pipeline.record.folder import RunFolder
from pipeline.serving.check import find_route
from pipeline.serving.route import Route, Served


def on_route(folder: RunFolder, config: Config, model: nn.Module) -> nn.Module:
    """Returns a user's LightningModule as `Served`, and any other network as it is."""
    if not is_lightning_module(model):
        return model
    stored, schema = folder.read_result().serving, folder.read_schema()
    route = Route.model_validate(stored or {})
    # The user may since have written the predict_step that a refusal asked for.
    has_same_step = overrides(model, "predict_step") == (route.step == "predict_step")
    if stored and has_same_step and not route.problem:
        datamodule = stored_datamodule(config, model) if route.datamodule else None
        return Served(model, schema, route, datamodule)
    try:
        datamodule = stored_datamodule(config, model)
        data = dataclasses.replace(load_data(config, schema), datamodule=datamodule)
    except (UserError, OSError) as error:
        if route.problem:
            return Served(model, schema, route)
        if stored:
            raise
        warn_once(
            f"{folder} does not record how it is served, and its data cannot be loaded to find "
            f"out. So only `forward` is called, without batch hooks or predict_step. {error}"
        )
        return Served(model, schema, Route())
    return Served(model, schema, _route_now(folder, model, data), data.datamodule)


def _route_now(folder: RunFolder, module: nn.Module, data: Data) -> Route:
    result = folder.read_result()
    if result.serving or not result.is_complete:
        return find_route(module, data)
    # An earlier release described the inputs as they were after a DataModule's hooks.
    fields, _ = loaded_inputs(data)
    if fields.get("input_shape", data.schema.input_shape) != data.schema.input_shape:
        return Route()
    route = find_route(module, data)
    if not (route.is_plain or route.problem):
        warn_once(
            f"{folder} now predicts through its batch hooks and predict_step, so give it rows as "
            "its loader does. Exports by an earlier release call only `forward`: replace them "
            "with `pipeline export`."
        )
    return route


def stored_datamodule(config: Config, module: nn.Module) -> Any:
    """Returns it set up and with its saved state, since its hooks may use what it has learned."""
    if isinstance(config.data, Absent):
        raise UserError(config.data.why_absent)
    return session_of(module).open_data(config).datamodule


def datamodule_to_predict(folder: RunFolder, config: Config, served: Served) -> Any:
    """Returns the DataModule for a prediction on the project's own loader, if there is one."""
    if not isinstance(config.data, Custom):
        raise UserError(
            f"Give the rows to predict on: {folder} trained on data={config.data.name}."
        )
    datamodule = stored_datamodule(config, served.module)
    if overrides(datamodule, "predict_dataloader"):
        return datamodule
    if datamodule is None and overrides(served.module, "predict_dataloader"):
        return None
    raise UserError(
        f"Give the rows to predict on: the project of {folder} has no predict_dataloader."
    )
