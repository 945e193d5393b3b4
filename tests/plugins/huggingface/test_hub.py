"""The real client against a small hub on loopback, and real models where they can be had."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from pipeline_huggingface.hub import find_revision
from tiny_models import write_images

import pipeline

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.split("/")[2]
        status, code = {"gated": (401, "GatedRepo"), "open": (200, "")}.get(
            name, (401, "RepoNotFound")
        )
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": "1", "Content-Length": 2}
        for header, value in headers.items():
            self.send_header(header, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(project, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(project / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield
        server.shutdown()


@pytest.mark.usefixtures("hub")
def test_a_branch_becomes_its_commit_and_each_refusal_is_explained(monkeypatch):
    assert find_revision("team/open", None) == COMMIT
    for name, message in [
        ("team/gated", "is gated. Accept its terms"),
        ("team/absent", "neither a folder nor a model"),
        ("./no/such/folder", "neither a folder nor a model"),
    ]:
        with pytest.raises(pipeline.UserError, match=message):
            find_revision(name, None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_revision("team/open", "main") == COMMIT
    with pytest.raises(pipeline.UserError, match="the hub cannot be reached"):
        find_revision("team/other", None)


@pytest.mark.service
def test_a_sentence_encoder_sorts_texts_that_share_no_word_with_its_training_rows(project):
    things = {
        "food": ["pizza", "soup", "pasta", "salad", "bread", "rice", "cheese", "curry"],
        "sport": ["tennis", "rugby", "golf", "hockey", "boxing", "soccer", "cricket", "rowing"],
    }
    forms = [
        "I really do like some {} today",
        "There was a lot of {} yesterday",
        "Is {} any good here",
    ]
    rows = [f"{f.format(t)},{label}" for label in things for t in things[label] for f in forms]
    (project / "rows.csv").write_text("\n".join(["text,topic", *rows]))
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = ["model=huggingface", f"model.pretrained={name}", "model.tune=head", "exporter=[]"]
    run = pipeline.train([*model, "data=table", "data.path=rows.csv", "data.target=topic"])
    answers = run.predict({"text": ["Fresh noodles with mushrooms", "Basketball championship"]})
    assert answers["prediction"].tolist() == ["food", "sport"]
    assert find_revision(name, None) in (run.path / "config.yaml").read_text()


@pytest.mark.service
def test_an_image_backbone_from_the_hub_trains_a_head(project):
    write_images(project / "photos", 20)
    model = ["model=huggingface", "model.pretrained=facebook/dinov2-small", "model.tune=head"]
    run = pipeline.train([*model, "data=images", "data.path=photos", "exporter=[]"])
    assert run.metrics["test"]["accuracy"] == 1
