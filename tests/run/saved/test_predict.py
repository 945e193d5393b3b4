import csv
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from scipy.special import softmax
from stored_runs import StoredRun, array_run, table_run

import pipeline
from pipeline import UserError
from pipeline.components.data.table.encode import encode
from pipeline.run.saved import predict as predicting
from pipeline.run.saved.output import as_spreadsheet_text


def assert_answers(frame, logits, labels):
    assert list(frame) == ["prediction", *(f"probability_{label}" for label in labels)]
    assert frame["prediction"].tolist() == [labels[index] for index in logits.argmax(1)]
    np.testing.assert_allclose(frame.iloc[:, 1:], softmax(logits, 1), atol=1e-5)


def table_logits(run, rows):
    return run.model(torch.from_numpy(encode(run.schema, pa.table(rows)))).detach().numpy()


def test_a_table_in_any_container_gives_the_same_answers(project, monkeypatch):
    monkeypatch.setattr(predicting, "CHUNK_VALUES", 10_000)
    stored, rows = table_run()
    logits, run = table_logits(stored, rows), pipeline.load("latest")
    for given in [
        rows,
        rows.iloc[:, ::-1].assign(extra=object()),
        rows.astype(object).fillna("?"),
        rows.convert_dtypes(),
        rows.to_dict("records"),
        iter(rows.to_dict("records")),
        rows.to_dict("list"),
        pa.table(rows),
        "data.csv",
        Path("data.csv"),
    ]:
        assert_answers(run.predict(given), logits, stored.schema.labels)
    for one in (rows.iloc[0], rows.iloc[0].to_dict()):
        assert_answers(run.predict(one), logits[:1], stored.schema.labels)
    assert run.predict(rows[5:9]).index.tolist() == [5, 6, 7, 8]
    assert run.predict(rows[:0]).shape == run.predict([]).shape == (0, 4)
    with pytest.raises(UserError, match=r"'colour' is missing.*Did you mean 'color'"):
        run.predict(rows.rename(columns={"colour": "color"}))
    with pytest.raises(UserError, match="named columns"):
        run.predict(rows.to_numpy())


def test_the_command_streams_from_a_moved_run_in_each_format(cli, monkeypatch):
    monkeypatch.setattr(predicting, "CHUNK_VALUES", 25_000)  # This makes several chunks.
    stored, rows = table_run(labels=('say "a, b"', "zwölf", "two\nlines"))
    shutil.move(stored.path, "moved")
    Path("data.csv").unlink()
    rows = pd.concat([rows] * 4, ignore_index=True)
    rows.to_csv("new.csv", index=False)
    unseen = "warning: column 'shop': 136 rows with a category that training did not have.\n"
    for name, read in {
        "out.csv": pd.read_csv,
        "new/out.TSV": lambda path: pd.read_csv(path, sep="\t"),
        "out.parquet": pd.read_parquet,
        "out.jsonl": lambda path: pd.read_json(path, lines=True),
    }.items():
        outcome = cli("predict", "moved", "new.csv", "-o", name)
        assert (outcome.out, outcome.err) == (f"Wrote 1,200 predictions to {name}\n", unseen)
        assert_answers(read(name), table_logits(stored, rows), stored.schema.labels)


def test_bad_input_late_in_a_file_leaves_the_old_output(cli):
    _, rows = table_run()
    rows = pd.concat([rows] * 130, ignore_index=True).astype({"age": object})
    rows.loc[38_000, "age"] = "old"
    rows.to_csv("new.csv", index=False)
    Path("out.csv").write_text("earlier")
    outcome = cli("predict", "latest", "new.csv", "-o", "out.csv")
    assert outcome.code == 2
    assert "'age' holds 'old'" in outcome.err
    assert [path.read_text() for path in Path().glob("*out.csv*")] == ["earlier"]


def test_outputs_that_cannot_be_written_are_refused(cli):
    table_run()
    before = Path("data.csv").read_bytes()
    Path("link.csv").symlink_to("data.csv")
    Path("folder.csv").mkdir()
    for output, problem in {
        "./data.csv": "is the input",
        "link.csv": "is the input",
        "out.xlsx": ".csv, .tsv, .parquet, .jsonl",
        "folder.csv": "is a folder",
        "data.csv/out.csv": "cannot write",
    }.items():
        outcome = cli("predict", "latest", "data.csv", "-o", output)
        assert (outcome.code, problem in outcome.err) == (2, True), outcome.err
    assert Path("data.csv").read_bytes() == before


