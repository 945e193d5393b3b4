"""The fault campaign's workflow: a function, a run and a sweep, which the same command continues.

Each fault has a project of its own, since a workflow would reuse the stages of the unbroken one.
"""

import contextlib
import shutil
from pathlib import Path

from fault_setups import stage_words

from pipeline.store.workflow import stored_workflows

FLOW = """
clean:
  call: prepare.clean
  arguments: {{raw: "${{file:rows.npz}}"}}
pretrain:
  train: {words} data.path=${{stage:clean}}/rows.npz
tune:
  train: {words} data.path=${{stage:clean}}/rows.npz model.init_from=${{stage:pretrain}}
    optimizer.lr=0.01,0.1
summary:
  call: prepare.summarise
  arguments: {{run: "${{stage:tune}}"}}
"""
PREPARE = """
import hashlib, time

def write_slowly(file, content):
    with file.open("wb", buffering=0) as opened:
        for part in (content[:16], content[16:]):
            opened.write(part)
            time.sleep(0.3)

def clean(out, raw):
    write_slowly(out / "rows.npz", raw.read_bytes())

def summarise(out, run):
    write_slowly(out / "digest", hashlib.sha256((run / "model.safetensors").read_bytes()).digest())
"""


def make_project(folder: Path) -> Path:
    """Takes the rows and the plugins from the campaign's project, which is the current folder."""
    shutil.copytree("plugins", folder / "plugins")
    shutil.copy("rows.npz", folder)
    (folder / "workflows").mkdir()
    (folder / "workflows/chain.yaml").write_text(FLOW.format(words=stage_words()))
    (folder / "prepare.py").write_text(PREPARE)
    return folder.absolute()


def folder_in(project: Path) -> Path | None:
    """Returns the folder of the project's one workflow, if it has got that far."""
    found = stored_workflows(project / "runs")
    assert len(found) <= 1, "The same command began a second workflow."
    return found[0][0] if found else None


def results_of(project: Path) -> list[object]:
    with contextlib.chdir(project):
        ((folder, record),) = stored_workflows()
        files = [(folder / name).read_bytes() for name in ("clean/rows.npz", "summary/digest")]
        assert (folder / "report.html").is_file()
    return [files, [(stage.label, stage.result.digest) for stage in record.stages]]
