"""Each schedule's rates in a real run, under accumulation and through a resume."""

import math
import re

import pytest
import torch
from components.optim.plain import Net, assert_same, loop
from torch.optim import lr_scheduler

from pipeline.components.optim.scheduler_specs import Plateau
from pipeline.components.optim.schedules import after_update
from pipeline.core.config.compose import Composer
from pipeline.core.plugin.optimizer import SchedulerContext

# 41 rows make three updates an epoch, the last of them from a short window.
RUN = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0", "data.batch_size=8"]
RUN += ["trainer.accumulate_grad_batches=2", "trainer.max_steps=null", "trainer.max_epochs=3"]
CUSTOM = "scheduler=custom scheduler._target_=torch.optim.lr_scheduler."


def torchs(name, steps, **arguments):
    optimizer = torch.optim.SGD(Net().parameters(), 0.1)
    scheduler, rates = getattr(lr_scheduler, name)(optimizer, **arguments), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


CASES = {
    "scheduler=constant scheduler.warmup_steps=5": [0.02, 0.04, 0.06, 0.08, *[0.1] * 5],
    "scheduler=cosine scheduler.warmup_steps=2 scheduler.final_factor=0.1": [
        *(0.05, 0.1),
        *torchs("CosineAnnealingLR", 7, T_max=7, eta_min=0.01),
    ],
    "scheduler=linear": torchs("LinearLR", 9, start_factor=1, end_factor=0, total_iters=9),
    "scheduler=wsd scheduler.warmup_steps=2 scheduler.decay_fraction=0.45": [
        *(0.05, 0.1, 0.1, 0.1, 0.1),
        *torchs("LinearLR", 4, start_factor=1, end_factor=0, total_iters=4),
    ],
    "scheduler=step": torchs("StepLR", 9, step_size=3),
    "scheduler=one_cycle": torchs("OneCycleLR", 9, max_lr=0.1, total_steps=9, cycle_momentum=False),
    f"{CUSTOM}CosineAnnealingLR scheduler.warmup_steps=2 +scheduler._partial_=true": [
        *(0.05, 0.1),
        *torchs("CosineAnnealingLR", 7, T_max=7),
    ],
    # No evaluation but the first can beat this threshold, so each later one cuts.
    "scheduler=plateau scheduler.patience=0 scheduler.threshold=0.99 scheduler.warmup_steps=2 "
    "eval.validation.every_n_steps=2 objective=validation/loss": [
        *(0.05, 0.1, 0.1, 0.1, 0.05, 0.05, 0.025, 0.025, 0.0125)
    ],
}


# These three stand for the three kinds of scheduler that a run steps and saves.
IN_RUNS = [case for case in CASES if re.match("scheduler=(wsd|custom|plateau)", case)]


@pytest.mark.parametrize(
    "case", [case for case in CASES if case not in IN_RUNS], ids=lambda case: case.split()[0]
)
def test_rates_follow_the_curve_through_a_resume(lab, case):
    spec, rates, state = Composer().config(case.split()).scheduler, [], None
    for steps in (4, 5):
        optimizer = torch.optim.SGD(Net().parameters(), 0.1)
        scheduler = spec.build(SchedulerContext(optimizer, 9))
        if state:
            scheduler.load_state_dict(state)
        for _ in range(steps):
            rates.append(optimizer.param_groups[0]["lr"])
            after_update(scheduler)
        state = scheduler.state_dict()
    assert rates == pytest.approx(CASES[case], rel=1e-9)


@pytest.mark.parametrize("case", IN_RUNS, ids=lambda case: case.split()[0])
def test_rates_follow_the_updates(lab, case):
    weights = lab.crash_and_resume(*RUN, *case.split())
    assert lab.history("train/lr") == pytest.approx(CASES[case], rel=1e-9)
    if "plateau" in case:
        return  # It keeps the best weights, not the last.
    net, rates = Net(), iter(CASES[case])
    optimizer = torch.optim.SGD(net.parameters())

    def update(closure):
        optimizer.param_groups[0]["lr"] = next(rates)
        optimizer.step(closure)

    assert_same(weights, loop(net, optimizer, update, steps=9))


def test_plateau_can_follow_each_epochs_training_loss(lab):
    lab.train(*RUN, "scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.99")
    assert lab.history("train/lr") == pytest.approx([0.1] * 6 + [0.05] * 3)


@pytest.mark.parametrize("case", ["scheduler=cosine", f"{CUSTOM}CosineAnnealingLR"])
def test_a_lengthened_run_goes_on_along_the_longer_curve(lab, case):
    lab.train(*RUN, *case.split())
    lab.resume("trainer.max_epochs=4")
    expected = [0.05 * (1 + math.cos(math.pi * step / 12)) for step in (9, 10, 11)]
    assert lab.history("train/lr")[9:] == pytest.approx(expected)


def test_mistakes_in_a_custom_scheduler_are_found_before_the_run(lab):
    assert "Add +scheduler.step_size" in lab.refusal(*f"{CUSTOM}StepLR".split())
    message = lab.refusal(*f"{CUSTOM}ConstantLR +scheduler.factor=7".split())
    assert "ConstantLR says" in message


@pytest.mark.parametrize(("direction", "gain"), [("max", 1), ("min", -1)])
@pytest.mark.parametrize("first", [-1.0, 1.0])
@pytest.mark.parametrize(("change", "rate"), [(0.01, 0.05), (0.1, 0.1)])
def test_a_plateaus_threshold_is_a_share_of_the_best_value(direction, gain, first, change, rate):
    optimizer = torch.optim.SGD(Net().parameters(), 0.1)
    scheduler = Plateau(patience=0, threshold=0.05).build(SchedulerContext(optimizer, 9, direction))
    scheduler.step(first)
    scheduler.step(first + gain * change)
    assert optimizer.param_groups[0]["lr"] == rate


def test_a_preset_that_was_written_for_epochs_or_for_a_loss_gets_a_warning(lab):
    def warnings(preset):
        return lab.cli("train", *lab.overrides((CUSTOM + preset).split())).err

    assert "T_max=2 counts updates" in warnings("CosineAnnealingLR +scheduler.T_max=2")
    assert "T_max" not in warnings("CosineAnnealingLR")
    assert "cuts the rate while" in warnings("ReduceLROnPlateau +scheduler.mode=max")
