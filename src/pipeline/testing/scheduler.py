"""The contract of a scheduler."""

import math
from typing import cast

import torch

from pipeline.components.optim.schedules import after_evaluation, after_update
from pipeline.core.errors import UserError
from pipeline.core.plugin.monitor import EvalReport
from pipeline.core.plugin.optimizer import SchedulerContext, SchedulerSpec
from pipeline.testing.problems import through_checkpoint
from pipeline.testing.suite import Suite, checks, require

STEPS = 200
STEPS_IN_EVALUATION = 5


class _Schedule:
    """Two groups, the second at half the rate, under an objective that never improves."""

    def __init__(self, spec: SchedulerSpec, total_steps: int | None) -> None:
        groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in (0.1, 0.05)]
        self.optimizer = torch.optim.SGD(groups, momentum=0.9)
        self.scheduler = spec.build(SchedulerContext(self.optimizer, total_steps))

    def rates(self, steps: int) -> list[list[float]]:
        rates = []
        for step in range(1, steps + 1):
            rates.append([float(group["lr"]) for group in self.optimizer.param_groups])
            self.optimizer.step()
            after_update(self.scheduler)
            if step % STEPS_IN_EVALUATION == 0:
                report = EvalReport("validation", step, 0, {"loss": 1.0})
                after_evaluation(self.scheduler, report, "validation/loss")
        return rates


class SchedulerChecks(Suite):
    @checks(
        "gives usable rates to the last step",
        "Return a torch LRScheduler, or None, whose rates are finite and not negative.",
        vital=True,
    )
    def usable(self) -> str:
        rates = [first for first, _ in self._schedule().rates(self._steps)]
        for step, rate in enumerate(rates, 1):
            require(math.isfinite(rate) and rate >= 0, f"The rate is {rate} at step {step}.")
        require(max(rates) > 0, "The rate is always 0.")
        return f"0.1 becomes {rates[0]:.3g}, peaks at {max(rates):.3g} and ends at {rates[-1]:.3g}"

    @checks("keeps the groups' rates apart", "Multiply each group's own initial rate by a factor.")
    def groups(self) -> None:
        is_apart = any(second < first for first, second in self._schedule().rates(self._steps))
        require(is_apart, "A group with half the rate got the same rates as the other.")

    @checks(
        "resumes exactly from its saved state",
        "Compute the rate from the step count, or keep what changes in the scheduler's attributes.",
    )
    def resumes(self) -> None:
        whole, cut = self._schedule(), STEPS_IN_EVALUATION * 7
        whole.rates(cut)
        resumed = self._schedule()
        resumed.optimizer.load_state_dict(through_checkpoint(whole.optimizer.state_dict()))
        if whole.scheduler is not None and resumed.scheduler is not None:
            resumed.scheduler.load_state_dict(through_checkpoint(whole.scheduler.state_dict()))
        pairs = zip(*(side.rates(self._steps - cut) for side in (resumed, whole)), strict=True)
        for step, (found, expected) in enumerate(pairs, cut + 1):
            require(found == expected, f"At step {step} the rates are {found}, not {expected}.")

    @checks(
        "handles a run of unknown length",
        "When context.total_steps is None, raise pipeline.UserError and ask for trainer.max_steps.",
    )
    def unknown_length(self) -> str | None:
        try:
            _Schedule(cast(SchedulerSpec, self.subject.spec), None).rates(self._steps)
        except UserError:
            return "it refuses one"
        return None

    @property
    def _steps(self) -> int:
        return STEPS + int(getattr(self.subject.spec, "warmup_steps", 0))

    def _schedule(self) -> _Schedule:
        return _Schedule(cast(SchedulerSpec, self.subject.spec), self._steps)
