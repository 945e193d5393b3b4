import json
from pathlib import Path

from pipeline.store.locate import find_folder, find_run, run_folders


def test_a_rerun_gives_the_same_weights_and_collides_with_nothing(cli):
    rows = "".join(f"{number},{number % 2}\n" for number in range(60))
    Path("rows.csv").write_text(f"x,y\n{rows}")
    data = ("data=table", "data.path=rows.csv", "data.target=y", "model.hidden=[4]", "seed=3")
    fixed = ("tracking.run_name=base", "hydra.run.dir=runs/fixed")
    quick = ("exporter=[]", "trainer=stacked", "baseline=none")
    assert cli("train", *data, *fixed, "trainer.max_steps=3", *quick).code == 0
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("seed: 9\n")  # The stored config alone decides.

    outcome = cli("rerun", "base")
    first, second = find_run("base"), find_run("latest")
    assert (outcome.code, outcome.err, first.path != second.path) == (0, "", True)
    assert first.weights_file().read_bytes() == second.weights_file().read_bytes()

    Path("rows.csv").write_text(f"x,y\n{rows}61,1\n")
    outcome = cli("rerun", "base", "-m", "optimizer.lr=0.5,0.25", "hydra.launcher.n_jobs=1")
    assert (outcome.code, "the data has changed" in outcome.err) == (0, True)
    sweep = find_folder("latest")
    assert json.loads((sweep / "sweep.json").read_text())["status"] == "finished"
    settings = [trial.read_settings() for trial in run_folders(sweep)]
    assert [(s["seed"], s["optimizer"]["lr"]) for s in settings] == [(3, 0.5), (3, 0.25)]

    assert "the data has changed" in cli("rerun", "base", "optimizer=sgd").err
    assert find_run("latest").read_settings()["optimizer"]["name"] == "sgd"
