"""When a function's stage is reused, and what the command says when it is not."""

import os
import py_compile
import shutil
import sqlite3
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

STEPS = """
    import os
    from pathlib import Path

    def first(out, raw, times=1):
        import rules
        try:
            import local_rules
        except ImportError:
            pass
        text = rules.change(raw.read_text()) * times + Path("suffix.txt").read_text()
        text += "".join(sorted(os.listdir("extras")))
        (out / "rows.txt").write_text(text)
        (out / "result.json").write_text("[]")

    def second(out, rows):
        (out / "length.txt").write_text(str(len(rows.read_text())))
        return {"length": len(rows.read_text())}
"""
FLOW = """
    second:
      call: steps.second
      arguments: {rows: "${stage:first}/rows.txt"}
    first:
      call: steps.first
      arguments: {raw: "${file:raw, données.txt}", times: 1}
"""
RAW = "raw, données.txt"


@pytest.fixture
def chain(flow):
    files = {RAW: "abc", "suffix.txt": "!", "extras/x": "", "steps.py": STEPS, "flow": FLOW}
    flow.write(files | {"rules.py": "change = str.upper\n"})
    assert flow.run() == dict.fromkeys(["first", "second"], "it has not run before")
    return flow


@contextmanager
def edited_in_secret(path, text):
    """Edits the file, and keeps its size and its time of modification."""
    before, status = Path(path).read_text(), Path(path).stat()
    assert len(text) == len(before)
    Path(path).write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    yield
    Path(path).write_text(before)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_each_kind_of_input_counts_by_its_content(chain, monkeypatch):
    monkeypatch.setattr("pipeline.workflow.states.SETTLED_NS", 0)  # So that digests are cached.
    assert (chain["first"] / "rows.txt").read_text() == "ABC!x"
    folder = chain.folder
    for file in (RAW, "rules.py", "suffix.txt", "workflows/flow.yaml"):
        Path(file).touch()
    assert chain.run() == {}
    assert [path.parent for path in Path("runs").glob("*/workflow.json")] == [folder]

    for file, text in {RAW: "abd", "suffix.txt": "?", "rules.py": "change = str.lower\n"}.items():
        with edited_in_secret(file, text):
            assert chain.why() == {"first": f"{file} changed"}
    assert "second: may run" in chain.outcome.out
    for file, reason in {
        "extras/y": "the files in extras changed",
        "local_rules.py": "the module local_rules is now another",
    }.items():
        Path(file).touch()
        assert chain.why()["first"] == reason
        Path(file).unlink()
    assert chain.why("first.times=2") == {"first": "times changed"}
    assert chain.why("--force", "second") == {"second": "it is forced"}
    assert chain.why("first.times=1") == {}


@pytest.mark.slow
def test_the_same_content_stops_a_change_and_old_settings_find_their_result(chain, cli):
    first, second = chain["first"], chain["second"]
    chain.write({RAW: "ABC"})
    assert chain.run() == {"first": f"{RAW} changed"}
    assert chain["first"] != first
    assert chain["second"] == second

    assert chain.run("first.times=2")["second"] == "the result of first changed"
    assert (chain["second"] / "length.txt").read_text() == "8"
    chain.write({RAW: "abc"})
    assert chain.run() == {}
    assert (chain["first"], chain["second"]) == (first, second)
    listing = cli("runs")
    assert listing.out.count("flow (workflow)") == 4
    assert not listing.err


@pytest.mark.slow
def test_an_output_that_was_edited_or_deleted_is_made_again_elsewhere(chain):
    edited = chain["first"] / "rows.txt"
    edited.write_text("mine")
    shutil.rmtree(chain["second"])
    reasons = chain.run()
    assert reasons["first"] == f"its output {edited.parent} changed"
    assert reasons["second"].endswith("is gone")
    assert edited.read_text() == "mine"
    assert (chain["second"] / "length.txt").read_text() == "5"


