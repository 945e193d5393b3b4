"""The public API. Names load on first use, so that importing the package costs nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.api.commands import list_runs as list_runs
    from pipeline.api.commands import multirun as multirun
    from pipeline.api.commands import resume as resume
    from pipeline.api.commands import train as train
    from pipeline.api.run import Run as Run
    from pipeline.api.run import load as load
    from pipeline.api.sweep import Sweep as Sweep
    from pipeline.compare.results import ComparisonResults as ComparisonResults
    from pipeline.compare.results import compare_optimizers as compare_optimizers
    from pipeline.data.arrays.specs import ArrayDataSpec as ArrayDataSpec
    from pipeline.data.images.specs import ImageDataSpec as ImageDataSpec
    from pipeline.errors import UserError as UserError
    from pipeline.online.trainer import OnlineTrainer as OnlineTrainer
    from pipeline.optim.rule_spec import UpdateRuleSpec as UpdateRuleSpec
    from pipeline.plugin.config import Config as Config
    from pipeline.plugin.data import Batch as Batch
    from pipeline.plugin.data import Data as Data
    from pipeline.plugin.data import DataContext as DataContext
    from pipeline.plugin.data import DataSpec as DataSpec
    from pipeline.plugin.data import ImagePreprocessing as ImagePreprocessing
    from pipeline.plugin.data import ModelPreprocessing as ModelPreprocessing
    from pipeline.plugin.data import NamedTensors as NamedTensors
    from pipeline.plugin.data import Plan as Plan
    from pipeline.plugin.data import Split as Split
    from pipeline.plugin.evaluation import EvalContext as EvalContext
    from pipeline.plugin.evaluation import EvalSpec as EvalSpec
    from pipeline.plugin.exporter import ExportContext as ExportContext
    from pipeline.plugin.exporter import ExporterSpec as ExporterSpec
    from pipeline.plugin.form import Chunk as Chunk
    from pipeline.plugin.form import Form as Form
    from pipeline.plugin.form import Serving as Serving
    from pipeline.plugin.hooks import RunContext as RunContext
    from pipeline.plugin.hooks import hookimpl as hookimpl
    from pipeline.plugin.model import ModelContext as ModelContext
    from pipeline.plugin.model import ModelSpec as ModelSpec
    from pipeline.plugin.monitor import EvalReport as EvalReport
    from pipeline.plugin.monitor import Monitor as Monitor
    from pipeline.plugin.monitor import MonitorContext as MonitorContext
    from pipeline.plugin.monitor import MonitorSpec as MonitorSpec
    from pipeline.plugin.monitor import StepReport as StepReport
    from pipeline.plugin.optimizer import OptimizerNeeds as OptimizerNeeds
    from pipeline.plugin.optimizer import OptimizerSpec as OptimizerSpec
    from pipeline.plugin.scheduler import SchedulerContext as SchedulerContext
    from pipeline.plugin.scheduler import SchedulerSpec as SchedulerSpec
    from pipeline.plugin.schema import Schema as Schema
    from pipeline.plugin.spec import InputPath as InputPath
    from pipeline.plugin.task import Task as Task
    from pipeline.plugin.trainer import FitContext as FitContext
    from pipeline.plugin.trainer import Supervisor as Supervisor
    from pipeline.plugin.trainer import TrainerSpec as TrainerSpec

_HOMES = {
    "ArrayDataSpec": "data.arrays.specs",
    "Batch": "plugin.data",
    "Chunk": "plugin.form",
    "ComparisonResults": "compare.results",
    "Config": "plugin.config",
    "Data": "plugin.data",
    "DataContext": "plugin.data",
    "DataSpec": "plugin.data",
    "EvalContext": "plugin.evaluation",
    "EvalReport": "plugin.monitor",
    "EvalSpec": "plugin.evaluation",
    "ExportContext": "plugin.exporter",
    "ExporterSpec": "plugin.exporter",
    "FitContext": "plugin.trainer",
    "Form": "plugin.form",
    "ImageDataSpec": "data.images.specs",
    "ImagePreprocessing": "plugin.data",
    "InputPath": "plugin.spec",
    "ModelContext": "plugin.model",
    "ModelPreprocessing": "plugin.data",
    "ModelSpec": "plugin.model",
    "Monitor": "plugin.monitor",
    "MonitorContext": "plugin.monitor",
    "MonitorSpec": "plugin.monitor",
    "NamedTensors": "plugin.data",
    "OnlineTrainer": "online.trainer",
    "OptimizerNeeds": "plugin.optimizer",
    "OptimizerSpec": "plugin.optimizer",
    "Plan": "plugin.data",
    "Run": "api.run",
    "RunContext": "plugin.hooks",
    "SchedulerContext": "plugin.scheduler",
    "SchedulerSpec": "plugin.scheduler",
    "Schema": "plugin.schema",
    "Serving": "plugin.form",
    "Split": "plugin.data",
    "StepReport": "plugin.monitor",
    "Supervisor": "plugin.trainer",
    "Sweep": "api.sweep",
    "Task": "plugin.task",
    "TrainerSpec": "plugin.trainer",
    "UpdateRuleSpec": "optim.rule_spec",
    "UserError": "errors",
    "compare_optimizers": "compare.results",
    "hookimpl": "plugin.hooks",
    "list_runs": "api.commands",
    "load": "api.run",
    "multirun": "api.commands",
    "resume": "api.commands",
    "train": "api.commands",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute '{name}'")
    return getattr(importlib.import_module(f"pipeline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
