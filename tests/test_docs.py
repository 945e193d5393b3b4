"""The manual's commands run, and its lists and links are those of the code."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import tables

import pipeline

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# Added to each command, so that it takes a second rather than a minute.
SHORTER = {
    "train": ["trainer.max_epochs=2", "exporter=[]"],
    "compare": ["trainer.max_steps=6", "--trials=2", "--seeds=2"],
}
SHORTER_STUDY = ["trainer.max_steps=60,80,100", "model.width=32", "optimizer.lr=0.01,0.02"]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run_commands(cli, text):
    for line in text.replace("\\\n", "").splitlines():
        program, command, *words = shlex.split(line, comments=True)
        if program == "pipeline":
            shorter = SHORTER.get(command, []) + SHORTER_STUDY * ("scheduler=wsd" in words)
            outcome = cli(command, *words, *shorter)
            assert outcome.code == 0, (line, outcome)
        else:
            assert program == "make"
            assert f"\n{command}:" in (ROOT / "Makefile").read_text()


def test_the_readme(cli):
    rows = [row | {"income": row["label"]} for row in tables.people()]
    tables.write(Path("adult.csv"), rows)
    Path("plugins").mkdir()
    for language, text in blocks("README.md"):
        if language == "sh":
            run_commands(cli, text)
        elif text.startswith("# plugins/"):
            Path(text.split()[1]).write_text(text)
        else:
            exec(text, {})
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + len(rows)
    assert len(list(Path("runs").glob("*/report.html"))) == 2


@pytest.mark.slow
def test_the_tutorial(cli):
    for language, text in blocks("docs/comparing-optimizers.md"):
        if language == "sh":
            run_commands(cli, text)
        elif language == "python":
            file = Path("plugins/mine.py")
            edited, count = re.subn(r"return param - .*\n", text, file.read_text())
            assert count == 1
            file.write_text(edited)
    records = sorted(Path("runs").glob("*/comparison.json"), key=lambda file: file.stat().st_mtime)
    suite, study = (json.loads(record.read_text()) for record in records)
    assert (list(suite["verdicts"]), len(suite["experiments"])) == (["mine"], 4)
    assert [at["steps"] for at in study["speedups"]["muon"]["budgets"]] == [60, 80, 100]


def test_the_option_reference_is_current():
    expected = runpy.run_path(str(ROOT / "docs/write_options.py"))["page"]()
    assert (ROOT / "docs/options.md").read_text() == expected, "Run `make reference`."


def test_every_public_name_is_documented():
    page = (ROOT / "docs/plugins.md").read_text()
    assert [name for name in pipeline.__all__ if f"`{name}`" not in page] == []
    assert all(getattr(pipeline, name) for name in pipeline.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.parent == ROOT or f"(docs/{page.name})" in PAGES[0].read_text()
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], (
                path,
                anchor,
            )
