"""The public API. Names load on first use, so that importing the package costs nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.api.commands import list_runs as list_runs
    from pipeline.api.commands import multirun as multirun
    from pipeline.api.commands import resume as resume
    from pipeline.api.commands import train as train
    from pipeline.api.online.trainer import OnlineTrainer as OnlineTrainer
    from pipeline.api.results import Run as Run
    from pipeline.api.results import Sweep as Sweep
    from pipeline.api.results import load as load
    from pipeline.compare.results import ComparisonResults as ComparisonResults
    from pipeline.compare.results import compare_optimizers as compare_optimizers
    from pipeline.components.data.arrays.specs import ArrayDataSpec as ArrayDataSpec
    from pipeline.components.data.images.specs import ImageDataSpec as ImageDataSpec
    from pipeline.components.optim.rule_spec import UpdateRuleSpec as UpdateRuleSpec
    from pipeline.core.errors import UserError as UserError
    from pipeline.core.plugin.config import Config as Config
    from pipeline.core.plugin.data import Batch as Batch
    from pipeline.core.plugin.data import Data as Data
    from pipeline.core.plugin.data import DataContext as DataContext
    from pipeline.core.plugin.data import DataSpec as DataSpec
    from pipeline.core.plugin.data import ImagePreprocessing as ImagePreprocessing
    from pipeline.core.plugin.data import ModelPreprocessing as ModelPreprocessing
    from pipeline.core.plugin.data import NamedTensors as NamedTensors
    from pipeline.core.plugin.data import Plan as Plan
    from pipeline.core.plugin.data import Schema as Schema
    from pipeline.core.plugin.data import Split as Split
    from pipeline.core.plugin.evaluation import EvalContext as EvalContext
    from pipeline.core.plugin.evaluation import EvalSpec as EvalSpec
    from pipeline.core.plugin.exporter import ExportContext as ExportContext
    from pipeline.core.plugin.exporter import ExporterSpec as ExporterSpec
    from pipeline.core.plugin.form import Chunk as Chunk
    from pipeline.core.plugin.form import Form as Form
    from pipeline.core.plugin.form import Serving as Serving
    from pipeline.core.plugin.hooks import RunContext as RunContext
    from pipeline.core.plugin.hooks import hookimpl as hookimpl
    from pipeline.core.plugin.model import ModelContext as ModelContext
    from pipeline.core.plugin.model import ModelSpec as ModelSpec
    from pipeline.core.plugin.monitor import EvalReport as EvalReport
    from pipeline.core.plugin.monitor import Monitor as Monitor
    from pipeline.core.plugin.monitor import MonitorContext as MonitorContext
    from pipeline.core.plugin.monitor import MonitorSpec as MonitorSpec
    from pipeline.core.plugin.monitor import StepReport as StepReport
    from pipeline.core.plugin.optimizer import OptimizerNeeds as OptimizerNeeds
    from pipeline.core.plugin.optimizer import OptimizerSpec as OptimizerSpec
    from pipeline.core.plugin.optimizer import SchedulerContext as SchedulerContext
    from pipeline.core.plugin.optimizer import SchedulerSpec as SchedulerSpec
    from pipeline.core.plugin.spec import InputPath as InputPath
    from pipeline.core.plugin.task import Task as Task
    from pipeline.core.plugin.trainer import FitContext as FitContext
    from pipeline.core.plugin.trainer import Supervisor as Supervisor
    from pipeline.core.plugin.trainer import TrainerSpec as TrainerSpec

_HOMES = {
    "ArrayDataSpec": "pipeline.components.data.arrays.specs",
    "Batch": "pipeline.core.plugin.data",
    "Chunk": "pipeline.core.plugin.form",
    "ComparisonResults": "pipeline.compare.results",
    "Config": "pipeline.core.plugin.config",
    "Data": "pipeline.core.plugin.data",
    "DataContext": "pipeline.core.plugin.data",
    "DataSpec": "pipeline.core.plugin.data",
    "EvalContext": "pipeline.core.plugin.evaluation",
    "EvalReport": "pipeline.core.plugin.monitor",
    "EvalSpec": "pipeline.core.plugin.evaluation",
    "ExportContext": "pipeline.core.plugin.exporter",
    "ExporterSpec": "pipeline.core.plugin.exporter",
    "FitContext": "pipeline.core.plugin.trainer",
    "Form": "pipeline.core.plugin.form",
    "ImageDataSpec": "pipeline.components.data.images.specs",
    "ImagePreprocessing": "pipeline.core.plugin.data",
    "InputPath": "pipeline.core.plugin.spec",
    "ModelContext": "pipeline.core.plugin.model",
    "ModelPreprocessing": "pipeline.core.plugin.data",
    "ModelSpec": "pipeline.core.plugin.model",
    "Monitor": "pipeline.core.plugin.monitor",
    "MonitorContext": "pipeline.core.plugin.monitor",
    "MonitorSpec": "pipeline.core.plugin.monitor",
    "NamedTensors": "pipeline.core.plugin.data",
    "OnlineTrainer": "pipeline.api.online.trainer",
    "OptimizerNeeds": "pipeline.core.plugin.optimizer",
    "OptimizerSpec": "pipeline.core.plugin.optimizer",
    "Plan": "pipeline.core.plugin.data",
    "Run": "pipeline.api.results",
    "RunContext": "pipeline.core.plugin.hooks",
    "SchedulerContext": "pipeline.core.plugin.optimizer",
    "SchedulerSpec": "pipeline.core.plugin.optimizer",
    "Schema": "pipeline.core.plugin.data",
    "Serving": "pipeline.core.plugin.form",
    "Split": "pipeline.core.plugin.data",
    "StepReport": "pipeline.core.plugin.monitor",
    "Supervisor": "pipeline.core.plugin.trainer",
    "Sweep": "pipeline.api.results",
    "Task": "pipeline.core.plugin.task",
    "TrainerSpec": "pipeline.core.plugin.trainer",
    "UpdateRuleSpec": "pipeline.components.optim.rule_spec",
    "UserError": "pipeline.core.errors",
    "compare_optimizers": "pipeline.compare.results",
    "hookimpl": "pipeline.core.plugin.hooks",
    "list_runs": "pipeline.api.commands",
    "load": "pipeline.api.results",
    "multirun": "pipeline.api.commands",
    "resume": "pipeline.api.commands",
    "train": "pipeline.api.commands",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
