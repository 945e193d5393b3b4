"""One trial of a stack, and the update rules that step many trials' rows at once."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from pipeline.components.models.loss import build_loss
from pipeline.components.optim.build import build_update, evaluating
from pipeline.components.optim.carry import rescheduled, scheduled_settings
from pipeline.components.optim.groups import parameter_groups
from pipeline.components.optim.modify import build_modifiers
from pipeline.components.optim.roles import Setup
from pipeline.components.optim.rule import apply_rule, initial_state
from pipeline.components.optim.rule_spec import UpdateRuleSpec
from pipeline.components.optim.scheduler_specs import Curve, OneCycle, Plateau
from pipeline.components.optim.schedules import after_evaluation
from pipeline.components.optim.specs import Adam
from pipeline.components.optim.update import Rates, Update, clipper, training_loss
from pipeline.components.trainers.budget import (
    epoch_size,
    last_step_by_epochs,
    last_step_by_examples,
)
from pipeline.components.trainers.forking import FORKED, skipped_rows
from pipeline.components.trainers.raised_limit import RateWatch
from pipeline.components.trainers.stacked.gradients import Layout, Tensors, TrialDropout
from pipeline.components.trainers.stacked.method import GradientMethod, trained_parameters
from pipeline.core.compat.torch import fused_adam, hook_count
from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Batch, Plan
from pipeline.core.plugin.monitor import StepReport
from pipeline.core.plugin.optimizer import SchedulerContext
from pipeline.core.plugin.trainer import FitContext

# These operations are elementwise and exactly rounded, so every row of a stack gets the same bits.
_EXACT = {
    *("add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "rtruediv", "reciprocal", "neg"),
    *("abs", "sign", "sqrt", "square", "maximum", "minimum", "clamp", "clamp_min", "clamp_max"),
    *("where", "gt", "ge", "lt", "le", "eq", "ne", "clone", "zeros_like", "ones_like"),
}
_PER_TRIAL = {"lr", "weight_decay", "groups"}


class StackedTrial:
    """Holds one run's model and optimizer, and reports its steps to its supervisor."""

    def __init__(self, context: FitContext, method: GradientMethod) -> None:
        """Builds the optimizer and starts the supervisor. Call it in the run's random state."""
        config, self.supervisor = context.config, context.supervisor
        self.context, self.method = context, method
        self.device = torch.device(config.trainer.device_type())
        self.model = context.model.to(self.device)
        self.loss = build_loss(config.model, context.data.schema)
        self.params = trained_parameters(self.model)
        self.update = self._build_update()
        total_steps = self._total_steps()
        self.update.modifiers = build_modifiers(config, self.update.optimizer)
        self._unscheduled = scheduled_settings(self.update.optimizer)
        self._build_scheduler = functools.partial(
            config.scheduler.build,
            SchedulerContext(self.update.optimizer, total_steps, self.supervisor.direction),
        )
        self.update.scheduler = self._build_scheduler()
        self.dropout = TrialDropout(method.dropout_rates, config.seed, self.device)
        if self.supervisor.resumed:
            self._load_state(self.supervisor.resumed)
        self._rates = RateWatch(context)
        steps_left = total_steps and total_steps - self.supervisor.steps
        self._rates.require_length(self.update.scheduler, steps_left)
        self._rates.check([self.update.optimizer])
        hooks = hook_count(self.model)
        self.supervisor.start(
            total_steps=total_steps,
            state=self._state,
            optimizers=[self.update.optimizer],
            evaluating=lambda: evaluating(self.update.optimizer),
            on_evaluation=lambda r: after_evaluation(self.update.scheduler, r, config.objective),
        )
        if method.gradients and hook_count(self.model) != hooks:
            raise UserError(
                "A monitor puts hooks on the model, which a batched model would not call. "
                "Set trainer.batched=false."
            )

    def plan(self) -> Plan:
        """Returns the plan of the batches from the run's current position on."""
        config = self.context.config
        return Plan(
            config.data.batch_size,
            training=True,
            shuffle=config.data.shuffle,
            seed=config.seed,
            epoch=self.supervisor.epoch,
            start=self.supervisor.position,
            skipped_rows=skipped_rows(self.supervisor),
            device=self.device,
        )

    def _batches(self) -> Iterator[tuple[Batch, bool]]:
        """Yields batches forever, each with whether it is the last of its epoch."""
        plan = self.plan()
        while True:
            # This reads one batch ahead, since a stream does not tell its length.
            padded = itertools.chain(self.context.data.splits["train"].batches(plan), [None])
            batch = None
            for batch, following in itertools.pairwise(padded):
                assert batch is not None
                yield batch, following is None
            if batch is None:
                raise RunError(f"The training data gave no batch in epoch {plan.epoch}.")
            plan = dataclasses.replace(plan, epoch=plan.epoch + 1, start=0, skipped_rows=0)

    def report(
        self, loss: Tensor | float, rates: Rates, rows: int, weight: float, ends_epoch: bool
    ) -> bool:
        """Returns whether to stop."""
        supervisor = self.supervisor
        place = supervisor.steps + 1, supervisor.epoch, supervisor.position + 1
        if supervisor.step(StepReport(*place, loss, rates[0], rows, weight, ends_epoch, rates)):
            return True
        self._rates.check([self.update.optimizer])
        return False

    def train_alone(self) -> None:
        for batch, ends_epoch in self._batches():
            rates = self.update.rates
            loss = self.update.step(
                functools.partial(training_loss, self.model, self.loss, batch, self.device)
            )
            if self.update.hook:
                self.update.hook(batch, self.supervisor.steps + 1)
            if self.report(loss, rates, batch.rows, batch.weight, ends_epoch):
                return

    def _build_update(self) -> Update:
        config = self.context.config
        clip, data = clipper(config.trainer), self.context.data
        setup = Setup.of(config, self.model, data.schema, data.sample)
        setup = dataclasses.replace(setup, count_steps=self._total_steps)
        saved = (self.supervisor.resumed or {}).get("optimizer")
        # A fork keeps its parent's torch optimizer, even if its own settings could be batched.
        may_batch = self.method.gradients and (saved is None or "rates" in saved)
        if not (may_batch and is_batchable(config, self.params)):
            return build_update(config.optimizer, self.model, clip, setup)
        assert isinstance(config.optimizer, UpdateRuleSpec)
        groups = parameter_groups(config.optimizer, self.model, setup)
        return Update(RowOptimizer(config.optimizer, groups, self.params), clip=clip)

    def _total_steps(self) -> int | None:
        spec = self.context.config.trainer
        split, plan = self.context.data.splits["train"], self.plan()
        batches = split.batch_count(plan)
        epochs = spec.epoch_limit
        by_epochs = epochs and batches and last_step_by_epochs(epochs, batches, self.supervisor)
        by_examples = last_step_by_examples(spec, epoch_size(split, plan), self.supervisor)
        if spec.max_examples and not (by_examples or spec.max_steps):
            return None
        return min(filter(None, [spec.max_steps, by_epochs, by_examples]), default=None)

    def _state(self) -> dict[str, Any]:
        scheduler = self.update.scheduler
        return {
            "batched": self.method.gradients is not None,
            "optimizer": self.update.optimizer.state_dict(),
            "modifiers": self.update.modifiers and self.update.modifiers.state_dict(),
            "scheduler": scheduler and scheduler.state_dict(),
            "dropout": {self.device.type: self.dropout.generator.get_state()},
        }

    def _load_state(self, saved: dict[str, Any]) -> None:
        # The scheduler is loaded second, so that its learning rate is the one that stays.
        optimizer, forked = self.update.optimizer, saved.get(FORKED)
        if saved["optimizer"] is not None:
            optimizer.load_state_dict(saved["optimizer"])
        elif isinstance(optimizer, RowOptimizer):
            optimizer.first_step = self.supervisor.steps
        if self.update.modifiers:
            self.update.modifiers.load_state_dict(saved["modifiers"])
        if forked and forked["reschedules"]:
            self.update.scheduler = rescheduled(
                optimizer,
                self._unscheduled,
                self._build_scheduler,
                forked["step"],
                forked["plateau"],
            )
        elif self.update.scheduler:
            self.update.scheduler.load_state_dict(saved["scheduler"])
        if self.device.type in saved["dropout"]:
            self.dropout.generator.set_state(saved["dropout"][self.device.type])


