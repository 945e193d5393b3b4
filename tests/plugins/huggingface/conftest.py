import shutil

import pytest


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    from tiny_models import save_models

    folder = tmp_path_factory.mktemp("pretrained")
    save_models(folder)
    return folder


@pytest.fixture
def pretrained(project, saved_models, monkeypatch):
    """The folders bert, gpt2 and resnet, in the project."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    shutil.copytree(saved_models, project, dirs_exist_ok=True)
