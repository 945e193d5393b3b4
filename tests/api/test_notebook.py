"""The example notebook, in a real kernel."""

import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from repository import ROOT

import pipeline

EXAMPLE = ROOT / "examples/notebook.ipynb"
CHECKS = """
assert (answers == frame["diagnosis"]).mean() > 0.9
assert (answers == sweep.winner.predict(frame)["prediction"]).all()
assert sweep.table["objective"].is_monotonic_increasing
assert sorted(sweep.table["optimizer"]) == ["adamw", "adamw", "rmsprop", "rmsprop"]
assert sweep.table["objective"][0] == sweep.winner.objective
assert len(pipeline.list_runs()) == 2
"""
# The interrupt button sends SIGINT to the kernel.
INTERRUPT = """
import os, signal

class Presses(Residual):
    calls = 0

    def forward(self, x):
        Presses.calls += self.training
        if Presses.calls == 12 and self.training:
            os.kill(os.getpid(), signal.SIGINT)
        return super().forward(x)

pressed = {"model._target_": Presses, "hydra.run.dir": "stopped", "exporter": []}
pipeline.train(settings | model | pressed, data=frame)
"""
AFTERWARDS = """
stopped = pipeline.load("stopped")
assert (stopped.status, stopped.steps > 0) == ("interrupted", True)
"""


@pytest.mark.service
def test_the_example_runs_shows_its_results_and_survives_an_interrupt(project, cli, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(project / ".ipython"))
    notebook = nbformat.read(shutil.copy(EXAMPLE, project), 4)
    notebook.cells += map(nbformat.v4.new_code_cell, [CHECKS, INTERRUPT, AFTERWARDS])
    notebook.cells[-2].metadata.tags = ["raises-exception"]
    NotebookClient(notebook, timeout=600).execute()

    for last_line in ("run", "sweep"):
        (cell,) = (cell for cell in notebook.cells if cell.source.endswith(f"\n{last_line}"))
        kinds = [output.output_type for output in cell.outputs]
        assert kinds.count("display_data") == 1
        assert [output for output in cell.outputs if output.get("name") == "stderr"] == []
        shown = cell.outputs[-1].data["text/html"]
        assert ("<table" in shown, "<svg" in shown) == (True, True)
    assert len(list(Path("runs/data").glob("*.parquet"))) == 1

    with pytest.raises(pipeline.UserError, match="Run the notebook cell that defines it"):
        pipeline.load("stopped").model  # noqa: B018
    assert cli("resume", "stopped").code == 2
