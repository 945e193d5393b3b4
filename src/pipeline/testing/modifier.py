"""The contract of a modifier, which is tried on the optimizer that the config names."""

import copy
from typing import cast

import torch

from pipeline.components.optim.modify import build_modifiers
from pipeline.core.plugin.modifier import ModifierContext, ModifierSpec
from pipeline.testing.problems import Problem, through_checkpoint
from pipeline.testing.suite import Suite, checks, require

STEPS = 60
# A prime number of steps is unlikely to end just as a modifier's own period does.
STEPS_BEFORE_RESUME = 13


class ModifierChecks(Suite):
    @checks(
        "is a pure function of its arguments",
        "Return a new step of the same shape and a dict of tensors, with no in-place operation.",
        vital=True,
    )
    def is_pure(self) -> None:
        spec = cast(ModifierSpec, self.subject.spec)
        generator = torch.Generator().manual_seed(0)
        param = torch.randn(3, 4, generator=generator)
        state = spec.init(param.clone())
        for count in range(1, STEPS + 1):
            step, grad = torch.randn(2, 3, 4, generator=generator) / 100
            given = [step, param, grad, *state.values()]
            before = [tensor.clone() for tensor in given]
            new, state = spec.modify(step, dict(state), ModifierContext(param, grad, 0.01, count))
            require(all(map(torch.equal, given, before)), "It changed one of its arguments.")
            require(new.shape == step.shape, f"A step of shape [3, 4] became {list(new.shape)}.")
            require(all(map(torch.is_tensor, state.values())), "Its state is not all tensors.")
            param = param + new

    @checks("lowers the loss", "Mind the sign: the step is added to the weights.", vital=True)
    def learns(self) -> str:
        before, after = self._problem().losses_around(STEPS)
        require(after < before, f"The loss went from {before:.3g} to {after:.3g}.")
        _, alone = Problem(self.subject.config.optimizer).losses_around(STEPS)
        name = self.subject.config.optimizer.name
        return f"from {before:.3g} to {after:.3g}; {name} alone reaches {alone:.3g}"

    @checks(
        "resumes exactly from its saved state",
        "Keep all that changes in `state`, and not in the spec or in a global variable.",
    )
    def resumes(self) -> None:
        expected = self._problem().train(STEPS).weights()
        stopped, resumed = self._problem().train(STEPS_BEFORE_RESUME), self._problem()
        assert stopped.update.modifiers
        assert resumed.update.modifiers
        saved = {
            "optimizer": stopped.optimizer.state_dict(),
            "modifiers": stopped.update.modifiers.state_dict(),
        }
        saved = through_checkpoint(saved)
        resumed.model.load_state_dict(stopped.model.state_dict())
        resumed.optimizer.load_state_dict(saved["optimizer"])
        resumed.update.modifiers.load_state_dict(saved["modifiers"])
        found = resumed.train(STEPS - STEPS_BEFORE_RESUME).weights()
        require(torch.equal(found, expected), "A resumed run ended with other weights.")

    @checks("stays finite on zero gradients", "Guard each division, as with `.clamp(min=1e-12)`.")
    def zero_gradients(self) -> None:
        problem = self._problem()
        problem.loss_scale = 0.0
        weights = problem.train(STEPS_BEFORE_RESUME).weights()
        require(weights.isfinite().all(), "The weights became NaN or infinite.")

    def _problem(self) -> Problem:
        # Each problem has its own copy of the spec, as a resumed process would.
        only = {self.subject.name: copy.deepcopy(self.subject.spec)}
        config = self.subject.config.model_copy(update={"modifier": only})
        problem = Problem(config.optimizer)
        problem.update.modifiers = build_modifiers(config, problem.optimizer)
        return problem
