"""The contract of an optimizer, and what it supports and costs beside AdamW."""

import functools
import statistics
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import torch
from pydantic import ValidationError

from pipeline.components.data.randomness import get_random_state, set_random_state
from pipeline.components.optim.groups import parameter_groups
from pipeline.components.optim.probe import are_identical, first_probe, observe
from pipeline.components.optim.refusals import SparseOnly
from pipeline.components.optim.rule_spec import UpdateRuleSpec
from pipeline.components.optim.specs import AdamW
from pipeline.core.config.overrides import parse_override
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.optimizer import OptimizerNeeds, OptimizerSpec
from pipeline.sweep.space import dimension
from pipeline.testing.problems import Problem, through_checkpoint
from pipeline.testing.suite import Skip, Subject, Suite, checks, explain, require

WIDTH = 256
TIMED_STEPS = 20


def optimizer_facts(spec: OptimizerSpec) -> dict[str, str]:
    undecayed = spec.model_copy(update={"weight_decay": 0.0})
    facts = {
        "bf16 weights": _support(spec, dtype=torch.bfloat16),
        "sparse gradients": _support(undecayed, shape="sparse"),
    }
    try:
        own, adamw = _Cost(spec), _Cost(AdamW())
    except Exception as error:  # The plugin may fail on a wider network.
        return facts | {"step time": f"not measured: {explain(error).splitlines()[0]}"}
    passes = f", and {own.passes:.3g} passes over the batch" if own.passes != 1 else ""
    return facts | {
        "step time": f"{own.seconds * 1000:.2f} ms, {own.seconds / adamw.seconds:.1f}x fused "
        f"AdamW's on {own.parameters:,} parameters{passes}",
        "state size": f"{own.state / own.parameters:.1f} bytes a parameter, "
        f"{own.state / adamw.state:.2f}x AdamW's",
    }


def _support(spec: OptimizerSpec, **setting: Any) -> str:
    try:
        before, after = Problem(spec, **setting).losses_around(50)
    except Exception as error:  # Any failure of the plugin's is the answer.
        return f"no: {str(error.__cause__ or error).strip().partition(chr(10))[0][:120]}"
    return "yes" if after < before else f"no: the loss went from {before:.3g} to {after:.3g}"


class _Cost:
    """The time and memory of one update, without its forward and backward passes."""

    def __init__(self, spec: OptimizerSpec) -> None:
        problem, passes, steps = Problem(spec, width=WIDTH).train(2), [], []

        def closure() -> Any:
            began = time.perf_counter()
            problem.optimizer.zero_grad()
            loss = problem.loss()
            problem.update.backward(loss)
            passes.append(time.perf_counter() - began)
            return loss

        for _ in range(TIMED_STEPS):
            began, earlier = time.perf_counter(), len(passes)
            problem.update.apply(closure)
            steps.append(time.perf_counter() - began - sum(passes[earlier:]))
        self.seconds, self.passes = statistics.median(steps), len(passes) / TIMED_STEPS
        self.parameters = len(problem.weights())
        self.state = _size(problem.optimizer.state_dict())


def _size(state: Any) -> int:
    if isinstance(state, dict | list | tuple):
        return sum(map(_size, state.values() if isinstance(state, dict) else state))
    return state.numel() * state.element_size() if isinstance(state, torch.Tensor) else 0


LEARNING_STEPS = 150
# Enough for rectified and lookahead optimizers, which change their ways after five or six.
STEPS = 8
# Long enough to meet what is done only now and then, such as a new preconditioner.
RESUMED_STEPS = 110
LEAST_GAIN = 0.01
# A default rate that was chosen for large networks may not suit these small problems.
RATE_FACTORS = (1, 10, 0.1, 100, 0.01)
# Long enough for optimizers that wait for some gradients before they move.
RATE_STEPS = 20
# A warm-up of the optimizer's own may override the rate for hundreds of steps.
PAST_WARM_UP = 600
# If steps grow by this factor under a constant gradient, the optimizer sets its own rate.
# Momentum and warm-ups make them grow less.
OWN_RATE_GROWTH = 1000
SKIP_NO_GRADIENT = (
    "Begin each parameter's update, decay included, with `if p.grad is None: continue`."
)
READ_THE_RATE = 'Read group["lr"] for each group in every step, and keep no copy of it.'


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first - second).abs().max())


