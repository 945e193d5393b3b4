"""Records up to which step a run with a larger budget could go on from this run's checkpoints.

The schedule declares that step. A user's code is watched as it runs: the steps are not shared if
it reads the budget, or keeps anything that a checkpoint would not carry to another folder.
"""

import dataclasses
import hashlib
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pipeline.core.compat.lightning import is_instance
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Data
from pipeline.core.plugin.monitor import Monitor, MonitorContext
from pipeline.core.plugin.trainer import LIMITS
from pipeline.store.folder import NAMES_OF_A_RUN, RunFolder

_STATELESS = (type, types.FunctionType, types.ModuleType, io.IOBase, weakref.ref)
_OF_THE_RUN = (Config, Data, MonitorContext)
_WRITTEN_IN_TRAINING = (
    *("metrics.jsonl", "system.jsonl", "tracking.json"),
    *("provenance", "code", "lightning"),
)
# torch sets these on an optimizer as it runs, and no update depends on them.
_TORCH_NOTES = ("_opt_called", "_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured")


def is_declared(value: object) -> bool:
    return vars(type(value)).get("ignores_budget") is True


def _is_users(value: object) -> bool:
    return not (type(value).__module__.startswith(("pipeline.", "torch.")) or is_declared(value))


class Trunk:
    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        model: nn.Module,
        total_steps: int | None,
        has_own_evaluations: bool,
    ) -> None:
        self._folder, self._config, self._model = folder, config, model
        self._step = 0
        self.obstacle: str | None = None
        """What the user's code has done that keeps the steps from being shared."""
        is_module = is_instance(model, "LightningModule")
        # A limit ends training before a trainer's own evaluation or a user's hook could, and the
        # last checkpoint would not tell that they had asked for a stop too.
        self._shares_last_step = not (has_own_evaluations or is_module)
        total = total_steps or sys.maxsize
        self.end = min(config.scheduler.shared_steps(total), total - (not self._shares_last_step))
        self._is_model_declared = is_declared(model) or is_declared(config.model)
        if is_module and not self._is_model_declared:
            self._note(f"{type(model).__name__} does not declare ignores_budget")
        self._monitors: dict[str, Monitor] = {}
        self._optimizers: Sequence[Optimizer] = ()
        self._first_states: dict[str, bytes | None] | None = None
        self._first_files = self._files() if config.lineage.keeps_trunk else set()

    def build_monitor(
        self, name: str, build: Callable[[MonitorContext], Monitor], context: MonitorContext
    ) -> Monitor:
        """Gives a user's monitor a context that notes whether the budget is read from it."""
        spec = self._config.monitor.get(name)
        if not (spec and _is_users(spec)):
            return build(context)
        trunk = self

        class Watched(MonitorContext):
            def __getattribute__(self, field: str) -> Any:
                if field in ("total_steps", "config"):
                    trunk._note(f"monitor.{name} reads context.{field}")
                return super().__getattribute__(field)

        def log(metrics: Mapping[str, float]) -> None:
            if self._first_states is None:
                self._note(f"monitor.{name} logs at each start")
            context.log(metrics)

        if self._config.lineage.keeps_trunk:
            monitor = build(Watched(**vars(dataclasses.replace(context, log=log))))
        else:
            monitor = build(context)
        self._monitors[name] = monitor
        return monitor

    def begin(self, step: int, optimizers: Sequence[Optimizer]) -> None:
        """Call it once the monitors have started."""
        self._optimizers, self._step = optimizers, step
        if step:  # What an earlier process has found stays true.
            before = self._folder.read_result()
            if before.shared_steps < min(step, self.end):
                self.end, self.obstacle = before.shared_steps, before.trunk_obstacle
        is_watched = self._config.lineage.keeps_trunk
        if not is_watched and step < self.end and (self._monitors or any(self._attributes())):
            self.end = step
        self._first_states = self._states() if is_watched and self.end else {}

    def check(self, step: int) -> None:
        """Call it with each checkpoint."""
        if self._step < step <= self.end and self._config.lineage.keeps_trunk:
            first = self._first_states or {}
            for name, state in self._states().items():
                if state is None or state != first.get(name):
                    self._note(f"{name} keeps state that a checkpoint does not hold")
            if self._monitors and self._files() - self._first_files:
                self._note("a monitor writes files in the run's folder")
            if self.obstacle:
                self.end = 0
        self._step = step

    def shared_steps(self, steps: int, stopped: Mapping[str, str] | None) -> int:
        by = stopped["by"] if stopped else None
        may_go_on = f"trainer.{by}" in LIMITS and self._shares_last_step
        has_last = by is None or by in self._config.monitor or may_go_on
        return max(0, min(self.end, steps if has_last else steps - 1))

    def _note(self, obstacle: str) -> None:
        if not self._step or self._step < self.end:
            self.obstacle = self.obstacle or obstacle

    def _files(self) -> set[str]:
        """Returns the names in the run's folder, apart from those that every run may write."""
        inventory = self._folder.inventory
        names = {file.relative_to(inventory.folder).parts[0] for file in inventory.files()}
        ours = {*NAMES_OF_A_RUN, *_WRITTEN_IN_TRAINING}
        for spec in self._config.eval:
            ours |= {self._folder.weights_file(spec).name, self._folder.state_file(spec).name}
        return names - ours

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        """Yields what the user's objects hold, unless they save it themselves."""
        spec = self._config.model
        if (isinstance(spec, Custom) or _is_users(spec)) and not self._is_model_declared:
            layers = self._model.modules()
            plain = [m for m in layers if type(m).get_extra_state is nn.Module.get_extra_state]
            yield "the model", [vars(layer) | {"training": None} for layer in plain]
        for name, monitor in self._monitors.items():
            while hasattr(monitor, "__wrapped__"):
                monitor = monitor.__wrapped__
            if type(monitor).state_dict is Monitor.state_dict:
                yield f"monitor.{name}", vars(monitor)
        parts = [] if is_declared(self._config.optimizer) else _parts(self._optimizers)
        for number, part in enumerate(filter(_is_users, parts)):
            if getattr(type(part), "state_dict", None) is Optimizer.state_dict:
                held = {key: v for key, v in vars(part).items() if key not in _TORCH_NOTES}
                # Loading adds this default, and Lightning loads only after the first look.
                held["defaults"] = {**held.get("defaults", {}), "differentiable": None}
                yield f"optimizer {number + 1}, {type(part).__name__},", (held, _recast(part))

    def _states(self) -> dict[str, bytes | None]:
        saved = [*self._model.modules(), *self._model.state_dict(keep_vars=True).values()]
        for optimizer in _parts(self._optimizers):
            saved += [optimizer, vars(optimizer).get("state"), vars(optimizer).get("param_groups")]
        return {name: _digest(held, saved) for name, held in self._attributes()}


