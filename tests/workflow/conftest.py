import ctypes
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

from pipeline.store.workflow import stored_workflows


class Flow:
    """A project with one workflow, `flow`, and the outcome of its last command."""

    def __init__(self, cli):
        self._cli = cli

    def write(self, files):
        for name, text in files.items():
            path = Path("workflows/flow.yaml" if name == "flow" else name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))

    def edit(self, name, old, new):
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new))

    def run(self, *words, code=0):
        """Returns why each stage runs that does, by its label."""
        self.outcome = self._cli("workflow", "flow", *words)
        assert self.outcome.code == code, self.outcome
        return dict(re.findall(r"(?m)^(\S.*): runs, because (.*)", self.outcome.out))

    def why(self, *words):
        return self.run("--dry-run", *words)

    @property
    def folder(self):
        return stored_workflows()[0][0]

    @property
    def stages(self):
        return {stage.label: stage for stage in stored_workflows()[0][1].stages}

    def __getitem__(self, label):
        return Path(self.stages[label].result.path)


@pytest.fixture
def flow(cli):
    return Flow(cli)


@pytest.fixture(scope="session")
def has_fanotify():
    """Whether this system reports the files that compiled code opens."""
    queue = ctypes.CDLL(None).fanotify_init(0xC00, 0) if sys.platform == "linux" else -1
    if queue >= 0:
        os.close(queue)
    return queue >= 0
