"""What a run makes of Lightning's callbacks, loggers, options and checkpoints."""

import csv
from inspect import signature
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from faults import plan_fault
from plain_training import assert_same_run, last_weights
from side_by_side import assert_same_weights, callback, overrides, stock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy

import pipeline
from pipeline.components.trainers.lightning.specs import Lightning
from pipeline.store.checkpoints import read_checkpoint
from pipeline.store.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
SWA = callback("StochasticWeightAveraging", swa_lrs=0.05, swa_epoch_start=2)
WORKING = [
    callback("BasePredictionWriter"),
    callback("DeviceStatsMonitor", cpu_stats=False),
    callback("EarlyStopping", monitor="validation/loss", patience=9),
    callback("GradientAccumulationScheduler", scheduling={"2": 2}),
    callback("LambdaCallback"),
    callback("LearningRateMonitor"),
    callback("ModelCheckpoint", monitor="validation/loss", save_last=True),
    callback("ModelSummary"),
    callback("OnExceptionCheckpoint", dirpath="."),
    callback("RichModelSummary"),
    callback("SpikeDetection", rtol=50),
    callback("Timer", duration="00:01:00:00"),
    callback("TQDMProgressBar"),
    callback("WeightAveraging"),
]
REFUSED = [
    callback("BatchSizeFinder"),
    callback("LearningRateFinder"),
    callback("ModelPruning", pruning_fn="l1_unstructured"),
]
TIMED = [
    callback("RichProgressBar"),
    callback("ThroughputMonitor", batch_size_fn={"_target_": "theirs.rows_in", "_partial_": True}),
]


def name_of(node):
    return node["_target_"].rpartition(".")[2]


def test_every_shipped_callback_is_tried():
    in_other_tests = {"BackboneFinetuning", "BaseFinetuning", "EMAWeightAveraging"}
    bases = {"Callback", "Checkpoint", "ProgressBar"}
    tried = set(map(name_of, [SWA, *WORKING, *REFUSED, *TIMED]))
    assert tried | in_other_tests | bases == set(pl.callbacks.__all__)


@pytest.mark.parametrize("model", ["Net", None])
def test_shipped_callbacks_survive_a_resume(theirs, cli, model):
    plan_fault(12, "raise")
    arguments = [*overrides(model, callbacks=WORKING, limit_val_batches=1), "+monitor=fault"]
    cut = cli("train", *arguments, "checkpoint.every_n_steps=11", "hydra.run.dir=cut")
    assert "the planned fault" in cut.err
    resumed = cli("resume", "cut")
    assert (resumed.code, "from step 11" in resumed.out) == (0, True), resumed
    whole = pipeline.train(arguments)  # It must not start from the on_exception.ckpt beside it.
    assert (whole.steps, len(whole.history["train/loss"])) == (5 + 5 + 3 + 3,) * 2
    assert (whole.path / "lightning/checkpoints/last.ckpt").exists()
    assert_same_run("cut", whole.path)


def test_callbacks_that_report_times_survive_a_resume(theirs, cli):
    run = pipeline.train(overrides("Net", callbacks=TIMED, max_epochs=1))
    assert cli("resume", run.path, "trainer.max_epochs=2").code == 0
    assert pipeline.load(run.path).history["train/samples"][-1][0] == 9  # Counted from 0.
    module, _ = stock(theirs, "Net", max_epochs=2)
    torch.testing.assert_close(last_weights(run.path), module.state_dict())


@pytest.mark.parametrize("node", REFUSED, ids=name_of)
def test_callbacks_that_cannot_work_are_refused_before_a_run_exists(theirs, cli, node):
    outcome = cli("train", *overrides("Net", callbacks=[node]), "hydra.run.dir=run")
    assert (outcome.code, f"{name_of(node)} cannot run here: it" in outcome.err) == (2, True)
    assert not Path("run/result.json").exists()


def test_an_average_is_kept_though_the_objective_chose_other_weights(theirs):
    run = pipeline.train(overrides("Net", callbacks=[SWA]))
    module, trainer = stock(theirs, "Net", callbacks=[SWA])
    assert_same_weights(run, module)
    (scores,) = trainer.validate(module, trainer.datamodule, verbose=False)
    assert (run.steps, run.objective) == (20, scores["val_loss"])


