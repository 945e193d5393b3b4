"""Optimizers that ask more of a trainer, each against a plain loop and through a resume."""

from types import SimpleNamespace

import pytest
import pytorch_optimizer
import schedulefree
import torch
from components.optim.plain import Net, assert_same, loop, loss_of, setup_of, stepped

from pipeline import UserError
from pipeline.components.optim.build import build_update, check_optimizer
from pipeline.components.optim.specs import LBFGS, SGD, Adagrad, AdamW, CustomOptimizer
from pipeline.components.trainers.lightning.specs import Lightning


def custom(target, *overrides):
    return ["optimizer=custom", f"optimizer._target_={target}", *overrides]


def check(spec, net=None, accumulates=False, scales_loss=False, ranks=1):
    config = SimpleNamespace(optimizer=spec, trainer=Lightning(), scheduler=None)
    setup = {"accumulates": accumulates, "scales_loss": scales_loss, "ranks": ranks}
    check_optimizer(config, setup_of(net or Net()), **setup)


@pytest.fixture
def own_classes(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    (project / "own.py").write_text(
        """
import torch

class Deaf(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param -= group["lr"] * param.grad

class Bare(Deaf):
    def step(self):
        super().step()

class Forgetful(torch.optim.SGD):
    count = 0

    def step(self, closure=None):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        return super().step(closure)

class Faulty(Deaf):
    def step(self, closure=None):
        return self.nonesuch
"""
    )


def test_lbfgs_searches_along_the_penalised_loss(lab):
    weights = lab.crash_and_resume(
        "optimizer=lbfgs", "optimizer.max_iter=3", "optimizer.weight_decay=0.1"
    )
    net = Net()
    lbfgs = torch.optim.LBFGS(
        net.parameters(), max_iter=3, history_size=10, line_search_fn="strong_wolfe"
    )

    def update(closure):
        def penalised():
            loss = closure()
            penalty = 0.05 * sum(param.square().sum() for param in net.parameters())
            penalty.backward()
            return loss + penalty

        lbfgs.step(penalised)

    assert_same(weights, loop(net, lbfgs, update), 1e-4)
    assert lab.history("train/loss")[0] == pytest.approx(loss_of(Net(), slice(16)).item())


def test_sam_steps_with_the_gradient_from_uphill(lab):
    net = Net()
    sgd = torch.optim.SGD(net.parameters(), 0.03, momentum=0.9)

    @torch.no_grad()
    def update(closure):
        closure()
        start = torch.nn.utils.parameters_to_vector(net.parameters())
        grad = torch.cat([param.grad.flatten() for param in net.parameters()])
        torch.nn.utils.vector_to_parameters(start + 0.05 * grad / grad.norm(), net.parameters())
        closure()
        torch.nn.utils.vector_to_parameters(start, net.parameters())
        sgd.step()

    loop(net, sgd, update)
    # The plugin calls the closure twice. The class wants a gradient first, and calls it once.
    assert_same(lab.crash_and_resume("optimizer=sam"), net)
    base = {"base_optimizer": "torch.optim.SGD", "lr": 0.03, "momentum": 0.9}
    published = CustomOptimizer(_target_="pytorch_optimizer.SAM", **base)
    assert_same(stepped(published, resume_at=4), net)


def test_replaying_optimizers_refuse_accumulation(lab):
    message = lab.refusal("optimizer=sam", "trainer.accumulate_grad_batches=2")
    assert "raise data.batch_size" in message
    with pytest.raises(UserError, match=r"raise data\.batch_size"):
        check(LBFGS(), accumulates=True)


@pytest.mark.parametrize("spec", [LBFGS(), CustomOptimizer(_target_="pytorch_optimizer.SAM")])
def test_replaying_optimizers_refuse_loss_scaling(spec):
    with pytest.raises(UserError, match="16-mixed"):
        check(spec, scales_loss=True)


def test_a_line_search_refuses_several_ranks():
    with pytest.raises(UserError, match=r"trainer\.devices=1"):
        check(LBFGS(), ranks=2)


def test_one_that_never_calls_the_closure_accumulates_and_decays(lab, own_classes):
    net = Net()
    loop(net, torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1))
    accumulated = ["data.batch_size=8", "trainer.accumulate_grad_batches=2"]
    deaf = custom("own.Deaf", "optimizer.weight_decay=0.1")
    assert_same(lab.crash_and_resume(*deaf, *accumulated), net)
    assert_same(stepped(CustomOptimizer(_target_="own.Bare", weight_decay=0.1), resume_at=4), net)


