"""Optimizers as their authors publish them: signatures, roles, groups and `after_update`."""

import copy
import json
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
import yaml
from components.optim.plain import Net, X, Y, assert_same, batches, loop, loss_of, setup_of, stepped
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import pipeline
from pipeline import OptimizerContext, OptimizerSpec, UserError
from pipeline.components.optim.build import build_update
from pipeline.components.optim.roles import Roles
from pipeline.components.optim.specs import SGD, AdamW, CustomOptimizer, Muon
from pipeline.core.errors import RunError
from pipeline.core.plugin.data import Batch


class LateDecay(torch.optim.Optimizer):
    """Takes no closure, and decays only in its seventh step."""

    def __init__(self, params, lr=0.1, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for param in group["params"]:
                param *= 1 - group["weight_decay"] * (group["count"] == 7)
                param -= group["lr"] * param.grad


class Stale(LateDecay):
    def update_curvature(self):
        pass


class ByName(torch.optim.SGD):
    def __init__(self, named_parameters, lr=0.1):
        super().__init__([p for name, p in named_parameters if name != "head.bias"], lr)


class Strict(torch.optim.SGD):
    def __init__(self, groups):
        assert all(set(group) == {"params", "use_muon"} for group in groups)
        super().__init__([group | {"lr": 0.1 + 0.1 * group["use_muon"]} for group in groups])


class LateSecondPass(torch.optim.SGD):
    count = 0

    def step(self, closure=None):
        self.count += 1
        if self.count == 8:
            closure()
        return super().step(closure)


class LatePolyak(torch.optim.SGD):
    """From its seventh step on, its rate is a tenth of the loss."""

    count = 0

    def step(self, closure):
        self.count += 1
        loss = closure()
        if self.count > 6:
            self.param_groups[0]["lr"] = loss.item() / 10
        super().step()


class Logging(torch.optim.SGD):
    """Reads the loss, which changes none of its steps."""

    def step(self, closure):
        self.last_loss = closure().item()
        super().step()


class Polyak(LatePolyak):
    count = 6


class Tied(nn.Module):
    """Its layers are defined in another order than they run, and its head is no layer."""

    def __init__(self):
        super().__init__()
        self.late, self.early = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.tokens = nn.Embedding(5, 4)
        self.places = nn.Parameter(torch.zeros(3, 4))

    def forward(self, tokens):
        states = self.late(self.early(self.tokens(tokens) + self.places))
        return functional.linear(states, self.tokens.weight.type_as(states)).tanh()


def custom(target, **settings):
    path = target if isinstance(target, str) else f"{__name__}.{target.__name__}"
    return CustomOptimizer(name="custom", _target_=path, **settings)


def backwards():
    """Returns a Net whose head is the first layer defined."""
    net = Net()
    net._modules = dict(reversed(net._modules.items()))
    return net


def test_a_class_that_takes_decay_applies_it_and_an_older_run_keeps_its_penalty():
    spec, net, older = custom(LateDecay, weight_decay=0.5), Net(), Net()
    assert_same(stepped(spec), loop(net, LateDecay(net.parameters(), weight_decay=0.5)))
    loop(older, torch.optim.SGD(older.parameters(), 0.1, weight_decay=0.5))
    assert_same(stepped(spec, is_legacy=True), older)


def test_a_step_without_a_closure_works_under_torchs_schedulers():
    net = Net()
    update = build_update(custom(LateDecay), net)
    update.scheduler = torch.optim.lr_scheduler.StepLR(update.optimizer, 1, 0.5)
    update.step(lambda: loss_of(net, slice(16)))
    assert update.rates == [0.05]


def test_a_class_gets_names_the_model_or_bare_groups():
    net = Net()
    head = {"params": [net.head.weight], "lr": 0.05}
    rest = {"params": [*net.first.parameters(), *net.second.parameters()]}
    loop(net, torch.optim.SGD([rest, head], 0.1))
    assert_same(stepped(custom(ByName, groups=[{"role": "head", "lr_scale": 0.5}])), net)

    net = Net()
    loop(net, pytorch_optimizer.AdamMini(net, 0.01))
    assert_same(stepped(custom("pytorch_optimizer.AdamMini", lr=0.01)), net)

    net = Net()
    hidden = [net.first.weight, net.second.weight]
    others = [net.first.bias, net.second.bias, *net.head.parameters()]
    loop(net, torch.optim.SGD([{"params": hidden, "lr": 0.2}, {"params": others}], 0.1))
    assert_same(stepped(custom(Strict)), net)


def test_typing_a_default_changes_nothing():
    typed = stepped(custom("torch.optim.Muon", lr=0.001, weight_decay=0.1))
    torch.testing.assert_close(typed, stepped(custom("torch.optim.Muon")), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (custom(Stale), "after_update"),
        (
            SGD(groups=[{"role": "head", "momentun": 0}]),
            "Did you mean 'momentum'",
        ),
        (custom("torch.optim.AdamW", groups=[{"role": "hidden", "rank": 2}]), "no 'rank'"),
        (SGD(groups=[{"role": "head", "optimizer": "adam", "beta": 0}]), "0.beta: .*0.betas'"),
        (SGD(groups=[{"role": "head", "optimizer": "lbfgs"}]), "cannot share"),
        (SGD(groups=[{"role": "embedding", "lr": 1}]), "has the role embedding"),
    ],
)
def test_what_would_be_ignored_is_refused(spec, message):
    with pytest.raises(UserError, match=message):
        stepped(spec)


