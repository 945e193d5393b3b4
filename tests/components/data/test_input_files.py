"""The files that a user's own data code reads are checked for changes."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.components.data.input_files import changed_input
from pipeline.components.models.build import load_data
from pipeline.core.config.compose import Composer
from pipeline.store.folder import RunFolder
from pipeline.store.inputs import input_files

CODE = """
from pathlib import Path
import numpy as np, pyarrow.parquet as pq, torch

def rows(values):
    x = torch.tensor(values, dtype=torch.float32).reshape(-1, 1)
    return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())

def from_parts(path):
    Path(path, "log.txt").write_text(str(Path(path, "log.txt").exists()))
    return rows(np.concatenate([pq.read_table(p)["x"] for p in sorted(Path(path).glob("*.pq"))]))

class Lazy(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([float(Path(f"held/{index}.txt").read_text())]), index % 2

def lazy_test():
    return {"train": rows(np.linspace(-1, 1, 16)), "validation": Lazy(), "test": Lazy()}
"""
QUICK = ["data=custom", "trainer.max_steps=2", "exporter=[]", "hydra.run.dir=run"]


def changed():
    run = RunFolder("run")
    return changed_input(run, load_data(run.read_config()).files_read)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_only_evaluation_opens_is_an_input(cli, workers):
    Path("mine.py").write_text(CODE)
    Path("held").mkdir()
    files = [Path(f"held/{index}.txt").absolute() for index in range(8)]
    for file in files:
        file.write_text("1.0")
    done = cli("train", *QUICK, "data._target_=mine.lazy_test", f"data.workers={workers}")
    assert done.code == 0, done
    assert sorted(input_files(RunFolder("run"))) == files
    os.utime(files[0])
    assert changed() is None
    before = files[5].stat()
    files[5].write_text("2.0")
    os.utime(files[5], ns=(before.st_atime_ns, before.st_mtime_ns))
    for command in (["resume", "run", "trainer.max_steps=3"], ["eval", "run"]):
        refused = cli(*command)
        assert (refused.code, "held/5.txt" in refused.err) == (2, True)
    if not workers:
        assert "the data has changed" in cli("rerun", "run", "hydra.run.dir=again").err
        assert "file held/5.txt" in cli("diff", "run", "again").out


def test_a_refusal_over_a_file_beside_the_data_gives_a_way_on(cli):
    Path("mine.py").write_text(CODE)
    Path("parts").mkdir()
    pq.write_table(pa.table({"x": np.linspace(-1, 1, 50)}), "parts/a.pq")
    Path("parts/README.md").write_text("Notes.")
    source = ["data._target_=mine.from_parts", "+data.path=parts", "trainer=stacked"]
    assert cli("train", *QUICK, *source).code == 0
    Path("parts/README.md").write_text("More notes.")
    for command in (["resume", "run", "trainer.max_steps=3"], ["eval", "run"]):
        assert "move it out of that folder" in cli(*command).err
    Path("parts/README.md").rename("README.md")
    assert cli("resume", "run", "trainer.max_steps=3").code == 0


def test_files_that_compiled_code_reads_are_known_from_the_arguments(cli, monkeypatch):
    def write(name, values):
        pq.write_table(pa.table({"x": values}), name)

    Path("mine.py").write_text(CODE)
    Path("parts").mkdir()
    values = np.linspace(-1, 1, 50)
    write("parts/a.pq", values)
    source = ["data._target_=mine.from_parts", "+data.path=parts", "trainer=stacked"]
    assert cli("train", *QUICK, *source).code == 0
    with monkeypatch.context() as patch:  # An untouched file is not read again.
        patch.setattr("pipeline.store.inputs.hashlib", None)
        assert changed() is None
    Path("parts/notes.md").write_text("Not data.")
    assert changed() is None
    write("parts/b.pq", values)
    assert changed() == "parts/b.pq"
    Path("parts/b.pq").unlink()

    Path("parts").rename("moved")
    write("moved/a.pq", values * 2)
    config = Composer().config([*QUICK, *source, "data.path=moved"])
    assert changed_input(RunFolder("run"), load_data(config).files_read) == "moved/a.pq"
    write("moved/a.pq", values)
    done = cli("resume", "run", "data.path=moved", "trainer.max_steps=3")
    assert done.code == 0, done
    assert changed() is None


def test_a_sweep_is_not_extended_after_an_input_has_changed(cli):
    Path("mine.py").write_text(CODE)
    Path("held").mkdir()
    for index in range(8):
        Path(f"held/{index}.txt").write_text("1.0")
    sweep = ["-m", "hydra.sweep.dir=sweep", "hydra.launcher.n_jobs=1", "trainer=stacked"]
    assert cli("train", *sweep, *QUICK, "data._target_=mine.lazy_test", "seed=0,1").code == 0
    Path("held/7.txt").write_text("3.0")
    refused = cli("resume", "sweep", "seed=0,1,2")
    assert (refused.code, "held/7.txt" in refused.err) == (2, True)
