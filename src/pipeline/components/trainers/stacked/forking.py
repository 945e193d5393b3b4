"""Adapts a stacked trial's checkpoint to a fork. Its optimizer's state may be a row of a stack."""

from typing import Any

import torch
from torch.optim import Optimizer

from pipeline.components.optim.carry import State, cut_rate
from pipeline.components.optim.groups import parameter_groups
from pipeline.components.optim.roles import Setup
from pipeline.components.optim.rule import RuleOptimizer
from pipeline.components.optim.rule_spec import UpdateRuleSpec
from pipeline.components.trainers.forking import adapt_state, build_optimizer
from pipeline.components.trainers.stacked.method import choose_method, trained_parameters
from pipeline.components.trainers.stacked.trial import RowOptimizer, is_batchable
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.trainer import ForkContext


def adapt_to_fork(fork: ForkContext) -> None:
    saved = fork.checkpoint["trainer"]
    if "rates" not in saved["optimizer"]:
        saved["optimizer"] = adapt_state(fork, saved["optimizer"])
        return
    leaves_rows = bool(fork.changed("optimizer", "scheduler", "modifier")) and not _has_rows(fork)

    def build(config: Config, setup: Setup) -> Optimizer:
        if leaves_rows and config is fork.config:
            return build_optimizer(config, setup)
        assert isinstance(config.optimizer, UpdateRuleSpec)
        groups = parameter_groups(config.optimizer, setup.model, setup)
        return RowOptimizer(config.optimizer, groups, trained_parameters(setup.model))

    def carry(state: State, old: RowOptimizer, new: Any, keeps_cuts: bool) -> State:
        first_rates = [group["lr"] for group in old.param_groups]
        old.load_state_dict(state)
        places = {p: place for place, group in enumerate(old.param_groups) for p in group["params"]}
        for group in new.param_groups if keeps_cuts else ():
            place = places[group["params"][0]]
            group["lr"] = cut_rate(state["rates"][place], first_rates[place], group["lr"])
        if leaves_rows:
            return _as_torch_state(old, new, fork.checkpoint["step"] - old.first_step)
        return _as_rows(old, new)

    saved["optimizer"] = adapt_state(fork, saved["optimizer"], build, carry, converts=leaves_rows)


def _has_rows(fork: ForkContext) -> bool:
    method = choose_method(fork.config, fork.data, fork.model, batched=True, resumed=True)
    return bool(method.gradients) and is_batchable(fork.config, trained_parameters(fork.model))


def _as_rows(old: RowOptimizer, new: RowOptimizer) -> State:
    """Cuts the row of each kind of state anew, since the groups may have changed."""
    learnt = old.own_state()
    rows = {slot: torch.cat([span[slot] for span in learnt]) for slot in learnt[0]}
    state = [
        {slot: rows[slot][start:stop] if slot in rows else first for slot, first in span.items()}
        for span, (_, start, stop) in zip(new.own_state(), new.spans, strict=True)
    ]
    return new.state_dict() | {"state": state, "first_step": old.first_step}


def _as_torch_state(old: RowOptimizer, new: Optimizer, updates: int) -> State:
    """Fills the torch optimizer of the same rule, whose state has the same names."""
    learnt = old.state
    for part in getattr(new, "parts", [new]):
        for param in (param for group in part.param_groups for param in group["params"]):
            part.state[param].update({slot: value.clone() for slot, value in learnt[param].items()})
            if isinstance(part, torch.optim.Adam | torch.optim.AdamW):
                part.state[param]["step"] = torch.tensor(float(updates))
        if isinstance(part, RuleOptimizer):
            part.current_step = updates
    return new.state_dict()
