import shutil
from pathlib import Path

import pytest

from pipeline.components.evaluation.specs import eval_fingerprints, path_fingerprint
from pipeline.core.config.compose import Composer


@pytest.mark.parametrize("path", ["{}", "{}/cat/1.csv", "{}/*/*.csv"])
def test_it_follows_the_content_and_not_the_place(project, path):
    for name in ("cat/1.csv", "dog/2.csv"):
        (file := Path("here", name)).parent.mkdir(parents=True)
        file.write_text(name)
    before = path_fingerprint(path.format("here"))
    shutil.move("here", "there")
    Path("there/.DS_Store").touch()
    assert path_fingerprint(path.format("there")) == before
    Path("there/cat/1.csv").write_text("other")
    assert path_fingerprint(path.format("there")) != before


def test_an_image_under_another_label_is_a_change(project):
    Path("photos/cat").mkdir(parents=True)
    Path("photos/cat/1.png").touch()
    before = eval_fingerprints(Composer().config(["+eval.extra.path=photos"]))["extra"]
    assert before == path_fingerprint("photos")
    shutil.move("photos/cat", "photos/dog")
    assert path_fingerprint("photos") != before
