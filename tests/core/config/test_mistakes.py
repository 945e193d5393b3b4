"""A mistake exits 2 before any run exists, and names the key and the fix."""

import pytest

MISTAKES = [
    (["optimizer.lrr=0.1"], ["optimizer.lrr", "optimizer.lr'"]),
    (["+optimizer.lrr=0.1"], ["optimizer.lrr", "optimizer.lr'"]),
    (["++optimizer.lrr=0.1"], ["optimizer.lrr", "optimizer.lr'"]),
    (["sed=1"], ["sed", "'seed'"]),
    (["+sed=1"], ["sed", "'seed'"]),
    (["optimiser=sgd"], ["optimiser", "'optimizer'"]),
    (["optimizer=sdg"], ["sdg", "'sgd'"]),
    (["optimizer=SGD"], ["SGD", "'sgd'"]),
    (["monitor=[progres]"], ["progres", "'progress'"]),
    (["+monitor=phse"], ["phse", "'phase'"]),
    (["experiment=nope"], ["experiment", "nope"]),
    (["optimizer.lr=fast"], ["optimizer.lr", "number", "fast"]),
    (["optimizer.lr=-1"], ["optimizer.lr", "greater than or equal to 0"]),
    (["optimizer.lr=true"], ["optimizer.lr", "true and false"]),
    (["optimizer.lr=nan"], ["optimizer.lr", "finite"]),
    (["data.batch_size=0"], ["data.batch_size", "1"]),
    (["data.validation=1.5"], ["data.validation"]),
    (["data.validation=0.6", "data.test=0.6"], ["data.validation", "data.test"]),
    (["model.hidden=[8,x]"], ["model.hidden.1", "integer"]),
    (["trainer.precision=bf16-mixd"], ["trainer.precision", "'bf16-mixed'"]),
    (["trainer.accelerator=gpus"], ["trainer.accelerator", "'gpu'"]),
    (["checkpoint.every_n_step=3"], ["checkpoint.every_n_steps'"]),
    (["monitor.early_stopping.patiense=3"], ["monitor.early_stopping.patience'"]),
    (["monitor.early_stoping.patience=3"], ["'monitor.early_stopping'"]),
    (["monitor.phase.minibatches_per_phase=3"], ["+monitor=phase"]),
    (["optimizer.regularization=l1"], ["optimizer.regularization", "unknown key"]),
    (["data.target=y"], ["data.target", "It is a key of data=arrays, data=table."]),
    (["data=table"], ["data.path", "required"]),
    (["objective=test/accuracy"], ["objective", "test set"]),
    (["objective=valid/loss"], ["objective", "'validation'"]),
    (["objective=validation/acuracy"], ["accuracy"]),
    (["eval.test.every_n_steps=5"], ["eval.test.every_n_steps", "scored once"]),
    (["eval.test.export=true"], ["eval.test.export", "scored once"]),
    (["export_name=../up"], ["export_name"]),
    (["seed=0,1"], ["-m"]),
    (["seed"], ["KEY=VALUE"]),
    (["seed=${nowhere}"], ["seed", "nowhere"]),
    (["hydra.run.dri=x"], ["hydra.run.dri"]),
    (["hydra.job.chdir=true"], ["hydra.job.chdir"]),
    (["tracking.tags.team=vision"], ["+tracking.tags.team=vision"]),
    (["model=custom", "model._target_=absent.Net"], ["model._target_", "absent"]),
]


@pytest.mark.parametrize(("overrides", "words"), MISTAKES, ids=[" ".join(m[0]) for m in MISTAKES])
def test_mistake(cli, project, overrides, words):
    outcome = cli("train", *overrides)
    assert outcome.code == 2, outcome
    assert "Traceback" not in outcome.err
    for word in words:
        assert word in outcome.err
    assert not list(project.glob("runs/*/"))


def test_a_broken_yaml_file_is_named(cli, project):
    (project / "experiments").mkdir()
    (project / "experiments/bad.yaml").write_text("seed: [1\nmodel: {")
    outcome = cli("train", "experiment=bad")
    assert outcome.code == 2
    assert "bad.yaml" in outcome.err


def test_an_unknown_command_suggests_the_nearest(cli):
    outcome = cli("trian")
    assert outcome.code == 2
    assert "'train'" in outcome.err


def test_a_recipe_with_another_suffix_is_named(cli, project):
    (project / "experiments").mkdir()
    (project / "experiments/mine.yml").write_text("seed: 1")
    outcome = cli("train", "experiment=mine")
    assert (outcome.code, "Rename experiments/mine.yml" in outcome.err) == (2, True)