def test_an_average_is_kept_for_a_built_in_model(theirs):
    run = pipeline.train([*overrides(None, callbacks=[SWA], max_epochs=3), "scheduler=cosine"])
    average = read_checkpoint(RunFolder(run.path))
    states = average["trainer"]["checkpoint"]["callbacks"]["StochasticWeightAveraging"]
    expected = {k.removeprefix("network."): v for k, v in states["average_model_state"].items()}
    torch.testing.assert_close(run.model.state_dict(), expected, rtol=0, atol=0)
    assert not torch.equal(*(next(iter(w.values())) for w in (expected, average["model"])))


def test_a_raised_limit_goes_on_as_if_never_stopped(theirs, cli):
    arguments = overrides("Plateau", callbacks=[callback("theirs.Unfreeze")], limit_val_batches=1)
    whole = pipeline.train(arguments)
    for limit in ("max_epochs=2", "max_steps=7"):
        cut = pipeline.train([*arguments, f"trainer.{limit}"])
        assert cut.history["validation/loss"][-1][0] == cut.history["val_loss"][-1][0] == cut.steps
        assert cli("resume", cut.path, "trainer.max_epochs=4", "trainer.max_steps=null").code == 0
        assert_same_run(cut.path, whole.path)


def test_a_plateau_schedule_waits_for_the_first_evaluation(theirs):
    arguments = overrides("Plateau", accumulate_grad_batches=2)
    run = pipeline.train([*arguments, "eval.validation.every_n_steps=4"])
    assert [step for step, _ in run.history["validation/loss"]] == [4, 8, 12]


def test_a_further_eval_spec_does_not_disturb_training(theirs):
    arguments = [*overrides("Plateau", max_epochs=3), "+eval=eval_on_train"]
    run = pipeline.train([*arguments, "objective=train/loss"])
    assert_same_weights(run, stock(theirs, "Plateau", max_epochs=3)[0])
    x, y = theirs.loader(38, 0).dataset.tensors
    loss = cross_entropy(run.model(x), y, label_smoothing=0.1).item()
    assert run.history["eval_on_train/loss"][-1] == (15, pytest.approx(loss))


def test_several_loaders_are_numbered_and_the_first_gives_the_plain_names(theirs):
    run = pipeline.train(overrides("ManyLoaders", "SeveralLoaders", max_epochs=1))
    x, y = theirs.loader(9, 4).dataset.tensors
    loss, test = cross_entropy(run.model(x), y, label_smoothing=0.1).item(), run.metrics["test"]
    assert test["loss/dataloader_idx_1"] == pytest.approx(loss)
    assert (test["loss"], test["rows"]) == (test["loss/dataloader_idx_0"], 13)


def test_a_gan_trains_on_training_rows_alone_and_for_as_long_as_asked(theirs):
    run = pipeline.train(overrides("Gan", "Marked", max_epochs=14))
    assert run.model.seen.tolist() == [14 * 32, 0, 0]
    assert run.history["train/loss"][0][1] > run.history["critic_loss"][0][1] > 0


def test_a_mixture_of_the_two_packages_is_refused_by_name(theirs, cli):
    other = callback("lightning.pytorch.callbacks.Timer")
    outcome = cli("train", *overrides("Net", callbacks=[other]))
    assert outcome.code == 2
    assert "from `pytorch_lightning`, and Timer comes from `lightning.pytorch`" in outcome.err


@pytest.mark.parametrize(
    ("options", "steps", "validated", "rows"),
    [
        ({"fast_dev_run": True}, 1, [1], (8, 8)),
        ({"fast_dev_run": 2, "max_epochs": 9}, 2, [2], (16, 13)),
        ({"limit_train_batches": 0.5, "limit_val_batches": 1}, 8, [2, 4, 6, 8], (8, 13)),
        ({"check_val_every_n_epoch": 3, "num_sanity_val_steps": 1}, 20, [15, 20], (21, 13)),
        ({"val_check_interval": 3, "max_epochs": 2, "precision": "bf16-true"}, 10, [3, 8, 10], ()),
    ],
    ids=str,
)
def test_trainer_options_apply_to_built_in_models(theirs, options, steps, validated, rows):
    run = pipeline.train(overrides(None, **options))
    assert (run.steps, [step for step, _ in run.history["validation/loss"]]) == (steps, validated)
    assert tuple(scores["rows"] for scores in run.metrics.values()) == (rows or (21, 13))


