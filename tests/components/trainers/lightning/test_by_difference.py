"""The stock Trainer is the answer: for the weights, the logged values and the order of hooks."""

import pytest
import torch
from side_by_side import assert_resumes, assert_same_weights, callback, overrides, stock

import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")
MEMORY = [{"_target_": "theirs.Memory"}]
LAST = "objective=train/loss"


def taken(records):
    copy = list(records)
    records.clear()
    return copy


def compare(theirs, model, data="Rows", **options):
    """Trains on both sides, keeping the last weights, and tests. Returns our run."""
    module, trainer = stock(theirs, model, data, loggers=MEMORY, **options)
    if type(module).test_step is not theirs.L.LightningModule.test_step:
        trainer.test(module, trainer.datamodule, verbose=False)
    expected = taken(theirs.LOGGED)
    torch.use_deterministic_algorithms(False)  # The stock Trainer leaves it on.
    arguments = [*overrides(model, data, loggers=MEMORY, **options), LAST]
    run = pipeline.train(arguments)
    assert_same_weights(run, module.float())
    logged = taken(theirs.LOGGED)
    for side in (logged, expected):  # We test at the kept weights' epoch and step.
        side[-1] = side[-1][1] | {"epoch": None}
    assert logged == expected
    return run, arguments


@pytest.mark.parametrize(
    ("model", "data", "saved_at"),
    [
        ("Plateau", "Augmenting", 12),
        ("TrainingMetric", "OwnGenerator", 8),
        ("NumpySchedule", "OwnGenerator", 10),
        ("Growing", "Rows", 12),
        ("Growing", "Rows", 15),
        ("ManyLoaders", "SeveralLoaders", None),
        ("Mixing", "TwoSources", 7),
        ("Zeroing", "Rows", None),
        ("Gan", "Marked", 6),
    ],
)
def test_a_module_trains_as_in_lightning_and_resumes(theirs, cli, model, data, saved_at):
    run, arguments = compare(theirs, model, data)
    if saved_at:
        assert_resumes(cli, arguments, run, saved_at)


def test_a_modules_fused_sgd_trains_in_16_bits_as_the_unfused_one(theirs):
    module, _ = stock(theirs, "PlainSgd", precision="bf16-true")
    run = pipeline.train([*overrides("FusedSgd", precision="bf16-true"), LAST])
    assert_same_weights(run, module.float())


@pytest.mark.parametrize("theirs", ["pytorch_lightning", "lightning.pytorch"], indirect=True)
def test_every_hook_runs_in_lightnings_order(theirs):
    watcher = [callback("theirs.Watcher")]
    module, trainer = stock(theirs, "Watched", callbacks=watcher, max_epochs=2)
    in_fit = taken(theirs.HOOKS)
    trainer.test(module, trainer.datamodule, verbose=False)
    in_test = taken(theirs.HOOKS)
    run = pipeline.train([*overrides("Watched", callbacks=watcher, max_epochs=2), LAST])
    assert_same_weights(run, module)
    assert [hook for hook in theirs.HOOKS if hook[2] == "fit"] == in_fit
    assert [hook[:4] for hook in theirs.HOOKS if hook[2] == "test"] == [h[:4] for h in in_test]
    assert len({hook[1] for hook in in_fit + in_test}) > 30


@pytest.mark.parametrize(
    ("options", "saved_at"),
    [
        ({"limit_train_batches": 3, "limit_val_batches": 0.7, "limit_test_batches": 1}, 4),
        ({"overfit_batches": 2, "num_sanity_val_steps": -1, "deterministic": True}, None),
        ({"check_val_every_n_epoch": 2, "detect_anomaly": True, "sync_batchnorm": True}, None),
        ({"val_check_interval": 4, "check_val_every_n_epoch": None}, 7),
        ({"val_check_interval": 0.25, "accumulate_grad_batches": 2, "max_epochs": 2}, 2),
        ({"precision": "bf16-true", "gradient_clip_val": 0.3}, 7),
        ({"precision": "bf16-mixed", "limit_val_batches": 0}, None),
    ],
    ids=str,
)
def test_trainer_options_mean_what_they_mean_in_lightning(theirs, cli, options, saved_at):
    run, arguments = compare(theirs, "Net", **options)
    assert not torch.are_deterministic_algorithms_enabled()
    if saved_at:
        assert_resumes(cli, arguments, run, saved_at)


STOPPING = callback("EarlyStopping", monitor="val_loss", min_delta=9, patience=1)


@pytest.mark.parametrize(
    ("callbacks", "options", "saved_at"),
    [
        ([callback("theirs.Unfreeze")], {}, 10),
        ([callback("BackboneFinetuning", unfreeze_backbone_at_epoch=1)], {}, 12),
        ([callback("StochasticWeightAveraging", swa_lrs=0.05, swa_epoch_start=2)], {}, 12),
        ([callback("EMAWeightAveraging", decay=0.8), callback("LearningRateMonitor")], {}, 7),
        ([STOPPING], {"min_epochs": 3}, 12),
    ],
    ids=lambda value: value[0]["_target_"].split(".")[-1] if isinstance(value, list) else "",
)
def test_callbacks_act_as_in_lightning_and_resume(theirs, cli, callbacks, options, saved_at):
    run, arguments = compare(theirs, "Net", callbacks=callbacks, **options)
    assert_resumes(cli, arguments, run, saved_at)