def test_a_wrong_probe_ends_in_an_error_and_a_declaration_mends_it():
    with pytest.raises(RunError, match=r"needs\.repeats_closure=true"):
        stepped(custom(LateSecondPass))
    net = Net()
    loop(net, torch.optim.SGD(net.parameters()))
    assert_same(stepped(custom(LateSecondPass, needs={"repeats_closure": True})), net)
    with pytest.raises(ValueError, match="repeats_closure"):
        custom(LateSecondPass, needs={"repeat_closure": True})


def test_a_loss_that_is_read_only_after_the_probe_ends_in_an_error_too():
    with pytest.raises(RunError, match=r"needs\.reads_loss=true"):
        stepped(custom(LatePolyak))
    net = Net()
    optimizer = LatePolyak(net.parameters())
    loop(net, optimizer, optimizer.step)
    for is_read in (True, False):
        assert_same(stepped(custom(LatePolyak, needs={"reads_loss": is_read})), net)


@pytest.mark.parametrize(("target", "older"), [(Logging, False), (Polyak, True)])
def test_an_older_run_reads_the_loss_only_if_that_moves_its_weights(target, older):
    net = Net()
    for is_legacy, reads_loss in [(False, True), (True, older)]:
        update = build_update(custom(target), net, setup=setup_of(net, is_legacy=is_legacy))
        assert update.needs.reads_loss == reads_loss


def test_roles_come_from_a_forward_pass():
    roles = Roles(Tied(), lambda: torch.tensor([[0, 1, 2]]))
    assert dict(roles) == {
        **{"places": "embedding", "tokens.weight": "embedding"},
        **{"late.weight": "hidden", "early.weight": "hidden", "late.bias": "vector"},
    }
    assert roles.has("tokens.weight", "head")
    with pytest.raises(UserError, match=r"optimizer\.head=NAME"):
        dict(Roles(Tied(), lambda: torch.zeros(1)))


@pytest.mark.parametrize(("is_legacy", "other"), [(False, "first"), (True, "head")])
def test_muon_leaves_out_the_real_head_but_an_older_run_keeps_its_own(is_legacy, other):
    net = backwards()
    update = build_update(Muon(), net, setup=setup_of(net, is_legacy=is_legacy))
    assert set(update.optimizer.param_groups[0]["param_names"]) == {
        "second.weight",
        f"{other}.weight",
    }


