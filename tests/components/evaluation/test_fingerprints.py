import shutil
from pathlib import Path

import pytest

from pipeline.components.evaluation.specs import eval_fingerprints
from pipeline.core.config.compose import Composer


def fingerprint(path):
    return eval_fingerprints(Composer().config([f"+eval.extra.path='{path}'"]))["extra"]


@pytest.mark.parametrize("path", ["{}", "{}/cat/1.csv", "{}/*/*.csv"])
def test_it_follows_the_content_and_not_the_place(project, path):
    for name in ("cat/1.csv", "dog/2.csv"):
        (file := Path("here", name)).parent.mkdir(parents=True)
        file.write_text(name)
    before = fingerprint(path.format("here"))
    shutil.move("here", "there")
    Path("there/.DS_Store").touch()
    assert fingerprint(path.format("there")) == before
    Path("there/cat/1.csv").write_text("other")
    assert fingerprint(path.format("there")) != before


def test_an_image_under_another_label_is_a_change(project):
    Path("photos/cat").mkdir(parents=True)
    Path("photos/cat/1.png").touch()
    before = fingerprint("photos")
    shutil.move("photos/cat", "photos/dog")
    assert fingerprint("photos") != before
