"""Ordinary habits of users' code that must give the right scores, or a warning."""

import pytest
import torch
from side_by_side import assert_resumes, assert_same_weights, callback, overrides, stock

import pipeline
from pipeline.lightning.logged_names import known_direction, without_stage

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
LAST = "objective=train/loss"


@pytest.mark.parametrize(("model", "data"), [("Counting", "Rows"), ("Net", "Augmenting")])
def test_hooks_that_act_only_in_training_are_left_to_it(theirs, capsys, model, data):
    module, _ = stock(theirs, model, data)
    assert_same_weights(pipeline.train([*overrides(model, data), LAST]), module)
    assert ("batch hooks" in capsys.readouterr().err) == (data == "Augmenting")  # It makes a copy.


def test_a_hook_that_keeps_state_gives_lightnings_weights(theirs):
    module, _ = stock(theirs, "Calibrating", "Rows")
    assert_same_weights(pipeline.train([*overrides("Calibrating"), LAST]), module)


@pytest.mark.parametrize(
    ("model", "warning"), [("Serving", ""), ("Filtering", "do not call"), ("Wrapping", "as they")]
)
def test_the_usual_accuracy_is_the_modules_own_whatever_its_hook_returns(
    theirs, capsys, model, warning
):
    scores = pipeline.train(overrides(model)).metrics["validation"]
    assert scores["accuracy"] == pytest.approx(scores["acc"])
    printed = capsys.readouterr().err
    assert (warning in printed, "hooks" in printed) == (True, bool(warning))


def test_a_resume_may_spell_out_the_direction_that_was_guessed(theirs, cli):
    run = pipeline.train([*overrides("Net"), "objective=validation/acc"])
    longer = ["resume", run.path, "trainer.max_epochs=9"]
    assert "cannot change direction" in cli(*longer, "direction=min").err
    assert cli(*longer, "direction=max").code == 0


@pytest.mark.parametrize("model", ["Shifting", "Softening"])
def test_the_usual_metrics_go_through_a_modules_batch_hooks(theirs, capsys, model):
    run = pipeline.train(overrides(model))
    x, y = theirs.Rows().val_dataloader().dataset.tensors
    wanted = (run.model.eval()(-x).argmax(1) == y).float().mean().item()
    scores = run.metrics["validation"]
    assert (scores["accuracy"], scores["acc"]) == pytest.approx((wanted, wanted))
    assert "do not call your batch hooks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "warning"),
    [("Centring", "in a fresh model"), ("Squashing", "between 0 and 1"), ("Net", None)],
)
def test_final_scores_that_cannot_be_trusted_get_a_warning(theirs, model, warning):
    found = [
        text for text in pipeline.train(overrides(model)).result.warnings if "constant" not in text
    ]
    assert [warning in text for text in found] == ([True] if warning else [])


def test_state_that_is_no_tensor_is_refused_before_training(theirs):
    with pytest.raises(pipeline.UserError, match="'_extra_state' is a dict"):
        pipeline.train(overrides("ExtraState"))


def test_a_returned_accuracy_is_not_the_loss(theirs):
    run = pipeline.train(overrides("ReturningAccuracy"))
    x, y = theirs.Rows().val_dataloader().dataset.tensors
    wanted = torch.nn.functional.cross_entropy(run.model.eval()(x), y).item()
    assert run.metrics["validation"]["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("max", "acc accuracy mIoU f1 acc/dataloader_idx_1"),
        ("min", "loss RMSE perplexity"),
        (None, "brier_score fid_score dice_loss loss_iou referral_acc neg_loss terrain"),
    ],
)
def test_only_a_whole_known_name_gives_a_direction(direction, names):
    assert {known_direction(name) for name in names.split()} == {direction}


def test_no_logged_name_takes_the_place_of_the_running_stages():
    logged = {"val_loss": 1, "test_loss": 2, "train_loss": 3, "val_acc": 4}
    assert without_stage(logged, False, {}) == {
        "loss": 1,
        "test_loss": 2,
        "train_loss": 3,
        "acc": 4,
    }
    assert without_stage(logged, True, {}) == {"loss": 2, "val_loss": 1, "train_loss": 3, "acc": 4}
    assert without_stage({"train_loss": 3}, False, {"loss": 1}) == {"train_loss": 3}


def test_layers_released_behind_our_optimizer_are_named(theirs, capsys):
    pipeline.train([*overrides("Releasing"), "optimizer=sgd"])
    assert "backbone.0.weight was unfrozen during training" in capsys.readouterr().err


def test_lightnings_finetuning_adds_its_groups_to_our_optimizer(theirs, cli, capsys):
    options = [*overrides("Net", callbacks=[callback("theirs.Unfreeze")]), "optimizer=sgd", LAST]
    run = pipeline.train(options)
    assert "unfrozen" not in capsys.readouterr().err
    torch.manual_seed(0)
    assert not torch.equal(run.model.backbone[0].weight, theirs.Net().backbone[0].weight)
    assert_resumes(cli, options, run, 12)


def test_a_module_reweights_its_sampler_as_in_lightning(theirs):
    module, _ = stock(theirs, "Reweighting", "Weighted")
    assert_same_weights(pipeline.train([*overrides("Reweighting", "Weighted"), LAST]), module)


@pytest.mark.parametrize("habit", ["shuffles", "augments", "augments_dicts", "repeats"])
def test_only_a_stream_that_shuffles_itself_may_leak(theirs, habit):
    run = pipeline.train([*overrides(None, "Stream"), f"+data.habit={habit}"])
    assert any("possible leak" in text for text in run.result.warnings) == (habit == "shuffles")
