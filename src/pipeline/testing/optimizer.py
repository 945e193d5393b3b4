"""The contract of an optimizer."""

from typing import Any, cast

import torch
from pydantic import ValidationError

from pipeline.config.overrides import parse_override
from pipeline.data.randomness import get_random_state, set_random_state
from pipeline.errors import UserError, suggest
from pipeline.optim.refusals import SparseOnly
from pipeline.optim.rule_spec import UpdateRuleSpec
from pipeline.plugin.custom import Custom
from pipeline.plugin.optimizer import OptimizerSpec
from pipeline.sweep.space import dimension
from pipeline.testing.optimizer_facts import optimizer_facts
from pipeline.testing.problems import Problem, through_checkpoint
from pipeline.testing.subject import Subject
from pipeline.testing.suite import Skip, Suite, checks, require

LEARNING_STEPS = 150
# Enough for rectified and lookahead optimizers, which change their ways after five or six.
STEPS = 8
# Long enough to meet what is done only now and then, such as a new preconditioner.
RESUMED_STEPS = 110
LEAST_GAIN = 0.01
SKIP_NO_GRADIENT = (
    "Begin each parameter's update, decay included, with `if p.grad is None: continue`."
)
READ_THE_RATE = 'Read group["lr"] for each group in every step, and keep no copy of it.'


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first - second).abs().max())


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


