import json
import textwrap

import pytest

import pipeline

RMSPROP = '''\
from pipeline import OptimizerSpec, hookimpl


class RMSprop(OptimizerSpec):
    """Divides each gradient by a running average of its size."""

    lr: float = 0.01

    def build(self, params):
        import torch

        return torch.optim.RMSprop(params, lr=self.lr)


@hookimpl
def pipeline_components():
    return {"rmsprop": RMSprop}
'''
SHORT = ["trainer.max_epochs=2", "exporter=[]"]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))


def test_one_file_makes_an_optimizer(cli, project):
    write(project / "plugins/rms.py", RMSPROP)
    assert "running average of its size. [plugins/rms.py]" in cli("plugins", "optimizer").out
    assert "optimizer.lr=0.01" in cli("plugins", "optimizer=rmsprop").out
    assert cli("train", "optimizer=rmsprop", "optimizer.lrr=1").code == 2
    run = pipeline.train(["optimizer=rmsprop", "optimizer.lr=0.003", *SHORT])
    assert run.metrics["test"]["accuracy"] > 0.85


def test_an_entry_point(cli, project, monkeypatch):
    write(project / "site/outside_rms.py", RMSPROP)
    write(project / "site/rms-1.2.dist-info/METADATA", "Name: rms\nVersion: 1.2\n")
    write(
        project / "site/rms-1.2.dist-info/entry_points.txt",
        "[experiment_pipeline]\nrms = outside_rms\n",
    )
    monkeypatch.syspath_prepend(project / "site")
    assert "[rms 1.2]" in cli("plugins", "optimizer=rmsprop").out

    write(project / "plugins/again.py", RMSPROP)
    outcome = cli("train")
    assert outcome.code == 2
    assert "optimizer=rmsprop: rms 1.2 and plugins/again.py" in outcome.err


def test_a_built_in_name_is_taken(cli, project):
    write(project / "plugins/rms.py", RMSPROP.replace('"rmsprop"', '"sgd"'))
    assert "optimizer=sgd: built-in and plugins/rms.py" in cli("plugins").err


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("import absent_library", "No module named 'absent_library' (line 1)"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit('no')", "SystemExit: no"),
        (RMSPROP.replace("def build", "def make"), "lacks the method build"),
        (RMSPROP.replace("RMSprop}", "3}"), "must be a subclass"),
        (RMSPROP.replace("pipeline_components", "pipeline_component"), "pipeline_component"),
    ],
)
def test_a_broken_plugin_is_named_and_harms_nothing_else(cli, project, text, error):
    write(project / "plugins/broken.py", text)
    unaffected = cli("train", "--cfg", "job")
    assert unaffected.code == 0
    assert "plugins/broken.py" in unaffected.err
    assert error in unaffected.err
    needing = cli("train", "optimizer=rmsprop")
    assert needing.code == 2
    assert error in needing.err


def test_where_discovery_looks(cli, project, monkeypatch):
    write(project / "plugins/nested/rms.py", RMSPROP)
    write(project / "plugins/package/rms.py", RMSPROP.replace('"rmsprop"', '"packaged"'))
    write(project / "plugins/package/pyproject.toml", "")
    listed = cli("plugins").out
    assert "rmsprop" in listed
    assert "packaged" not in listed
    (project / "below").mkdir()
    monkeypatch.chdir(project / "below")
    assert "rmsprop" not in cli("plugins").out


def test_an_edit_shows_without_a_restart(cli, project):
    for rate in ("0.01", "0.02"):
        write(project / "plugins/rms.py", RMSPROP.replace("0.01", rate))
        assert f"optimizer.lr={rate}" in cli("plugins", "optimizer=rmsprop").out


@pytest.mark.parametrize(("rate", "status"), [(0.01, "finished"), (1e30, "failed")])
def test_the_run_hooks_fire_once(cli, project, rate, status):
    write(
        project / "plugins/hooks.py",
        """
        import json
        from pipeline import hookimpl

        def note(*words):
            with open("calls.jsonl", "a") as file:
                print(json.dumps(words), file=file)

        @hookimpl
        def pipeline_run_started(context):
            note("started", context.result.status, context.config.seed)

        @hookimpl
        def pipeline_run_finished(context):
            note("finished", context.result.status, (context.path / "result.json").exists())
        """,
    )
    cli("train", "optimizer=sgd", f"optimizer.lr={rate}", "seed=4", *SHORT)
    calls = [json.loads(line) for line in (project / "calls.jsonl").read_text().splitlines()]
    assert calls == [["started", "running", 4], ["finished", status, True]]


def test_every_public_name_loads():
    assert all(getattr(pipeline, name) is not None for name in pipeline.__all__)
