"""The stock Trainer is the answer: for the weights, the logged values and the order of hooks."""

import pytest
import torch
from side_by_side import assert_resumes, assert_same_weights, callback, overrides, stock, train

import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")
MEMORY = [{"_target_": "theirs.Memory"}]
LAST = "objective=train/loss"


def taken(records):
    copy = list(records)
    records.clear()
    return copy


def compare(theirs, cli, model, data, saved_at, **options):
    """Trains on both sides, keeping the last weights, and tests. Then it resumes our run."""
    module, trainer = stock(theirs, model, data, loggers=MEMORY, **options)
    if type(module).test_step is not theirs.L.LightningModule.test_step:
        trainer.test(module, trainer.datamodule, verbose=False)
    expected = taken(theirs.LOGGED)
    torch.use_deterministic_algorithms(False)  # The stock Trainer leaves it on.
    run = train([*overrides(model, data, loggers=MEMORY, **options), LAST], saved_at)
    assert not torch.are_deterministic_algorithms_enabled()
    assert_same_weights(run, module.float())
    logged = taken(theirs.LOGGED)
    for side in (logged, expected):  # We test at the kept weights' epoch and step.
        side[-1] = side[-1][1] | {"epoch": None}
    assert logged == expected
    if saved_at:
        assert "may differ" not in assert_resumes(cli, run, saved_at)


@pytest.mark.parametrize(
    ("model", "data", "epochs", "saved_at"),
    [
        ("Plateau", "Augmenting", 4, 12),
        ("TrainingMetric", "OwnGenerator", 4, 8),
        ("NumpySchedule", "OwnGenerator", 2, 5),
        ("Growing", "Rows", 3, 12),
        ("Growing", "Rows", 4, 15),
        ("Mixing", "TwoSources", 2, 7),
        ("Gan", "Marked", 2, 6),
    ],
)
def test_a_module_trains_as_in_lightning_and_resumes(theirs, cli, model, data, epochs, saved_at):
    compare(theirs, cli, model, data, saved_at, max_epochs=epochs)


def test_a_modules_fused_sgd_trains_in_16_bits_as_the_unfused_one(theirs):
    module, _ = stock(theirs, "PlainSgd", precision="bf16-true", max_epochs=1)
    run = pipeline.train([*overrides("FusedSgd", precision="bf16-true", max_epochs=1), LAST])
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
        ({"val_check_interval": 4, "check_val_every_n_epoch": None, "max_epochs": 3}, 7),
        ({"val_check_interval": 0.25, "accumulate_grad_batches": 2}, 2),
        ({"precision": "bf16-true", "gradient_clip_val": 0.3}, 7),
        ({"precision": "bf16-mixed", "limit_val_batches": 0}, None),
    ],
    ids=str,
)
def test_trainer_options_mean_what_they_mean_in_lightning(theirs, cli, options, saved_at):
    compare(theirs, cli, "Net", "Rows", saved_at, **{"max_epochs": 2} | options)


def test_several_loaders_are_validated_in_every_other_epoch_as_in_lightning(theirs, cli):
    options = {"check_val_every_n_epoch": 2, "detect_anomaly": True, "sync_batchnorm": True}
    options |= {"limit_train_batches": 1}
    compare(theirs, cli, "ManyLoaders", "SeveralLoaders", None, **options)


def test_a_module_with_a_transfer_hook_overfits_as_in_lightning(theirs, cli):
    options = {"overfit_batches": 2, "num_sanity_val_steps": -1, "deterministic": True}
    compare(theirs, cli, "Zeroing", "Rows", None, max_epochs=2, **options)


AVERAGING = callback("EMAWeightAveraging", decay=0.8)
STOPPING = callback("EarlyStopping", monitor="val_loss", min_delta=9, patience=1)


@pytest.mark.parametrize(
    ("callbacks", "options", "saved_at"),
    [
        ([callback("theirs.Unfreeze")], {"max_epochs": 3}, 10),
        ([callback("BackboneFinetuning", unfreeze_backbone_at_epoch=1)], {"max_epochs": 3}, 7),
        ([callback("StochasticWeightAveraging", swa_lrs=0.05, swa_epoch_start=2)], {}, 12),
        ([AVERAGING, callback("LearningRateMonitor")], {"max_epochs": 2}, 7),
        ([STOPPING], {"min_epochs": 3}, 12),
    ],
    ids=lambda value: value[0]["_target_"].split(".")[-1] if isinstance(value, list) else "",
)
def test_callbacks_act_as_in_lightning_and_resume(theirs, cli, callbacks, options, saved_at):
    compare(theirs, cli, "Net", "Rows", saved_at, callbacks=callbacks, **options)