class Checks(Suite):
    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        # The user's groups name the layers of another model.
        self.spec = cast(OptimizerSpec, subject.spec).model_copy(update={"groups": []})
        if self.spec.from_model:
            raise UserError(
                "optimizer=from_model is no optimizer of its own. Check the module's class with "
                "`pipeline check optimizer=custom optimizer._target_=module.Class`."
            )

    @checks(
        "builds and takes a step",
        "Return a torch.optim.Optimizer from `build`, and call its closure under "
        "`with torch.enable_grad():`. A rule's `update` returns (parameter, state).",
        vital=True,
    )
    def builds(self) -> None:
        try:
            Problem(self.spec).train(2)
        except SparseOnly as error:
            raise Skip("it takes only sparse gradients, and these problems are dense") from error

    @checks(
        "lowers the loss on a convex problem",
        "Step against the gradient, change the parameter in place, and check the default lr.",
    )
    def convex(self) -> str:
        return self._learns(Problem(self.spec, "convex"))

    @checks(
        "lowers the loss on a small network",
        "Keep state for each parameter apart, in its own shape, and check the default lr.",
    )
    def small_network(self) -> str:
        problem = Problem(self.spec)
        start = {name: p.detach().clone() for name, p in problem.model.named_parameters()}
        change = self._learns(problem)
        still = [name for name, p in problem.model.named_parameters() if _same(p, start[name])]
        require(not still, f"It never moved {', '.join(still)}.")
        return change

    @checks(
        "is deterministic",
        "Draw from torch's global generator, which a run seeds and saves, and keep no state in "
        "the class or the module.",
    )
    def deterministic(self) -> None:
        first, second = (Problem(self.spec).train(STEPS).weights() for _ in range(2))
        gap = _distance(first, second)
        require(_same(first, second), f"Two runs from one seed end {gap:.3g} apart.")

    @checks(
        "resumes exactly from its saved state",
        "Keep all that changes, counters too, in self.state[p] or in the groups, as tensors and "
        "numbers. Other attributes are not saved.",
    )
    def resumes(self) -> None:
        resumed, whole = Problem(self.spec), Problem(self.spec).train(STEPS - 1)
        resumed.model.load_state_dict(whole.model.state_dict())
        resumed.optimizer.load_state_dict(through_checkpoint(whole.optimizer.state_dict()))
        random_state = get_random_state()
        expected = whole.train(RESUMED_STEPS).weights()
        set_random_state(random_state)
        found = resumed.train(RESUMED_STEPS).weights()
        gap = _distance(found, expected)
        require(_same(found, expected), f"After a resume, a weight ends {gap:.3g} off.")

    @checks("follows each group's rate", READ_THE_RATE)
    def group_rates(self) -> None:
        def trained(rate: float) -> Problem:
            groups = [{"pattern": "head", "lr": rate}]
            try:
                return Problem(self._changed(groups=groups, weight_decay=0)).train(STEPS)
            except UserError as error:
                raise Skip(f"it refuses groups: {error}") from error

        start = Problem(self.spec)
        rate, halted = start.optimizer.param_groups[0].get("lr") or 1.0, trained(0)
        drift = _distance(halted.weights("head"), start.weights("head"))
        require(drift < 1e-6, f"A group with lr=0 moved by {drift:.3g}.")
        is_still = _same(halted.weights("first"), start.weights("first"))
        require(not is_still, "With lr=0 in one group, the other group stood still too.")
        is_deaf = _same(trained(rate).weights(), trained(rate / 10).weights())
        require(not is_deaf, "A tenth of the rate in one group gave the same weights.")

    @checks("follows a scheduler", READ_THE_RATE)
    def scheduler(self) -> None:
        def scheduled(factor: float) -> torch.Tensor:
            problem = Problem(self._changed(weight_decay=0))
            schedule = torch.optim.lr_scheduler.ExponentialLR(problem.optimizer, factor)
            for _ in range(STEPS):
                problem.train(1)
                schedule.step()
            return problem.weights()

        is_deaf = _same(scheduled(1.0), scheduled(0.5))
        require(not is_deaf, "Halving the rate after each step gave the same weights.")

    @checks("leaves frozen parameters alone", SKIP_NO_GRADIENT)
    def frozen(self) -> None:
        problem = Problem(self._changed(weight_decay=0.1))
        problem.model.get_submodule("hidden").requires_grad_(False)
        self._stays(problem, "A frozen layer")

    @checks("leaves parameters with no gradient alone", SKIP_NO_GRADIENT)
    def no_gradient(self) -> None:
        problem = Problem(self._changed(weight_decay=0.1))
        # A line search moves all weights as one vector, along what it has learned of each.
        if not problem.update.needs.reads_loss:
            problem.train(STEPS)
        problem.model.get_submodule("hidden").forward = lambda inputs: inputs
        self._stays(problem, "A layer that the loss does not use")

    @checks(
        "stays finite on zero gradients",
        "Add a small eps to every divisor, such as the gradient's or the parameter's norm.",
    )
    def zero_gradients(self) -> None:
        problem = Problem(self.spec)
        problem.model.get_parameter("head.bias").detach().zero_()  # As many layers begin.
        for scale, moment in ((0, "at the start"), (1, ""), (0, "after real steps")):
            problem.loss_scale = scale
            is_finite = problem.train(STEPS).weights().isfinite().all()
            if not (is_finite or scale == 0):
                raise Skip("it diverges on real gradients")
            require(is_finite, f"Zero gradients {moment} made a weight NaN or infinite.")

    @checks(
        "has a pure update rule",
        "Write `a + b` and not `a.add_(b)` or `a += b`: exporter=train_step traces the rule.",
    )
    def pure_rule(self) -> None:
        if not isinstance(self.spec, UpdateRuleSpec):
            raise Skip("it is not an update rule")
        given = {"param": torch.randn(4, 4), "grad": torch.randn(4, 4)}
        state = self.spec.init(given["param"].clone())
        given |= {f"state['{name}']": value for name, value in state.items()}
        before = {name: value.clone() for name, value in given.items()}
        rate, step = torch.tensor([0.1, 1], dtype=torch.float64)
        self.spec.update(given["param"], given["grad"], dict(state), rate, step)
        changed = [name for name in given if not _same(given[name], before[name])]
        require(not changed, f"`update` changed {', '.join(changed)} in place.")

    @checks(
        "declares a search space for `compare`",
        'Return sweeps by option name, such as {"lr": "tag(log, interval(1e-4, 1))"}.',
    )
    def search_space(self) -> str:
        space, options = self.spec.search_space(), type(self.spec).model_fields
        for key, sweep in space.items():
            is_known = key in options or isinstance(self.spec, Custom)
            require(is_known, f"'{key}' is not one of its options. {suggest(key, options)}")
            if (override := parse_override(f"{key}={sweep}")).is_sweep_override():
                for end in (0.001, 0.999):
                    value = parse_override(dimension(override).at(end)).value()
                    type(self.spec).model_validate(self.spec.model_dump() | {key: value})
        return ", ".join(space)

    def facts(self) -> dict[str, str]:
        return optimizer_facts(self.spec)

    def _learns(self, problem: Problem) -> str:
        before, after = problem.score(), problem.train(LEARNING_STEPS).score()
        change = f"{before:.3g} to {after:.3g} in {LEARNING_STEPS} steps"
        require(after < (1 - LEAST_GAIN) * before, f"The loss went from {change}.")
        return change

    def _stays(self, problem: Problem, layer: str) -> None:
        before = problem.weights("hidden")
        after = problem.train(STEPS).weights("hidden")
        require(_same(before, after), f"{layer} moved by {_distance(before, after):.3g}.")

    def _changed(self, **options: Any) -> OptimizerSpec:
        try:
            return type(self.spec).model_validate(self.spec.model_dump() | options)
        except (ValidationError, UserError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
            raise Skip(f"it refuses this: {cause.removeprefix('Value error, ')}") from error