def test_muon_loads_the_state_that_an_earlier_release_saved():
    net, resumed = Net(), Net()
    whole, again = (build_update(Muon(), n, setup=setup_of(n)).optimizer for n in (net, resumed))
    loop(net, whole)
    resumed.load_state_dict(net.state_dict())
    again.load_state_dict(copy.deepcopy(torch.optim.Optimizer.state_dict(whole)))
    assert_same(dict(loop(resumed, again).state_dict()), loop(net, whole), 0)


def test_a_stored_group_gains_no_keys():
    dumped = AdamW(groups=[{"pattern": "head", "lr": 1}]).model_dump()
    assert "head" not in dumped
    assert dumped["groups"] == [{"pattern": "head", "lr": 1, "weight_decay": None, "freeze": False}]


@pytest.mark.parametrize("trainer", ["lightning", "stacked"])
def test_groups_take_scales_keys_and_other_optimizers_and_are_recorded(lab, trainer, capsys):
    groups = (
        "[{role: head, optimizer: torch.optim.RMSprop, alpha: 0.5, lr_scale: 0.1},"
        " {role: vector, momentum: 0, lr_scale: 2}]"
    )
    weights = lab.crash_and_resume(
        "optimizer=sgd", f"optimizer.groups={groups}", f"trainer={trainer}", "scheduler=linear"
    )
    net = Net()
    biases = {"params": [net.first.bias, net.second.bias, net.head.bias], "momentum": 0, "lr": 0.06}
    sgd = torch.optim.SGD([{"params": [net.first.weight, net.second.weight]}, biases], 0.03, 0.9)
    rmsprop = torch.optim.RMSprop([net.head.weight], 0.001, alpha=0.5)
    rates = zip(*(lab.history(f"lr/group{index}") for index in range(3)), strict=True)

    def update(closure):
        hidden, head, vector = next(rates)
        assert (head, vector) == pytest.approx((hidden / 30, hidden * 2))
        sgd.param_groups[0]["lr"], biases["lr"], rmsprop.param_groups[0]["lr"] = (
            hidden,
            vector,
            head,
        )
        rmsprop.zero_grad()
        closure()
        sgd.step()
        rmsprop.step()

    assert_same(weights, loop(net, sgd, update))
    assert lab.history("lr/group0")[0] == 0.03 > lab.history("lr/group0")[-1]
    head = json.loads((lab.path / "result.json").read_text())["optimizer_groups"][1]
    assert (head["optimizer"], head["parameters"]) == ("RMSprop", {"head.weight": [3, 5]})
    assert (head["size"], head["settings"]["alpha"], head["settings"]["lr"]) == (15, 0.5, 0.001)


def test_galore_gets_its_rank_and_resumes_with_trust(lab, cli):
    keys = {"rank": 2, "update_proj_gap": 3, "scale": 0.5, "projection_type": "std"}
    group = yaml.safe_dump({"role": "hidden", **keys}, default_flow_style=True, width=200).strip()
    chosen = ["optimizer=custom", "optimizer._target_=pytorch_optimizer.GaLore", "trainer=stacked"]
    lab.train(*chosen, f"optimizer.groups=[{group}]", "trainer.max_steps=4")
    assert cli("resume", lab.path, "trainer.max_steps=8").code == 2
    assert cli("resume", lab.path, "--trust", "trainer.max_steps=8").code == 0
    net = Net()
    low_rank = {"params": [net.first.weight, net.second.weight], **keys}
    others = {"params": [net.first.bias, net.second.bias, *net.head.parameters()]}
    loop(net, pytorch_optimizer.GaLore([others, low_rank]))
    assert_same(load_file(lab.path / "model.safetensors"), net, 1e-5)


def test_a_plugin_that_asks_gets_the_context():
    seen = []

    class Asking(OptimizerSpec):
        def build(self, params, context):
            seen.append(context)
            return torch.optim.SGD(params)

        def after_update(self, optimizer, context):
            seen.append(context)
            optimizer.zero_grad()

    net = Net()
    update = build_update(Asking(), net, setup=setup_of(net, count_steps=lambda: 9))
    update.step(lambda: loss_of(net, slice(4)))
    update.hook(Batch(torch.from_numpy(X[:4]), torch.from_numpy(Y[:4]), None, 4, 4), 1)
    built, after = seen
    assert isinstance(built, OptimizerContext)
    assert (built.model, built.total_steps, built.roles["head.weight"]) == (net, 9, "head")
    assert (after.step, after.batch.rows) == (1, 4)
    assert net.head.weight.grad is not None