def averaged(build):
    net = Net()
    optimizer = build(net.parameters())
    optimizer.train()
    loop(net, optimizer)
    optimizer.eval()
    return net


def test_a_schedule_free_optimizer_is_scored_and_kept_at_its_average(lab):
    weights = lab.crash_and_resume(*custom("schedulefree.AdamWScheduleFree", "optimizer.lr=0.05"))
    net = averaged(lambda params: schedulefree.AdamWScheduleFree(params, 0.05))
    assert_same(weights, net)
    assert lab.history("validation/loss")[-1] == pytest.approx(loss_of(net, slice(9)).item())


def test_a_schedule_free_wrapper_gets_sgd_and_is_kept_at_its_average():
    spec = CustomOptimizer(_target_="schedulefree.ScheduleFreeWrapper", lr=0.05)
    net = averaged(lambda params: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(params, 0.05)))
    assert_same(stepped(spec, resume_at=4), net)


@pytest.mark.parametrize("own", [True, False])
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(lab, own):
    net = Net()
    hidden = [net.first.weight, net.second.weight]
    rest = [net.first.bias, net.second.bias, *net.head.parameters()]
    if own:
        weights = lab.crash_and_resume("optimizer=muon")
        muon = torch.optim.Muon(hidden, 0.002, 0.01, adjust_lr_fn="match_rms_adamw")
        adamw = torch.optim.AdamW(rest, 0.002, fused=True)
    else:
        weights = stepped(CustomOptimizer(_target_="torch.optim.Muon"), resume_at=4)
        muon, adamw = torch.optim.Muon(hidden), torch.optim.AdamW(rest, weight_decay=0)

    def update(closure):
        muon.zero_grad()
        closure()
        muon.step()
        adamw.step()

    assert_same(weights, loop(net, adamw, update))


def test_a_class_that_asks_for_use_muon_gets_marked_groups():
    net = Net()
    spec = CustomOptimizer(_target_="pytorch_optimizer.Muon", lr=0.05, adamw_lr=0.0007)
    hidden, rest = build_update(spec, net, setup=setup_of(net)).optimizer.param_groups
    assert list(map(id, hidden["params"])) == [id(net.first.weight), id(net.second.weight)]
    assert [(g["use_muon"], g["lr"]) for g in (hidden, rest)] == [(True, 0.05), (False, 0.0007)]


def test_sparse_gradients_train(lab):
    nets = [Net(sparse=True), Net(sparse=True)]
    for net in nets:
        net.table.sparse = False
    weights = lab.crash_and_resume("optimizer=adagrad", "+model.sparse=true")
    assert_same(weights, loop(nets[0], torch.optim.Adagrad(nets[0].parameters(), 0.01)))
    weights = stepped(SGD(), resume_at=4, sparse=True)
    assert_same(weights, loop(nets[1], torch.optim.SGD(nets[1].parameters(), 0.03, momentum=0.9)))


