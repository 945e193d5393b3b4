"""Ordinary habits of users' code that must give the right scores, or a warning."""

import pytest
import torch
from plain_training import last_weights
from side_by_side import assert_resumes, assert_same_weights, callback, overrides, stock, train

import pipeline
from pipeline.components.trainers.lightning.objective import known_direction, without_stage

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
LAST = "objective=train/loss"


def test_a_hook_may_act_only_in_training_and_a_test_loader_need_not_be_implemented(theirs):
    run = pipeline.train([*overrides("Counting", "Untested", max_epochs=2), LAST])
    assert_same_weights(run, stock(theirs, "Counting", "Untested", max_epochs=2)[0])
    assert list(run.metrics) == ["validation"]


def test_a_hook_that_keeps_state_gives_lightnings_weights(theirs):
    module, _ = stock(theirs, "Calibrating", max_epochs=1)
    run = pipeline.train([*overrides("Calibrating", max_epochs=1), LAST])
    torch.testing.assert_close(last_weights(run.path), module.state_dict(), rtol=0, atol=0)
    with pytest.raises(pipeline.UserError, match="on_save_checkpoint"):  # It would calibrate again.
        run.predict(torch.zeros(2, 6))


@pytest.mark.parametrize("model", ["Filtering", "Serving"])
def test_the_usual_accuracy_is_the_modules_own_whatever_its_hook_does(theirs, model):
    scores = pipeline.train(overrides(model, max_epochs=1)).metrics["validation"]
    assert scores["accuracy"] == pytest.approx(scores["acc"])


def test_there_are_no_usual_metrics_of_steps_that_cannot_be_followed(theirs):
    scores = pipeline.train(overrides("Wrapping", max_epochs=1)).metrics["validation"]
    assert scores.keys() == {"rows", "loss", "acc"}


def test_a_resume_may_spell_out_the_direction_that_was_guessed(theirs, cli):
    run = pipeline.train([*overrides("Net", max_epochs=1), "objective=validation/acc"])
    longer = ["resume", run.path, "trainer.max_epochs=2"]
    assert "cannot change direction" in cli(*longer, "direction=min").err
    assert cli(*longer, "direction=max").code == 0


@pytest.mark.parametrize("model", ["Shifting", "Softening"])
def test_the_usual_metrics_go_through_a_modules_batch_hooks(theirs, model):
    run = pipeline.train(overrides(model, max_epochs=1))
    x, y = theirs.Rows().val_dataloader().dataset.tensors
    wanted = (run.model.eval()(-x).argmax(1) == y).float().mean().item()
    scores = run.metrics["validation"]
    assert (scores["accuracy"], scores["acc"]) == pytest.approx((wanted, wanted))


def score_warnings(run):
    return [text for text in run.result.warnings if "constant" not in text]


def test_outputs_that_look_like_probabilities_get_a_warning(theirs):
    (warning,) = score_warnings(pipeline.train(overrides("Squashing", max_epochs=1)))
    assert "between 0 and 1" in warning


def test_the_kept_model_has_what_on_save_checkpoint_adds(theirs):
    run = pipeline.train([*overrides("Centring", max_epochs=1), "exporter=[lightning]"])
    exported = theirs.Centring.load_from_checkpoint(run.exports["final"]["lightning"])
    assert (run.model.shift, exported.shift, score_warnings(run)) == (3, 3, [])


def test_warnings_about_the_users_code_are_shown_once(theirs, capsys, monkeypatch):
    shown = []
    monkeypatch.setattr("warnings.showwarning", lambda message, *_: shown.append(str(message)))
    pipeline.train(overrides("Nagging", "ShuffledValidation", max_epochs=1))
    assert "Lightning: Your `val_dataloader`'s sampler has shuffling" in capsys.readouterr().err
    assert shown.count("an old way of indexing") == 1


@pytest.mark.parametrize("given", [[], ["CSVLogger"]])
def test_a_module_finds_the_loggers_that_lightning_would_give(theirs, given):
    loggers = [{"_target_": f"pytorch_lightning.loggers.{name}"} for name in given]
    pipeline.train(overrides("NamingLoggers", loggers=loggers, max_epochs=1))
    assert [given or ["TensorBoardLogger"]] == theirs.LOGGED