def _parts(optimizers: Sequence[Any]) -> list[Any]:
    """Returns the optimizers, and those inside any of ours that joins or adopts others."""
    found = list(optimizers)
    for optimizer in optimizers:
        for value in vars(optimizer).values() if not _is_users(optimizer) else ():
            items = value if isinstance(value, list | tuple) else [value]
            found += _parts([item for item in items if hasattr(item, "param_groups")])
    return found


def _recast(optimizer: Optimizer) -> list[str]:
    """Returns the state's keys whose tensors torch would convert to another type on loading."""
    return [
        key
        for param, state in optimizer.state.items()
        if isinstance(param, torch.Tensor) and isinstance(state, dict)
        for key, value in state.items()
        if key != "step" and isinstance(value, torch.Tensor) and value.dtype != param.dtype
    ]


def _digest(value: Any, saved: Sequence[object]) -> bytes | None:
    """Returns a digest of all that `value` holds besides `saved`, or None if it cannot be read."""
    skipped = {id(item) for item in saved}

    class Reader(pickle.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            if id(item) in skipped or isinstance(item, (*_STATELESS, *_OF_THE_RUN)):
                return ""
            if isinstance(item, types.MethodType):
                return item.__name__
            if isinstance(item, torch.Tensor):
                content = item.detach().cpu().contiguous().view(-1).view(torch.uint8)
                return hashlib.sha256(content.numpy().tobytes()).hexdigest()
            return None

    content = io.BytesIO()
    try:
        Reader(content).dump(value)
    except Exception:  # A user's object may raise anything when it is pickled.
        return None
    return hashlib.sha256(content.getvalue()).digest()