def is_batchable(config: Config, params: Mapping[str, Tensor]) -> bool:
    """Returns whether the optimizer is an unmodified elementwise rule under a built-in schedule."""
    rule = config.optimizer
    if config.modifier or not (isinstance(rule, UpdateRuleSpec) and rule.builds_its_rule()):
        return False
    if any(group.has_own_keys for group in rule.groups):
        return False
    if not isinstance(config.scheduler, Curve | OneCycle | Plateau):
        return False
    states = {param: rule.init(param.detach()) for param in params.values()}
    slots = {tuple(state) for state in states.values()}
    if len(slots) > 1 or not all(_is_shaped_like(param, state) for param, state in states.items()):
        return False
    return _has_exact_update(rule)


def _reads_per_trial_settings(rule: UpdateRuleSpec) -> bool:
    """Returns whether `update` fails without the settings that may differ, such as `self.lr`."""
    without = rule.model_copy()
    for name in _PER_TRIAL:
        del vars(without)[name]
    return not _has_exact_update(rule, without)


def _has_exact_update(rule: UpdateRuleSpec, updater: UpdateRuleSpec | None = None) -> bool:
    param, grad, lr = torch.ones(2, 3), torch.ones(2, 3), torch.ones(2, 1)
    state = initial_state(rule, param)
    for step in torch.tensor([1.0, 2.0], dtype=torch.float64).unbind():
        try:
            with _OnlyExactArithmetic():
                param, state = (updater or rule).update(param, grad, dict(state), lr, step)
        except Exception:  # A plugin may raise anything. It shows when the trial steps alone.
            return False
    return _is_shaped_like(grad, state)