def test_what_sparse_gradients_do_not_allow_is_refused(lab):
    assert "sparse gradients of table.weight" in lab.refusal("+model.sparse=true")
    clipped = ["optimizer=adagrad", "+model.sparse=true", "trainer.gradient_clip_val=1"]
    assert "gradient_clip_val" in lab.refusal(*clipped)
    with pytest.raises(UserError, match=r"pattern: table\.weight, weight_decay: 0"):
        check(Adagrad(weight_decay=0.1), Net(sparse=True))
    check(AdamW(groups=[{"pattern": "table", "freeze": True}]), Net(sparse=True))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_hessian_estimate_gets_gradients_with_their_graph(monkeypatch):
    # Its random signs would come from another place in the random stream.
    monkeypatch.setattr(torch, "randint_like", lambda like, *_: (like > 0).float())
    weights = stepped(
        CustomOptimizer(_target_="pytorch_optimizer.AdaHessian", lr=0.01), resume_at=4
    )
    net = Net()
    optimizer = pytorch_optimizer.AdaHessian(net.parameters(), 0.01)
    loop(net, optimizer, lambda closure: optimizer.step(lambda: closure(create_graph=True)))
    assert_same(weights, net)
    with pytest.raises(UserError, match="differentiates the gradients"):
        check(CustomOptimizer(_target_="pytorch_optimizer.AdaHessian"), ranks=2)


def test_a_wrapper_wraps_adamw_unless_told_otherwise(capsys):
    spec = CustomOptimizer(_target_="pytorch_optimizer.Lookahead", _partial_=True)
    check(spec)
    assert "wraps AdamW" in capsys.readouterr().out
    assert type(build_update(spec, Net()).optimizer.optimizer) is torch.optim.AdamW
    inner = {"_target_": "torch.optim.SGD", "momentum": 0.5}
    spec = CustomOptimizer(_target_="pytorch_optimizer.Lookahead", optimizer=inner, lr=0.25)
    assert {"momentum": 0.5, "lr": 0.25}.items() < build_update(
        spec, Net()
    ).optimizer.defaults.items()


@pytest.mark.parametrize(
    ("target", "arguments", "message"),
    [
        ("torch.optim.Adam", {"beta": [0.9, 0.99]}, "Did you mean 'optimizer.betas'"),
        ("torch.optim.Adam", {"betas": [2, 0.99]}, "Invalid beta"),
        ("torch.optim.SparseAdam", {}, "sparse=True"),
        ("torch.nn.ParameterList", {}, "not a torch.optim.Optimizer"),
        ("pytorch_optimizer.LOMO", {}, "loop to call `fused_backward`"),
        (
            "pytorch_optimizer.SOAP",
            {"precondition_frequncy": 2},
            "optimizer.precondition_frequency",
        ),
        ("pytorch_optimizer.Ranger21", {}, r"Add \+optimizer.num_iterations"),
        ("pytorch_optimizer.SafeFP16Optimizer", {}, "runs the backward pass itself"),
        ("pytorch_optimizer.SAM", {"base_optimizer": {"lr": 1}}, "name the class"),
    ],
)
def test_a_class_that_cannot_train_gets_a_message(target, arguments, message):
    with pytest.raises(UserError, match=message):
        check(CustomOptimizer(_target_=target, **arguments))


def test_state_outside_the_state_dict_gets_a_warning(own_classes, capsys):
    check(CustomOptimizer(_target_="own.Forgetful"))
    assert "a resume will not be exact" in capsys.readouterr().err


def test_a_fault_in_the_users_class_keeps_its_traceback(lab, own_classes):
    with pytest.raises(AttributeError, match="nonesuch"):
        lab.train(*custom("own.Faulty"))


def test_decay_is_left_to_a_class_whose_first_steps_are_too_small_to_show_it():
    settings = {"_target_": "pytorch_optimizer.DAdaptAdan", "lr": 0.01, "weight_decay": 0.1}
    spec = CustomOptimizer.model_validate({"name": "custom", **settings})
    update = build_update(spec, torch.nn.Linear(8, 2))
    assert (update.penalty, update.optimizer.param_groups[0]["weight_decay"]) == (None, 0.1)
