import importlib
from contextlib import nullcontext
from pathlib import Path

import pytest

from pipeline.store import tracking

SOURCE = Path(__file__).with_name("lightning_project.py").read_text()


@pytest.fixture
def theirs(project, monkeypatch, request):
    """The user's code, written against the package that the test names, if it names one."""
    package = getattr(request, "param", "pytorch_lightning")
    Path("theirs.py").write_text(SOURCE.replace("import pytorch_lightning", f"import {package}"))
    monkeypatch.syspath_prepend(project)
    return importlib.import_module("theirs")


@pytest.fixture(autouse=True)
def untracked(monkeypatch, request):
    """Delivery to MLflow would take most of these tests' time. The template's test has it."""
    if "template" not in request.node.nodeid:
        monkeypatch.setattr(tracking, "mirror", lambda *_, **__: nullcontext())