def test_only_formulas_are_guarded():
    for text in ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =1", "\tx", "--", "-inf"]:
        assert as_spreadsheet_text(text) == f"'{text}"
    for text in ["-", "+", "-1", "+2.5", "-1e-3", "-0,5", "a=b", ">50K", "<=50K", ""]:
        assert as_spreadsheet_text(text) == text


@pytest.mark.parametrize(
    ("labels", "cells"),
    [
        (("=1+1", "-"), {"'=1+1", "-"}),
        ((-1.0, 0.5), {"-1.0", "0.5"}),
        ((True, False), {"True", "False"}),
    ],
)
def test_labels_in_csv_are_spelled_as_in_the_header(cli, labels, cells):
    array_run(np.resize(labels, 80), "model=linear", "data.task=classification")
    assert cli("predict", "latest", "data.npz", "-o", "out.csv").code == 0
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert {row[0] for row in rows} == cells
    assert set(header[1:]) == {f"probability_{label}" for label in labels}


def test_arrays_and_their_files(project, monkeypatch):
    monkeypatch.setattr(predicting, "CHUNK_VALUES", 1000)
    y = np.random.default_rng(0).normal(1000, 30, (50, 2))
    stored, x = array_run(y, shape=(1, 2, 3))
    expected = stored.outputs(x) * np.array(stored.schema.target_scale) + stored.schema.target_mean
    np.save("rows.npy", x.astype(">f8"))
    np.save("columns.npy", np.asfortranarray(x))
    np.savez_compressed("packed.npz", anything=x)
    run, flat = pipeline.load(stored.path), x.reshape(50, 6)
    files = ["rows.npy", "columns.npy", "packed.npz", "data.npz"]
    for given in [x, x[:, 0], x.tolist(), torch.tensor(x), flat, pd.DataFrame(flat), *files]:
        answers = run.predict(given)
        assert list(answers) == ["prediction_0", "prediction_1"]
        np.testing.assert_allclose(answers, expected, atol=1e-3)
    np.testing.assert_allclose(run.predict(x[0]), expected[:1], atol=1e-3)

    x[40, 0, 0, 0] = np.nan
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("rows.npy").read_bytes()[:-9])
    Path("rows.csv").touch()
    for given, problem in [
        (x, "Row 40 has NaN"),
        (np.zeros((4, 3, 2)), r"shape \[3, 2\], but the model takes \[1, 2, 3\]"),
        (["a"], "takes float32 numbers"),
        ("objects.npy", "Cannot read"),
        ("cut.npy", "Cannot read"),
        ("rows.csv", "takes arrays"),
        ("absent.npy", "no file"),
    ]:
        with pytest.raises(UserError, match=problem):
            run.predict(given)


def test_images_come_with_their_file_names(cli):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), np.uint8)
    files = [f"=photos/{'ab'[number // 12]}/{number:02}.png" for number in range(24)]
    for file, image in zip(files, pixels, strict=True):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    stored = StoredRun("data=images", "data.path='=photos'", "data.size=8", "model=linear")
    logits = stored.outputs(pixels.transpose(0, 3, 1, 2))
    assert cli("predict", "latest", "=photos", "-o", "out.csv").code == 0
    written = pd.read_csv("out.csv")
    assert written.pop("file").tolist() == [f"'{file}" for file in files]
    assert_answers(written, logits, "ab")
    answers = pipeline.load("latest").predict(files[::-1])
    assert_answers(answers.drop(columns="file"), logits[::-1], "ab")


def test_each_line_of_text_gets_its_next_byte(project):
    stored = StoredRun("data=text", "data.context_length=8")
    texts = ["a", "longer than the context", "é"]
    Path("lines.txt").write_bytes("\r\n".join(texts).encode("utf-8-sig"))
    with torch.no_grad():
        last = [stored.model(torch.tensor([list(text.encode()[-8:])]))[0, -1] for text in texts]
    expected = torch.stack(last).softmax(1).max(1)
    for given in (texts, "lines.txt"):
        answers = pipeline.load("latest").predict(given)
        assert answers["prediction"].tolist() == expected.indices.tolist()
        np.testing.assert_allclose(answers["probability"], expected.values, atol=1e-6)
    with pytest.raises(UserError, match="tokens from 0 to 255"):
        pipeline.load("latest").predict(np.full((1, 8), 256))


def test_a_terminal_gets_a_progress_bar(cli, monkeypatch):
    from pipeline.core.console import terminal

    table_run()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    terminal.cache_clear()
    outcome = cli("predict", "latest", "data.csv", "-o", "out.csv")
    terminal.cache_clear()
    assert "300 rows" in outcome.out
