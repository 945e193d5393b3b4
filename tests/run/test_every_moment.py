"""A run's files change only by renames, so a copy before each is all that a kill can leave."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from plain_training import assert_same_run, save_rows

import pipeline

TINY = ["model.hidden=[4]", "model.dropout=0.2", "data.batch_size=32", "baseline=none"]
STOPS_AT_A_LIMIT = ["trainer.max_steps=4", "trainer=stacked"]
# At this rate the first epoch is the best, so the kept weights are not the last ones.
STOPS_EARLY = ["optimizer.lr=2", "trainer.max_epochs=9", "monitor.early_stopping.patience=1"]


@contextmanager
def copies_before_each_rename(folder):
    copies, replace = [], Path.replace

    def copy_and_replace(source, target):
        # The copies leave tracking.json out, so one made before its rename would be a repeat.
        is_kept = Path(target).name != "tracking.json"
        if is_kept and folder.absolute() in Path(target).absolute().parents:
            copy = Path(f"moment-{len(copies)}")
            ignore = shutil.ignore_patterns("*tracking.json*")
            copies.append(shutil.copytree(folder, copy, ignore=ignore))
        return replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        yield copies
    assert len(copies) > 5


@pytest.mark.parametrize("end", [STOPS_AT_A_LIMIT, STOPS_EARLY], ids=["limit", "monitor"])
def test_a_new_run_goes_on_from_any_moment(cli, end):
    options = [*save_rows(), *TINY, *end]
    with copies_before_each_rename(Path("whole")) as copies:
        assert cli("train", *options, "hydra.run.dir=whole").code == 0
    for copy in copies:
        exists = (copy / "result.json").exists()
        command = ["resume", copy] if exists else ["train", *options, f"hydra.run.dir={copy}"]
        assert cli(*command).code == 0, copy
        assert_same_run(copy, "whole")


@pytest.mark.parametrize(
    ("end", "further", "is_repeated"),
    [
        (STOPS_AT_A_LIMIT, "trainer.max_steps=8", False),
        (STOPS_EARLY, "monitor.early_stopping.patience=2", True),
    ],
    ids=["a limit, resumed bare", "a monitor, with the override repeated"],
)
def test_a_resume_that_goes_further_goes_on_from_any_moment(cli, end, further, is_repeated):
    options = [*save_rows(), *TINY, *end]
    assert cli("train", *options, "hydra.run.dir=short").code == 0
    shutil.copytree("short", "long")
    with copies_before_each_rename(Path("long")) as copies:
        assert cli("resume", "long", further).code == 0
    assert pipeline.load("long").steps > pipeline.load("short").steps
    for copy in copies:
        is_stored = (copy / "config.yaml").read_text() == Path("long/config.yaml").read_text()
        outcome = cli("resume", copy, *[further] * is_repeated)
        assert outcome.code == 0, (copy, outcome)
        expected = "long" if is_stored or is_repeated else "short"
        assert_same_run(copy, expected)
        assert pipeline.load(copy).result.changes == pipeline.load(expected).result.changes