def test_overfitting_repeats_the_same_batch_of_built_in_data(project):
    arguments = ["trainer.overfit_batches=1", "optimizer=sgd", "optimizer.lr=1e-30", "exporter=[]"]
    run = pipeline.train([*arguments, "trainer.max_epochs=3", "tracking.log_every_n_steps=1"])
    assert (run.steps, len({loss for _, loss in run.history["train/loss"]})) == (3, 1)


def test_min_epochs_holds_back_our_early_stopping(theirs):
    hasty = ["monitor.early_stopping.patience=1", "monitor.early_stopping.min_delta=9"]
    run = pipeline.train([*overrides(None, min_epochs=3), *hasty])
    assert (run.steps, run.result.stopped["by"]) == (15, "early_stopping")


def test_the_profiler_reports(theirs):
    profiler = {"_target_": "pytorch_lightning.profilers.SimpleProfiler", "filename": "times"}
    run = pipeline.train(overrides(None, profiler=profiler, max_epochs=1))
    assert "training_step" in (run.path / "lightning/fit-times.txt").read_text()


def test_an_option_that_we_do_not_take_gets_our_equivalent(cli):
    outcome = cli("train", "+trainer.log_every_n_steps=5")
    assert (outcome.code, "Use tracking.log_every_n_steps" in outcome.err) == (2, True)


def test_each_of_the_trainers_arguments_is_taken_or_has_an_equivalent():
    known = {*Lightning.model_fields, *Lightning.equivalents}
    assert set(signature(pl.Trainer).parameters) <= known


@pytest.mark.parametrize(("model", "names"), [("Net", "val_loss"), (None, "validation/loss")])
def test_csv_and_tensorboard_loggers_get_the_runs_values(theirs, model, names):
    classes = {"board": "TensorBoardLogger", "csv": "CSVLogger"}
    loggers = [
        {"_target_": f"pytorch_lightning.loggers.{kind}", "name": name}
        for name, kind in classes.items()
    ]
    drawing = callback("theirs.Drawing")
    run = pipeline.train(overrides(model, loggers=loggers, callbacks=[drawing], max_epochs=2))
    expected = pytest.approx([value for _, value in run.history["validation/loss"]])
    text = (run.path / "lightning/csv/version_0/metrics.csv").read_text()
    rows = list(csv.DictReader(text.splitlines()))
    assert [float(row[names]) for row in rows if row[names]] == expected
    tested = rows[-1].get("test_loss") or rows[-1]["test/loss"]
    assert float(tested) == pytest.approx(run.metrics["test"]["loss"])
    board = EventAccumulator(str(run.path / "lightning/board/version_0")).Reload()
    assert [event.value for event in board.Scalars(names)] == expected
    assert board.Tags()["histograms"] == ["trained", "tested"]


def test_the_exported_checkpoint_opens_in_lightning(theirs):
    arguments = [*overrides("Net", max_epochs=2), "+model.width=5", "exporter=[lightning]"]
    run = pipeline.train(arguments)
    path = run.exports["final"]["lightning"]
    assert_same_weights(run, theirs.Net.load_from_checkpoint(path))
    assert torch.load(path, weights_only=True)["global_step"] == run.result.best_step


def test_the_exported_checkpoint_holds_no_secret(theirs, monkeypatch, capsys):
    monkeypatch.setenv("TOKEN", "hush-hush")
    Path("keeper.py").write_text(
        "import theirs\n\n"
        "class Net(theirs.Net):\n"
        "    def __init__(self, token):\n"
        "        super().__init__()\n"
        "        self.save_hyperparameters()\n"
    )
    chosen = ["model._target_=keeper.Net", "+model.token=${oc.env:TOKEN}", "optimizer.lr=0.1"]
    run = pipeline.train([*overrides("Net", max_epochs=1), *chosen, "exporter=[lightning]"])
    assert b"hush-hush" not in run.exports["final"]["lightning"].read_bytes()
    shown = capsys.readouterr()
    assert "give load_from_checkpoint token" in shown.err
    assert "optimizer=adamw replaces" in shown.out


def test_a_checkpoint_of_a_built_in_model_is_refused_before_training(cli):
    outcome = cli("train", "exporter=[lightning]", "hydra.run.dir=run")
    assert (outcome.code, "your own LightningModule" in outcome.err) == (2, True)
    assert not Path("run/result.json").exists()