def test_packages_count_by_version_and_editable_ones_by_content(flow, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    site = outside / "site-packages"
    flow.write(
        {
            site / "used/__init__.py": "",
            site / "used_dist-1.0.dist-info/RECORD": "used/__init__.py,,\n",
            site / "unused-1.0.dist-info/RECORD": "unused.py,,\n",
            outside / "src/linked.py": "",
            "steps.py": "def use(out):\n    import used, linked\n",
            "flow": "use: {call: steps.use}",
        }
    )
    sys.path += [str(site), str(outside / "src")]
    flow.run()
    (site / "unused-1.0.dist-info").rename(site / "unused-2.0.dist-info")
    assert flow.why() == {}
    (site / "used_dist-1.0.dist-info").rename(site / "used_dist-1.1.dist-info")
    (outside / "src/linked.py").write_text("x = 1")
    reasons = set(flow.why()["use"].split(", "))
    assert reasons == {"used_dist changed from 1.0 to 1.1", f"{outside}/src/linked.py changed"}


def test_inputs_that_python_does_not_open_and_variables(flow, monkeypatch):
    steps = """
        import os, runpy, shutil, subprocess
        from pathlib import Path
        import psutil

        MODE = os.environ["MODE"]

        def read(out, folder, token):
            psutil.pids()  # This lists /proc, which is no input.
            with open("calls.log", "a") as log:
                log.write(token[0])
            subprocess.run(f"cat listed.txt > {out}/copy", shell=True, check=True)

            # Code that is tried out while an export is put together is no input either.
            subprocess.run("mkdir .final.partial; echo 1 > .final.partial/reader.p''y", shell=True)
            runpy.run_path(".final.partial/reader" + ".py".lower())
            shutil.rmtree(".final.partial")

            os.environ["OWN"] = os.getenv("un".upper() + "SET", "") + os.path.expandvars("$PLACE")
            assert os.environ["OWN"]
            return {"size": Path("mentioned.bin").stat().st_size + Path("optional.csv").exists()}
    """
    stage = 'read: {call: steps.read, arguments: {folder: pictures, token: "${oc.env:TOKEN}"}}'
    files = {"listed.txt": "a", "mentioned.bin": "a", "pictures/a/1.png": "a"}
    flow.write(files | {"steps.py": steps, "flow": stage})
    for name in ("TOKEN", "MODE", "PLACE"):
        monkeypatch.setenv(name, "first-secret")
    flow.run()
    monkeypatch.setenv("UNREAD", "1")
    monkeypatch.setenv("PATH", os.environ["PATH"] + os.pathsep)  # Only `subprocess` has read it.
    assert flow.why() == {}
    for file in files:
        with edited_in_secret(file, "b"):
            assert flow.why() == {"read": f"{Path(file).parts[0]} changed"}
    Path("optional.csv").touch()
    assert flow.why() == {"read": "optional.csv is new"}
    Path("optional.csv").unlink()
    for name, reason in {
        "TOKEN": "token changed",
        "MODE": "the variable MODE changed",
        "PLACE": "the variable PLACE changed",
        "UNSET": "the variable UNSET is new",
    }.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, "")
            assert flow.why() == {"read": reason}
    assert not [p for p in Path("runs").rglob("*") if p.is_file() and b"secret" in p.read_bytes()]


