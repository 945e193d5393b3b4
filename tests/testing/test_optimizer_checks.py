import re
import shutil
from pathlib import Path

import pytest
import torch

from pipeline import OptimizerSpec
from pipeline.components.optim.build import build_update
from pipeline.components.optim.specs import SGD, Adam, CustomOptimizer
from pipeline.testing import assert_passes, check
from pipeline.testing.optimizer import OptimizerChecks, optimizer_facts
from pipeline.testing.suite import Check

FLAWS = {
    "crash": "builds and takes a step",
    "climbs": "lowers the loss on a convex problem",
    "climbs_networks": "lowers the loss on a small network",
    "biases_only": "lowers the loss on a small network",
    "shared_state": "is deterministic",
    "unsaved": "resumes exactly from its saved state",
    "one_rate": "follows each group's rate",
    "last_rate": "follows each group's rate",
    "copied_rate": "follows a scheduler",
    "decays_frozen": "leaves frozen parameters alone",
    "decays_unused": "leaves parameters with no gradient alone",
    "no_eps": "stays finite on zero gradients",
    "space": "declares a search space for `compare`",
}
# The flaws of one optimizer here neither hide each other nor share a check.
TOGETHER = [
    ["crash"],
    ["climbs", "one_rate", "decays_frozen", "space"],
    ["climbs_networks", "copied_rate", "decays_unused"],
    ["biases_only", "unsaved", "last_rate", "no_eps"],
    ["shared_state"],
]
RATE_CHECKS = [FLAWS["one_rate"], FLAWS["copied_rate"]]
PURE = "has a pure update rule"
NEEDS = "declares the needs that it has"


@pytest.fixture(autouse=True)
def _plugins(project):
    Path("plugins").mkdir()
    shutil.copy(Path(__file__).with_name("broken_optimizers.py"), "plugins")


@pytest.fixture
def _no_facts(monkeypatch):
    """They are slow to measure, and decide no outcome."""
    monkeypatch.setattr(OptimizerChecks, "facts", lambda _: {})


@pytest.fixture
def _few_steps(monkeypatch):
    """Plain descent needs few steps to learn, and has no warm-up to get past."""
    monkeypatch.setattr("pipeline.testing.optimizer.LEARNING_STEPS", 25)
    monkeypatch.setattr("pipeline.testing.optimizer.PAST_WARM_UP", 25)


def failed(report):
    return [outcome.name for outcome in report.failures]


def test_every_check_has_a_flaw_here():
    names = {found.name for found in vars(OptimizerChecks).values() if isinstance(found, Check)}
    assert names == {*FLAWS.values(), PURE, NEEDS}
    assert {flaw for flaws in TOGETHER for flaw in flaws} == set(FLAWS)


@pytest.mark.parametrize("flaws", TOGETHER, ids="+".join)
@pytest.mark.usefixtures("_no_facts", "_few_steps")
def test_each_flaw_fails_its_own_check(flaws):
    names = failed(check("optimizer=flawed", [f"optimizer.flaws=[{','.join(flaws)}]"]))
    # What does not repeat itself cannot resume exactly either.
    assert names == [FLAWS[flaw] for flaw in flaws + ["unsaved"] * ("shared_state" in flaws)]


@pytest.mark.usefixtures("_no_facts", "_few_steps")
def test_a_rule_that_works_in_place_fails():
    with pytest.raises(AssertionError, match=r"changed state\['velocity'\] in place") as raised:
        assert_passes("optimizer=in_place")
    assert re.findall("FAIL  (.*)", str(raised.value)) == [PURE]


def test_a_wrong_declaration_fails(only_checks):
    only_checks(NEEDS)
    (outcome,) = check("optimizer=misdeclared").failures
    assert "repeats_closure=True, reads_loss=True, applies_decay=False" in outcome.detail
    assert_passes("optimizer=signs")


@pytest.mark.usefixtures("_few_steps")
def test_the_command_shows_the_facts_and_leaves_no_run(cli):
    outcome = cli("check", "optimizer=flawed")
    assert outcome.code == 0, outcome.out
    assert "All 12 checks passed." in outcome.out
    assert "0.0 bytes a parameter, 0.00x AdamW's" in outcome.out
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["Muon", "LBFGS", "SparseAdam", "Adafactor"])
@pytest.mark.slow
def test_torchs_unusual_classes_raise_no_false_alarm(name):
    assert_passes("optimizer=custom", [f"optimizer._target_=torch.optim.{name}"])


@pytest.mark.parametrize(
    ("target", "skips_rates"),
    [
        ("pytorch_optimizer.Prodigy", True),
        ("pytorch_optimizer.AdaFactor", True),  # By default it ignores lr.
        ("pytorch_optimizer.AdaMod", False),  # It starts slowly.
        ("pytorch_optimizer.Gravity", False),  # It divides by lr.
    ],
)
def test_a_correct_optimizer_is_not_blamed_for_its_rate(only_checks, target, skips_rates):
    only_checks(*RATE_CHECKS)
    report = check("optimizer=custom", [f"optimizer._target_={target}"])
    assert not report.failures, report
    assert ("it sets its own rate" in str(report)) == skips_rates


@pytest.mark.usefixtures("_no_facts")
def test_an_optimizer_with_no_average_before_its_first_step_passes():
    report = check("optimizer=custom", ["optimizer._target_=pytorch_optimizer.SPlus"])
    assert not report.failures, report
    assert "it sets its own rate" not in str(report)


@pytest.mark.usefixtures("_few_steps")
def test_a_plugin_that_ignores_its_rate_does_not_pass_for_one_that_sets_it(only_checks):
    only_checks(*RATE_CHECKS)
    assert failed(check("optimizer=flawed", ["optimizer.flaws=[fixed_rate]"])) == RATE_CHECKS


def test_rounding_in_bf16_is_not_taken_for_an_ignored_decay():
    class Torchs(OptimizerSpec):
        decoupled_decay = True

        def build(self, params):
            return torch.optim.AdamW(params)

    assert optimizer_facts(Torchs(weight_decay=0.01))["bf16 weights"] == "yes"
    spec = CustomOptimizer(_target_="torch.optim.AdamW", weight_decay=0.01)
    assert build_update(spec, torch.nn.Linear(4, 4).bfloat16()).penalty is None


def test_the_facts_of_known_optimizers():
    sgd, adam = optimizer_facts(SGD()), optimizer_facts(Adam())
    assert sgd["state size"] == "4.0 bytes a parameter, 0.50x AdamW's"
    assert (sgd["bf16 weights"], sgd["sparse gradients"]) == ("yes", "yes")
    assert adam["sparse gradients"].startswith("no: ")


def test_a_failure_exits_1_with_the_line_and_the_fix(cli):
    crashing = ["optimizer=flawed", "optimizer.flaws=[crash]"]
    outcome = cli("check", *crashing)
    assert outcome.code == 1
    assert "KeyError: 'momentum'" in outcome.out
    assert "plugins/broken_optimizers.py:" in outcome.out
    assert "Fix: " in outcome.out
    assert "KeyError: 'momentum'" in cli("train", *crashing).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimiser=sgd", "Did you mean 'optimizer'"),
        ("optimizer", "Name one plugin"),
        ("optimizer=flawd", "Did you mean 'flawed'"),
        ("optimizer=sgd optimizer.lrr=1", "optimizer.lr"),
        ("model=mlp data=table data.path=none.csv data.target=y", "none.csv"),
    ],
)
def test_a_mistake_in_the_command_exits_2(cli, words, message):
    outcome = cli("check", *words.split())
    assert (outcome.code, message in outcome.err) == (2, True), outcome