class OptimizerChecks(Suite):
    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        # The user's groups name the layers of another model.
        self.spec = cast(OptimizerSpec, subject.spec).model_copy(
            update={"groups": [], "head": None}
        )
        self.stable = self.spec
        """The spec at a rate that has lowered the loss."""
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
        "Step against the gradient, and change the parameter in place.",
    )
    def convex(self) -> str:
        return self._learn("convex")[1]

    @checks(
        "lowers the loss on a small network",
        "Keep state for each parameter apart, in its own shape.",
    )
    def small_network(self) -> str:
        problem, change = self._learn("network")
        start = dict(Problem(self.spec).model.named_parameters())
        still = [
            name for name, p in problem.model.named_parameters() if are_identical(p, start[name])
        ]
        require(not still, f"It never moved {', '.join(still)}.")
        return change

    @checks(
        "declares the needs that it has",
        "Correct `needs`, or leave it out, and it is found out before each run.",
    )
    def declared_needs(self) -> None:
        declared = self.spec.needs
        if declared is None:
            raise Skip("it declares none")
        if self.spec.uses_model:
            raise Skip("it needs the real model, so it cannot be tried on stand-ins")
        specs = [self.spec.model_copy(update={"weight_decay": decay}) for decay in (0.0, 0.5)]
        setup = Problem(specs[0]).setup
        probe = first_probe(specs[0], parameter_groups(specs[0], setup.model, setup))
        if probe.error:
            raise probe.error
        found = observe(probe)
        # Decay is tested on the network, since it cannot flip the probe's large gradients.
        if are_identical(*(Problem(spec).train(RATE_STEPS).weights() for spec in specs)):
            found = replace(found, applies_decay=False)
        # Declaring more than is needed only costs time.
        wrong = [
            f"{name}={value}"
            for name, value in vars(found).items()
            if value != getattr(OptimizerNeeds(), name) and value != getattr(declared, name)
        ]
        require(not wrong, f"It behaves as one with {', '.join(wrong)}.")

    @checks(
        "is deterministic",
        "Draw from torch's global generator, which a run seeds and saves, and keep no state in "
        "the class or the module.",
    )
    def deterministic(self) -> None:
        first, second = (Problem(self.spec).train(STEPS).weights() for _ in range(2))
        gap = _distance(first, second)
        require(are_identical(first, second), f"Two runs from one seed end {gap:.3g} apart.")

    @checks(
        "resumes exactly from its saved state",
        "Keep all that changes, counters too, in self.state[p] or in the groups, as tensors and "
        "numbers. Other attributes are not saved.",
    )
    def resumes(self) -> None:
        resumed, whole = Problem(self.stable), Problem(self.stable).train(STEPS - 1)
        resumed.model.load_state_dict(whole.model.state_dict())
        resumed.optimizer.load_state_dict(through_checkpoint(whole.optimizer.state_dict()))
        resumed.steps = whole.steps
        random_state = get_random_state()
        expected = whole.train(RESUMED_STEPS).weights()
        set_random_state(random_state)
        found = resumed.train(RESUMED_STEPS).weights()
        gap = _distance(found, expected)
        require(are_identical(found, expected), f"After a resume, a weight ends {gap:.3g} off.")

    @checks("follows each group's rate", READ_THE_RATE)
    def group_rates(self) -> None:
        def moves(factor: float, steps: int = RATE_STEPS) -> tuple[torch.Tensor, float]:
            """Returns the head's weights, and how far the other group has moved."""
            groups = [{"pattern": "head", "lr": (self.rate or 1.0) * factor}]
            try:
                problem = Problem(self._changed(groups=groups, weight_decay=0))
            except UserError as error:
                raise Skip(f"it refuses groups: {error}") from error
            start = problem.weights("first")
            problem.train(steps)
            return problem.weights("head"), _distance(problem.weights("first"), start)

        self._skip_if_it_sets_its_rate()
        (head, other), (slow_head, other_beside_slow) = moves(1), moves(0.01)
        is_ignored = are_identical(head, slow_head) and are_identical(
            *(moves(f, PAST_WARM_UP)[0] for f in (1, 0.01))
        )
        require(not is_ignored, "A hundredth of a group's rate gave the same weights.")
        is_slowed = other_beside_slow < other / 20
        require(not is_slowed, "A hundredth of one group's rate slowed the other group too.")

    @checks("follows a scheduler", READ_THE_RATE)
    def scheduler(self) -> None:
        def scheduled(factor: float, steps: int) -> torch.Tensor:
            problem = Problem(self._changed(weight_decay=0))
            schedule = torch.optim.lr_scheduler.ExponentialLR(problem.optimizer, factor)
            for _ in range(steps):
                problem.train(1)
                schedule.step()
            return problem.weights()

        self._skip_if_it_sets_its_rate()
        is_ignored = all(
            are_identical(scheduled(1.0, n), scheduled(0.5, n)) for n in (RATE_STEPS, PAST_WARM_UP)
        )
        require(not is_ignored, "Halving the rate after each step gave the same weights.")

    @checks("leaves frozen parameters alone", SKIP_NO_GRADIENT)
    def frozen(self) -> None:
        problem = Problem(self._changed(weight_decay=0.1))
        problem.model.get_submodule("hidden").requires_grad_(False)
        self._stays(problem, "A frozen layer")

    @checks("leaves parameters with no gradient alone", SKIP_NO_GRADIENT)
    def no_gradient(self) -> str:
        never, once = (Problem(self._changed(weight_decay=0.1)) for _ in range(2))
        for problem in (never, once.train(STEPS)):
            problem.model.get_submodule("hidden").forward = lambda inputs: inputs
        self._stays(never, "A layer that the loss does not use")
        before = once.weights("hidden")
        # This is only reported, since a line search or weight averaging rightly goes on moving.
        stops = are_identical(before, once.train(STEPS).weights("hidden"))
        return "" if stops else "but one that had a gradient earlier goes on moving"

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
        changed = [name for name in given if not are_identical(given[name], before[name])]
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
            override = parse_override(f"{key}={sweep}")
            if override.is_sweep_override():
                for end in (0.001, 0.999):
                    value = parse_override(dimension(override).at(end)).value()
                    type(self.spec).model_validate(self.spec.model_dump() | {key: value})
        return ", ".join(space)

    def facts(self) -> dict[str, str]:
        return optimizer_facts(self.spec)

    @functools.cached_property
    def rate(self) -> float | None:
        rate = Problem(self.spec).optimizer.param_groups[0].get("lr")
        return float(rate) if rate else None

    def _learn(self, shape: str) -> tuple[Problem, str]:
        """Trains at the default rate, or else at the nearest one that works."""
        first: Exception | None = None
        for factor in RATE_FACTORS if self.rate else [1]:
            spec = self.spec if factor == 1 else self._at_rate(factor)
            try:
                problem = Problem(spec, shape)
                before, after = problem.losses_around(LEARNING_STEPS)
                change = f"{before:.3g} to {after:.3g} in {LEARNING_STEPS} steps"
                require(after < (1 - LEAST_GAIN) * before, f"The loss went from {change}.")
            except Exception as error:  # The plugin may raise as it diverges, as in an SVD.
                first = first or error
                continue
            self.stable = spec
            return problem, change + ("" if factor == 1 else f", but only at lr={spec.lr:.3g}")
        assert first
        raise first

    def _at_rate(self, factor: float) -> OptimizerSpec:
        return self.spec.model_copy(update={"lr": (self.rate or 1.0) * factor})

    def _skip_if_it_sets_its_rate(self) -> None:
        if self.sets_its_rate:
            raise Skip("it sets its own rate")

    @functools.cached_property
    def sets_its_rate(self) -> bool:
        if self.rate is None:
            return True
        # A plugin that has `compare` tune lr must use it. A class may have it for another mode.
        if isinstance(self.spec, Custom) or "lr" not in self.spec.search_space():
            specs = [self._at_rate(f).model_copy(update={"weight_decay": 0.0}) for f in (1, 0.1)]
            if are_identical(*(Problem(spec).train(RATE_STEPS).weights() for spec in specs)):
                return True
        with suppress(Exception):  # A line search may raise, since a slope has no minimum.
            steps = [size for size in Problem(self.spec).steps_on_a_slope(LEARNING_STEPS) if size]
            return max(steps) > OWN_RATE_GROWTH * steps[0]
        return False

    def _stays(self, problem: Problem, layer: str) -> None:
        before = problem.weights("hidden")
        after = problem.train(STEPS).weights("hidden")
        require(are_identical(before, after), f"{layer} moved by {_distance(before, after):.3g}.")

    def _changed(self, **options: Any) -> OptimizerSpec:
        try:
            return type(self.spec).model_validate(self.spec.model_dump() | options)
        except (ValidationError, UserError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
            raise Skip(f"it refuses this: {cause.removeprefix('Value error, ')}") from error