SOPHIA = ["optimizer=sophia", "optimizer.interval=2", "optimizer.lr=0.01", "optimizer.gamma=50"]


def sophia_by_the_paper(steps):
    """Takes the likeliest label in place of a sampled one, as the tests make the plugin do."""
    net = Net()
    params = list(net.parameters())
    momentum, curvature = ([torch.zeros_like(p) for p in params] for _ in range(2))
    for step, rows in enumerate(batches(16, steps), 1):
        grads = torch.autograd.grad(loss_of(net, rows), params)
        for p, g, m, h in zip(params, grads, momentum, curvature, strict=True):
            m.copy_(0.96 * m + 0.04 * g)
            p.data = p.data - 0.01 * 0.1 * p.data - 0.01 * (m / (50 * h).clamp(1e-12)).clamp(-1, 1)
        if step % 2 == 0:
            logits = net(torch.from_numpy(X[rows]))
            grads = torch.autograd.grad(functional.cross_entropy(logits, logits.argmax(1)), params)
            for g, h in zip(grads, curvature, strict=True):
                h.copy_(0.99 * h + 0.01 * len(logits) * g * g)
    return net


def test_sophia_follows_its_paper_in_every_trainer(lab, monkeypatch):
    monkeypatch.setattr(torch, "multinomial", lambda shares, _: shares.argmax(1, keepdim=True))
    for trainer in ("lightning", "stacked"):
        assert_same(lab.train(*SOPHIA, f"trainer={trainer}"), sophia_by_the_paper(8), 1e-5)
    model = ["model=custom", "model._target_=components.optim.plain.Net", "exporter=[]"]
    overrides = [*SOPHIA, *model]
    with pipeline.OnlineTrainer(overrides, classes=3, minibatch_size=16) as online:
        for x, y in zip(X, Y, strict=True):
            online.train_on_example(x, y)
    assert_same(load_file(Path(online.run.path, "model.safetensors")), sophia_by_the_paper(3), 1e-5)


def test_sophia_resumes_exactly(lab):
    torch.testing.assert_close(lab.crash_and_resume(*SOPHIA), lab.train(*SOPHIA), atol=0, rtol=0)


class Projected(torch.optim.SGD):
    """A group that has a `rank` must also have a `gap`."""

    def step(self, closure=None):
        if any("rank" in group and "gap" not in group for group in self.param_groups):
            raise KeyError("gap")
        return super().step(closure)


class NeedsRanks(Strict):
    def __init__(self, groups):
        assert all("use_muon" in group for group in groups)
        raise ValueError("no process group")


def test_a_fault_in_the_users_group_is_not_taken_for_a_missing_use_muon():
    groups = [{"role": "hidden", "rank": 2}]
    spec = CustomOptimizer(name="custom", _target_=f"{__name__}.Projected", groups=groups)
    model = Net()
    optimizer = build_update(spec, model, setup=setup_of(model)).optimizer
    assert [group.get("use_muon") for group in optimizer.param_groups] == [None, None]


def test_a_missing_use_muon_does_not_hide_why_a_class_fails():
    spec = CustomOptimizer(name="custom", _target_=f"{__name__}.NeedsRanks")
    model = Net()
    with pytest.raises(UserError, match="no process group"):
        build_update(spec, model, setup=setup_of(model))


class Broken(LateDecay):
    def step(self):
        raise RuntimeError("the author's own fault")


def test_a_step_without_a_closure_shows_its_own_error():
    spec = CustomOptimizer(name="custom", _target_=f"{__name__}.Broken")
    model = Net()
    update = build_update(spec, model, setup=setup_of(model))
    with pytest.raises(RuntimeError, match="own fault"):
        update.step(lambda: model(torch.from_numpy(X)).sum())
