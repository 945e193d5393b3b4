"""A sound optimizer, and one flaw for each check. Tests copy this into a project's plugins/."""

import itertools

import torch

from pipeline import OptimizerNeeds, OptimizerSpec, UpdateRuleSpec, hookimpl

CALLS = itertools.count()


class Descent(torch.optim.Optimizer):
    def __init__(self, params, flaws):
        super().__init__(params, {})
        self.flaws, self.hidden_steps = flaws, 0
        self.first_rates = [group["lr"] for group in self.param_groups]

    @torch.no_grad()
    def step(self, closure=None):
        self.hidden_steps += 1
        for index, group in enumerate(self.param_groups):
            rate = group["lr"]
            if "one_rate" in self.flaws:
                rate = self.param_groups[0]["lr"]
            if "last_rate" in self.flaws:
                rate = self.param_groups[-1]["lr"]
            if "fixed_rate" in self.flaws:
                rate = 0.05
            if "copied_rate" in self.flaws:
                rate = self.first_rates[index]
            if "unsaved" in self.flaws and self.hidden_steps % 50 == 0:
                rate /= 2
            if "shared_state" in self.flaws:
                rate *= 1 + next(CALLS) * 1e-6
            for param in group["params"]:
                self.update(param, rate, is_network=len(group["params"]) > 2)

    def update(self, param, rate, is_network):
        grad = param.grad
        if grad is None:
            if ("decays_unused" if param.requires_grad else "decays_frozen") in self.flaws:
                param.mul_(0.99)
            return
        if "crash" in self.flaws:
            raise KeyError("momentum")
        if ("climbs_networks" if is_network else "climbs") in self.flaws:
            grad = -grad
        if "biases_only" in self.flaws and is_network and param.ndim > 1:
            return
        if "no_eps" in self.flaws:
            grad = grad / grad.norm()
        param.sub_(grad, alpha=rate)


class Flawed(OptimizerSpec):
    """Gradient descent, but for the flaws."""

    lr: float = 0.05
    flaws: tuple[str, ...] = ()

    def build(self, params):
        return Descent(params, self.flaws)

    def search_space(self):
        return {"rate": "1,2"} if "space" in self.flaws else super().search_space()


class InPlace(UpdateRuleSpec):
    """Changes its state where it lies."""

    lr: float = 0.01

    def init(self, param):
        return {"velocity": torch.zeros_like(param)}

    def update(self, param, grad, state, lr, step):
        return param - lr * state["velocity"].mul_(0.5).add_(grad), state


class Signs(UpdateRuleSpec):
    """A correct rule, which a small decay hardly changes."""

    def update(self, param, grad, state, lr, step):
        return param - lr * grad.sign(), {}


class Misdeclared(OptimizerSpec):
    """Says nothing of its line search."""

    needs = OptimizerNeeds()
    lr: float = 1.0

    def build(self, params):
        return torch.optim.LBFGS(params, max_iter=2, line_search_fn="strong_wolfe")


@hookimpl
def pipeline_components():
    return {"flawed": Flawed, "in_place": InPlace, "signs": Signs, "misdeclared": Misdeclared}