@pytest.mark.parametrize(
    ("model", "data", "reason"),
    [
        ("Net", "Persistent", "persistent workers"),
        ("Net", "Carrying", "if Slices carries"),
        ("Net", "Hiding", "CountingReads.reads changes in training"),
        (None, "counting_rows", "CountingReads.reads changes in training"),
        (None, "CarryingRows", "NextRows.rows changes in training"),
    ],
)
def test_a_resume_says_when_it_may_differ(theirs, cli, model, data, reason):
    run = pipeline.train(overrides(model, data, max_epochs=1, limit_val_batches=0))
    outcome = cli("resume", run.path, "trainer.max_epochs=2")
    assert (outcome.code, f"may differ from an unbroken run: {reason}" in outcome.err) == (0, True)


def test_state_that_a_datamodule_saves_resumes_exactly_and_silently(theirs, cli):
    run = train(overrides("Net", "SavingCount", max_epochs=2, limit_val_batches=0), saved_at=5)
    assert "may differ" not in assert_resumes(cli, run, 5)


def test_loaders_are_made_anew_as_in_lightning(theirs):
    options = {"reload_dataloaders_every_n_epochs": 1, "max_epochs": 2}
    module, _ = stock(theirs, "Net", "Curriculum", **options)
    assert_same_weights(pipeline.train([*overrides("Net", "Curriculum", **options), LAST]), module)


def test_a_validation_that_reports_no_loss_keeps_the_last_weights(theirs):
    result = pipeline.train(overrides("SilentGan", "Marked", max_epochs=2)).result
    assert (result.objective_name, result.best_step, result.objective > 0) == (
        "train/loss",
        8,
        True,
    )


def test_state_that_is_no_tensor_is_refused_before_training(theirs):
    with pytest.raises(pipeline.UserError, match="'_extra_state' is a dict"):
        pipeline.train(overrides("ExtraState"))


def test_a_returned_accuracy_is_not_the_loss(theirs):
    run = pipeline.train(overrides("ReturningAccuracy", max_epochs=1))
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


def test_layers_released_behind_our_optimizer_stop_the_run(theirs):
    with pytest.raises(pipeline.UserError, match=r"backbone\.0\.weight was unfrozen"):
        pipeline.train([*overrides("Releasing"), "optimizer=sgd"])


def test_lightnings_finetuning_adds_its_groups_to_our_optimizer(theirs, cli, capsys):
    options = overrides("Net", callbacks=[callback("theirs.Unfreeze")], max_epochs=3)
    run = train([*options, "optimizer=sgd", LAST], saved_at=12)
    assert "unfrozen" not in capsys.readouterr().err
    torch.manual_seed(0)
    assert not torch.equal(run.model.backbone[0].weight, theirs.Net().backbone[0].weight)
    assert_resumes(cli, run, 12)


def test_a_module_reweights_its_sampler_as_in_lightning(theirs):
    module, _ = stock(theirs, "Reweighting", "Weighted", max_epochs=2)
    assert_same_weights(
        pipeline.train([*overrides("Reweighting", "Weighted", max_epochs=2), LAST]), module
    )


@pytest.mark.parametrize("habit", ["shuffles", "augments_dicts"])
def test_only_a_stream_that_shuffles_itself_is_refused(theirs, cli, habit):
    outcome = cli("train", *overrides(None, "Stream", max_epochs=2), f"+data.habit={habit}")
    is_refused = habit == "shuffles"
    assert (outcome.code, "other rows on each pass" in outcome.err) == (2 * is_refused, is_refused)


def test_a_resume_restores_buffers_that_are_not_persistent(theirs, cli):
    assert_resumes(cli, train([*overrides("Remembering", max_epochs=1), LAST], saved_at=3), 3)


def test_lightnings_refusal_of_optimizer_idx_is_a_plain_error(theirs, cli):
    outcome = cli("train", *overrides("Indexed"))
    assert (outcome.code, "Remove the `optimizer_idx`" in outcome.err) == (2, True)
    assert "RuntimeError" not in outcome.err


def test_a_resume_in_mid_epoch_notices_another_first_batch(theirs, cli):
    run = pipeline.train(overrides("Net", "Hiding", max_steps=6, limit_val_batches=0))
    outcome = cli("resume", run.path, "trainer.max_steps=8")
    assert (outcome.code, "with another batch" in outcome.err) == (0, True)