def _is_shaped_like(param: Tensor, state: Tensors) -> bool:
    return all((v.shape, v.dtype) == (param.shape, param.dtype) for v in state.values())


class _OnlyExactArithmetic(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__.strip("_")
        given = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, Tensor)]
        is_scalar = isinstance(result, Tensor) and not any(t.ndim for t in (result, *given))
        is_square = name == "pow" and isinstance(args[-1], int) and args[-1] == 2
        is_exact = name in _EXACT and "alpha" not in (kwargs or {})
        if not ((is_scalar and given) or is_square or is_exact):
            raise NotImplementedError(name)
        return result


class RowOptimizer(Optimizer):
    """Holds one trial's rates and state for its scheduler and checkpoints. It never steps."""

    def __init__(
        self, rule: UpdateRuleSpec, groups: list[dict[str, Any]], params: Mapping[str, Tensor]
    ) -> None:
        # Optimizer.__init__ is skipped, since it imports torch's compiler, which is slow.
        self.rule, self.param_groups, self.defaults = rule, groups, {}
        layout = self._layout = Layout(params)
        self._params = params
        group_of = {param: index for index, g in enumerate(groups) for param in g["params"]}
        self.spans: list[tuple[int, int, int]] = []
        """Each run of columns in one group, as (group, start, stop)."""
        for index, names in itertools.groupby(params, lambda name: group_of[params[name]]):
            run = [layout.spans[name] for name in names]
            self.spans.append((index, run[0].start, run[-1].stop))
        first = {name: initial_state(rule, param) for name, param in params.items()}
        flat = {
            slot: layout.flatten({name: state[slot] for name, state in first.items()})
            for slot in next(iter(first.values()))
        }
        self.device = next(iter(params.values())).device
        self.stacked_state = [{s: v[None, a:b] for s, v in flat.items()} for _, a, b in self.spans]
        """The state of each span, for all trials that step together. `row` picks this one's."""
        self.row = 0
        self.first_step = 0
        """The run's updates before this optimizer's first, in a fork that chose it."""
        may_differ = set() if _reads_per_trial_settings(rule) else _PER_TRIAL
        self._settings = rule.model_dump_json(exclude=may_differ), repr(rule.__pydantic_private__)

    def batch_key(self) -> Hashable:
        """Trials with the same key differ only in rates and in the strength of their decay."""
        decays = tuple(bool(group["weight_decay"]) for group in self.param_groups)
        return type(self.rule), self._settings, decays, tuple(self.spans), self.first_step

    @property
    def state(self) -> dict[Tensor, Tensors]:  # type: ignore[override]
        """A copy of each parameter's state, in the form in which monitors read any optimizer's."""
        spans = self.own_state()
        rows = {slot: torch.cat([span[slot] for span in spans]) for slot in spans[0]}
        views = {slot: self._layout.views(row) for slot, row in rows.items()}
        return {
            param: {slot: views[slot][name] for slot in views}
            for name, param in self._params.items()
        }

    def own_state(self) -> list[Tensors]:
        return [{s: v[self.row].clone() for s, v in state.items()} for state in self.stacked_state]

    def state_dict(self) -> dict[str, Any]:
        rates = [group["lr"] for group in self.param_groups]
        return {"rates": rates, "state": self.own_state(), "first_step": self.first_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, rate in zip(self.param_groups, state_dict["rates"], strict=True):
            group["lr"] = rate
        self.stacked_state = [
            {slot: value[None].to(self.device) for slot, value in state.items()}
            for state in state_dict["state"]
        ]
        self.row, self.first_step = 0, state_dict.get("first_step", 0)


class BatchedRule:
    """Steps adjacent rows of a stack whose optimizers have one `batch_key`."""

    def __init__(self, optimizers: Sequence[RowOptimizer], weights: Tensor, grads: Tensor) -> None:
        self.optimizers, self.rule = optimizers, optimizers[0].rule
        self.spans = [(i, weights[:, a:b], grads[:, a:b]) for i, a, b in optimizers[0].spans]
        self.state = [
            {slot: torch.stack([state[slot] for state in states]) for slot in states[0]}
            for states in zip(*(optimizer.own_state() for optimizer in optimizers), strict=True)
        ]
        for row, optimizer in enumerate(optimizers):
            optimizer.stacked_state, optimizer.row = self.state, row
        # On a CPU, one fused pass over each row beats a dozen passes over all rows.
        self._is_fused = (
            type(self.rule).update is Adam.update
            and (self.rule.decoupled_decay or self.rule.regularization == "l2")
            and weights.is_cpu
        )
        self._rows = [
            (
                optimizer.param_groups[index],
                [t[row] for t in (params, grad, state["exp_avg"], state["exp_avg_sq"])],
            )
            for (index, params, grad), state in zip(self.spans, self.state, strict=True)
            for row, optimizer in enumerate(optimizers if self._is_fused else ())
        ]

    def step(self, count: int) -> None:
        """`count` is the number of this update, from 1."""
        if self._is_fused:
            self._step_fused(torch.tensor(float(count)))
            return
        step = torch.tensor(count, dtype=torch.float64)
        for span, (index, params, grads) in enumerate(self.spans):
            groups = [optimizer.param_groups[index] for optimizer in self.optimizers]
            lr = params.new_tensor([[group["lr"]] for group in groups])
            decays = [[group["weight_decay"]] for group in groups]
            decay = params.new_tensor(decays) if groups[0]["weight_decay"] else 0.0
            moved, state = apply_rule(self.rule, params, grads, self.state[span], lr, step, decay)
            # A rule may keep the parameter or its gradient as state, and both are about to change.
            self.state[span] = {
                slot: value.clone() if value is params or value is grads else value
                for slot, value in state.items()
            }
            params.copy_(moved)

    def _step_fused(self, step: Tensor) -> None:
        rule = self.rule
        assert isinstance(rule, Adam)
        by_settings = defaultdict(list)
        for group, tensors in self._rows:
            by_settings[group["lr"], group["weight_decay"]].append(tensors)
        for (lr, decay), rows in by_settings.items():
            fused_adam(rows, step, lr, rule.betas, rule.eps, decay, rule.decoupled_decay)