def test_what_workers_use_and_optional_files_beside_others(flow, monkeypatch):
    steps = """
        import multiprocessing, os
        from pathlib import Path

        DATA = Path("tables")

        def work(out):
            import late
            assert all(file.read_text() for file in Path("parts").iterdir())
            (out / "value").write_text(late.FACTOR + os.getenv("UNIT", ""))

        def read(out, raw):
            assert list(Path("parts").iterdir())
            assert not ((raw.parent / "fixes.csv").exists() or (DATA / "more.csv").exists())
            worker = multiprocessing.get_context("spawn").Process(target=work, args=[out])
            worker.start()
            worker.join()
    """
    stage = 'read: {call: steps.read, arguments: {raw: "${file:in/raw.txt}"}}'
    files = {"in/raw.txt": "", "tables/old": "", "parts/a": "x\n1\n", "late.py": "FACTOR = '1'"}
    flow.write(files | {"steps.py": steps, "flow": stage})
    with edited_in_secret("late.py", "FACTOR = '0'"):
        py_compile.compile("late.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    flow.run()
    assert (flow["read"] / "value").read_text() == "1"
    flow.write({"in/notes.txt": "", "unused.py": ""})
    assert flow.why() == {}
    for file in ("parts/a", "late.py"):
        with edited_in_secret(file, files[file].replace("1", "2")):
            assert flow.why() == {"read": f"{file} changed"}
    for file in ("in/fixes.csv", "tables/more.csv"):
        Path(file).touch()
        assert flow.why() == {"read": f"{file} is new"}
        Path(file).unlink()
    monkeypatch.setenv("UNIT", "kg")
    assert flow.why() == {"read": "the variable UNIT is new"}


def test_computed_names_that_compiled_code_opens_and_all_variables(
    flow, monkeypatch, tmp_path_factory, has_fanotify
):
    steps = """
        import os, sqlite3, subprocess
        import pyarrow, safetensors

        def read(out, month):
            sqlite3.connect(f"{month}.db").execute("select * from sales")
            pyarrow.memory_map(f"data/linked/{month}.arrow")
            safetensors.safe_open(f"{month}.safetensors", "numpy")
            pyarrow.OSFile(f"data/{month}.cache", "w").write(b"written")
            subprocess.run(f"cat {month}.unrel?ted", shell=True, env=dict(os.environ), check=True)
    """
    weights = "\x02\0\0\0\0\0\0\0{}"
    flow.write({"steps.py": steps, "flow": "read: {call: steps.read, arguments: {month: may}}"})
    flow.write({"data/june.arrow": "a", "may.unrelated": "a", "may.safetensors": weights})
    Path("data/linked").symlink_to(tmp_path_factory.mktemp("elsewhere"))
    flow.write({"data/linked/may.arrow": "a"})
    with closing(sqlite3.connect("may.db", isolation_level=None)) as database:
        database.executescript("pragma journal_mode=wal; create table sales (amount)")
        flow.run()
        flow.write({"data/june.arrow": "b", "data/may.cache": "b", "may.unrelated": "b"})
        monkeypatch.setenv("OLDPWD", "/")
        assert flow.why() == {}
        for file in ("data/linked/may.arrow", "may.safetensors") if has_fanotify else ():
            with edited_in_secret(file, Path(file).read_text()[:-1] + "!"):
                assert flow.why() == {"read": f"{file} changed"}
        with monkeypatch.context() as patch:
            patch.setenv("ANY", "1")
            assert flow.why() == {"read": "it reads all environment variables, and one changed"}
        database.execute("insert into sales values (1)")
        assert flow.why() == {"read": "may.db changed"}


def test_an_edit_while_the_stage_runs_is_not_forgotten_when_it_is_undone(flow):
    steps = """
        import subprocess

        def read(out, raw):
            subprocess.run("echo b > ra''w.txt", shell=True)
            (out / "copy").write_text(raw.read_text())
            subprocess.run("echo a > ra''w.txt", shell=True)
    """
    stage = 'read: {call: steps.read, arguments: {raw: "${file:raw.txt}"}}'
    flow.write({"raw.txt": "a\n", "steps.py": steps, "flow": stage})
    flow.run()
    assert flow.why() == {"read": "raw.txt changed while it ran"}


@pytest.mark.slow
def test_a_stage_that_spoils_its_upstream_fails(chain):
    chain.edit("steps.py", "    return {", "    rows.write_text('spoilt')\n    return {")
    chain.run(code=1)
    assert "must leave the results of other stages as they are" in chain.outcome.err
    assert "first" in chain.why()


@pytest.mark.slow
def test_removal_keeps_what_a_later_workflow_uses_and_the_users_files(chain, cli):
    old, first, second = chain.folder, chain["first"], chain["second"]
    chain.run("--force", "second")
    new = chain.folder
    (new / "second/notes.txt").write_text("mine")
    removal = cli("remove", old, "--yes")
    assert f"It keeps {first}, which {new} uses." in removal.out
    assert not second.exists()
    (new / "second/notes.txt").rename(new / "notes.txt")
    assert chain.why() == {}
    assert cli("remove", old, new, "--yes").code == 0
    left = list(Path("runs").glob("[!.]*/**/*"))
    assert left == [new / "notes.txt"]
