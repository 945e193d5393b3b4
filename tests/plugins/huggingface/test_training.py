"""Whole runs on tiny models, held against transformers, ONNX Runtime and MLflow used alone."""

import json
import shutil
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from sklearn.preprocessing import StandardScaler
from tiny_models import VOCABULARY, WORDS, sentences, write_images, write_reviews
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import pipeline
from pipeline.components.models.build import load_data
from pipeline.core.config.compose import Composer
from pipeline.run.parts import build
from pipeline.run.saved.export import export_run
from pipeline.store.checkpoints import read_checkpoint
from pipeline.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("pretrained")
BERT = ["model=huggingface", "model.pretrained=bert", "data=table", "data.path=reviews.csv"]
MOOD = [*BERT, "data.target=mood", "data.exclude=[reply,stars,score]"]
SCORE = [*BERT, "data.target=score", "data.exclude=[reply,stars,mood]"]
DECODER = ["model.pretrained=gpt2", "exporter=[huggingface]"]
GPT2 = ["model=huggingface", "model.pretrained=gpt2", "data=text", "data.path=story.txt"]


def chances(frame):
    return frame.filter(like="probability_").to_numpy()


def test_text_in_a_table_trains_and_every_export_takes_it():
    write_reviews()
    fast = ["optimizer.lr=0.01", "trainer.max_epochs=8"]
    run = pipeline.train([*MOOD, *fast, "exporter=[]"])
    assert run.metrics["test"]["accuracy"] == 1
    shutil.rmtree("bert")
    export_run(RunFolder(run.path), ["exporter=[onnx,mlflow,huggingface]"])
    # One is longer than any row that the exports were traced with.
    texts = ["good film", "", "bad " + "long " * 43, "NA", " ?\u00a0", "\x1fgood NA"]
    rows, exports = pd.DataFrame({"review": texts}), run.exports["final"]
    ours = pipeline.load(run.path).predict(rows)

    stock = transformers.AutoModelForSequenceClassification.from_pretrained(exports["huggingface"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(exports["huggingface"])
    logits = stock(**tokenizer(texts, padding=True, return_tensors="pt")).logits.detach()
    assert stock.config.id2label == {0: "glad", 1: "sad"}
    np.testing.assert_allclose(chances(ours), logits.softmax(1), atol=1e-5)

    served = mlflow.pyfunc.load_model(str(exports["mlflow"])).predict(rows)
    pd.testing.assert_frame_equal(served, ours, atol=1e-5)

    beside = tokenizers.Tokenizer.from_file(str(exports["onnx"].with_name("tokenizer.json")))
    tokens = beside.encode_batch(texts)
    feeds = {
        "input_ids": [row.ids for row in tokens],
        "attention_mask": [row.attention_mask for row in tokens],
    }
    labels, found, _ = onnxruntime.InferenceSession(exports["onnx"]).run(None, feeds)
    assert labels.tolist() == ours["prediction"].tolist()
    np.testing.assert_allclose(found, chances(ours), atol=1e-5)


def test_a_models_own_tokenizer_class_keeps_the_cleaning_in_the_export():
    write_reviews()
    transformers.BertTokenizer(vocab=VOCABULARY).save_pretrained("bert")
    run = pipeline.train([*MOOD, "trainer.max_steps=1", "exporter=[huggingface]"])
    ours = transformers.AutoTokenizer.from_pretrained(run.exports["final"]["huggingface"])
    theirs = transformers.AutoTokenizer.from_pretrained("bert")
    assert ours([" N/A ", "GOOD film?"]) == theirs(["", "GOOD film?"])


def test_two_texts_and_a_number_predict_an_amount(capsys):
    table = write_reviews()
    data = ["data.target=score", "data.exclude=mood", "model.max_length=24"]
    fast = ["optimizer.lr=0.01", "trainer.max_epochs=15"]
    run = pipeline.train([*BERT, *data, *fast, "exporter=[]"])
    export_run(RunFolder(run.path), ["exporter=[torch]"])
    assert run.metrics["test"]["r2"] > 0.9  # The stars alone explain 0.8.
    assert "rows have more than 24 tokens, and are cut" in capsys.readouterr().out
    run.predict(table)
    words = table["review"].str.split().str.len() + table["reply"].str.split().str.len()
    assert f"{(words + 3 > 24).sum()} row(s) had more text" in capsys.readouterr().err


def test_batches_are_padded_to_their_own_rows_and_padding_changes_no_output():
    table = write_reviews()
    config = Composer().config([*MOOD, "data.validation=0", "data.test=0", "objective=train/loss"])
    parts = build(config, load_data(config))
    batches = list(parts.data.splits["train"].batches(pipeline.Plan(8)))
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
    for number, batch in enumerate(batches):
        wanted = tokenizer(table["review"][8 * number :][:8].tolist(), padding=True)
        assert batch.inputs["input_ids"].tolist() == wanted["input_ids"]
        assert batch.inputs["attention_mask"].tolist() == wanted["attention_mask"]
    model, inputs = parts.model, batches[0].inputs
    model.pretrained.eval()  # No dropout, but `embed` still groups the rows by length.
    whole = model.pretrained(**inputs).logits
    torch.testing.assert_close(model.embed(inputs)["embedding"], whole)


@pytest.mark.service
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_whose_rows_differ_in_length_train_as_one_process_does(strategy):
    write_reviews(40)
    layout = json.loads(Path("bert/config.json").read_text())
    layout |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    Path("bert/config.json").write_text(json.dumps(layout))
    settings = [*MOOD, "optimizer=sgd", "optimizer.lr=0.1", "data.batch_size=4", "exporter=[]"]
    settings += ["trainer.max_epochs=1", "trainer.accelerator=cpu"]
    one = pipeline.train(settings)
    two = pipeline.train([*settings, "trainer.devices=2", f"trainer.strategy={strategy}"])
    weights = [load_file(run.path / "model.safetensors") for run in (one, two)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_only_what_trains_is_in_a_checkpoint_and_a_resume_is_exact(cli, tune):
    write_reviews(30)
    settings = [*MOOD, f"model.tune={tune}", "scheduler=constant", "data.batch_size=8"]
    settings += ["objective=train/loss", "exporter=[]"]
    whole = pipeline.train([*settings, "trainer.max_steps=7"])
    part = pipeline.train([*settings, "trainer.max_steps=4"])
    saved = read_checkpoint(RunFolder(part.path))["model"]
    assert all(name.startswith("head.") or "lora_" in name for name in saved)
    assert any("lora_" in name for name in saved) == (tune == "lora")
    assert cli("resume", part.path, "trainer.max_steps=7").code == 0
    weights = [load_file(run.path / "model.safetensors") for run in (whole, part)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    name = "bert.embeddings.word_embeddings.weight"
    assert torch.equal(weights[0][f"pretrained.{name}"], load_file("bert/model.safetensors")[name])

    Path("bert/model.safetensors").write_bytes(Path("gpt2/model.safetensors").read_bytes())
    refused = cli("resume", part.path, "trainer.max_steps=9")
    assert "are not those of model.revision" in refused.err


def test_a_head_reads_the_mean_of_the_tokens_and_opens_with_from_pretrained():
    texts = write_reviews()["review"][:5].tolist()
    run = pipeline.train([*MOOD, "model.tune=head", "exporter=[huggingface]"])
    tokens = transformers.AutoTokenizer.from_pretrained("bert")(
        texts, padding=True, return_tensors="pt"
    )
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(
        run.exports["final"]["huggingface"]
    )
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained("bert")(**tokens).last_hidden_state
        total = (states * tokens["attention_mask"][..., None]).sum(1)
        pooled = stock.bert(**tokens).last_hidden_state[:, 0]
        assert torch.cosine_similarity(pooled, total).min() > 0.999
        wanted = stock(**tokens).logits.softmax(1)
    np.testing.assert_allclose(chances(run.predict({"review": texts})), wanted, atol=1e-4)


def rare_and_sorted_reviews():
    """An eighth are sad, which the first word gives away. They come last."""
    is_sad = np.arange(400) >= 350
    words = np.where(is_sad, "bad ", "good ") + np.array(sentences(400, most_words=8), object)
    table = pd.DataFrame({"review": words, "mood": np.where(is_sad, "sad", "glad")})
    table.assign(sad=is_sad * 1, glad=1 - is_sad).to_csv("reviews.csv", index=False)
    return table, [*BERT, "+data.columns.review=text", "model.tune=head", "exporter=[]"]


@pytest.mark.parametrize(
    "target",
    [
        ["data.target=mood", "data.exclude=[sad,glad]"],
        ["data.target=[sad,glad]", "data.exclude=mood"],
    ],
)
def test_a_head_learns_how_rare_a_class_is(target):
    table, settings = rare_and_sorted_reviews()
    answers = pipeline.train([*settings, *target]).predict(table)
    assert answers["probability_sad"].mean() == pytest.approx(1 / 8, abs=0.02)


def test_a_heads_step_does_not_depend_on_which_rows_share_a_batch():
    _, settings = rare_and_sorted_reviews()
    config = Composer().config([*settings, "data.target=mood", "data.exclude=[sad,glad]"])
    parts = build(config, load_data(config))
    (batch,) = parts.data.splits["train"].batches(pipeline.Plan(400))
    features = batch.inputs["embedding"]
    wanted = torch.tensor(StandardScaler().fit_transform(features.double())).float()
    found = torch.cat([parts.model.train().head.norm(rows) for rows in features.split(7)])
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)


def test_a_decoder_sees_where_the_first_of_two_texts_ends():
    write_reviews()
    pair = [*BERT, "data.target=mood", "data.exclude=[stars,score]", "optimizer.lr=0.01"]
    run = pipeline.train([*pair, *DECODER])
    rows = pd.DataFrame({"review": ["good", "good bad"], "reply": ["bad film", "film"]})
    ours = chances(run.predict(rows))
    assert abs(ours[0] - ours[1]).max() > 1e-4
    folder = run.exports["final"]["huggingface"]
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(list(rows["review"]), list(rows["reply"]), return_tensors="pt")
    np.testing.assert_allclose(ours, stock(**tokens).logits.detach().softmax(1), atol=1e-5)


def test_an_amount_keeps_its_name_and_a_warm_start_names_the_options_that_it_ignores(capsys):
    write_reviews()
    run = pipeline.train([*SCORE, "trainer.max_steps=1", "exporter=[huggingface]"])
    stored = transformers.AutoConfig.from_pretrained(run.exports["final"]["huggingface"])
    assert stored.id2label == {0: "score"}
    load_data(Composer().config([*SCORE, f"model.init_from={run.path}"]))
    assert "does not change" not in capsys.readouterr().err
    load_data(Composer().config([*SCORE, f"model.init_from={run.path}", "model.max_length=4"]))
    assert "model.max_length=4 does not change the preprocessing" in capsys.readouterr().err


UNSTORABLE = """
import torch

# Like T5, it can be traced but not stored. Here that is because of a list of dtypes.
torch.library.define("unstorable::copy", "(Tensor x, ScalarType[] types) -> Tensor")
torch.library.impl("unstorable::copy", "default", lambda x, types: x.clone())

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(torch.ops.unstorable.copy(x.flatten(1), [torch.float32]))
"""


def test_a_program_that_cannot_be_stored_is_refused_before_training(cli):
    Path("unstorable.py").write_text(UNSTORABLE)
    outcome = cli("train", "model=custom", "model._target_=unstorable.Net", "exporter=[torch]")
    assert outcome.code == 2, outcome
    assert "would fail after training: torch.export cannot store" in outcome.err


def test_a_run_with_frozen_groups_resumes(cli):
    write_reviews()
    groups = "optimizer.groups=[{pattern: '*.embeddings', freeze: true}]"
    run = pipeline.train([*MOOD, groups, "trainer.max_steps=1", "exporter=[]"])
    assert cli("resume", run.path, "trainer.max_steps=2").code == 0
    assert run.steps == 2


def test_an_image_backbone_runs_once_a_row_with_its_own_preprocessing(project, monkeypatch):
    files = write_images(project / "photos", 20)
    seen, forward = [], transformers.ResNetModel.forward

    def counted(self, pixel_values, *args, **kwargs):
        seen.append(len(pixel_values))
        return forward(self, pixel_values, *args, **kwargs)

    monkeypatch.setattr(transformers.ResNetModel, "forward", counted)
    model = ["model=huggingface", "model.pretrained=resnet", "model.tune=head"]
    run = pipeline.train([*model, "data=images", "data.path=photos", "exporter=[]"])
    # Each split passes once. After training, three passes record the outputs on the sample rows.
    assert seen == [16, 2, 2, 16, 16, 16]
    assert (run.steps, run.metrics["test"]["accuracy"]) == (30, 1)

    folder = (
        run.path / export_run(RunFolder(run.path), ["exporter=[huggingface]"])["final"].popitem()[1]
    )
    stock = transformers.AutoModelForImageClassification.from_pretrained(folder)
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    logits = stock(**processor([Image.open(file) for file in files], return_tensors="pt")).logits
    np.testing.assert_allclose(chances(run.predict(files)), logits.detach().softmax(1), atol=1e-4)
    assert stock.config.id2label == {0: "blue", 1: "red"}


def test_a_language_model_learns_with_adapters_and_answers_in_text():
    Path("story.txt").write_text(" ".join(WORDS * 60))
    settings = ["model.tune=lora", "data.context_length=12", "optimizer.lr=0.02"]
    run = pipeline.train([*GPT2, *settings, "trainer.max_epochs=5", "exporter=[]"])
    export_run(RunFolder(run.path), ["exporter=[mlflow,huggingface]"])
    perplexity = [value for _, value in run.history["validation/perplexity"]]
    assert perplexity[-1] < perplexity[0]

    exports = run.exports["final"]
    stock = transformers.AutoModelForCausalLM.from_pretrained(exports["huggingface"])
    ids = torch.tensor([VOCABULARY[word] for word in WORDS * 6])[:61]
    logits = stock(ids[:-1].view(5, 12)).logits.flatten(0, 1)
    wanted = torch.nn.functional.cross_entropy(logits, ids[1:]).exp().item()
    assert run.metrics["test"]["perplexity"] == pytest.approx(wanted, rel=1e-4)

    prompts = ["good bad the", *sentences(2)]
    ours = run.predict(prompts)
    for prompt, (token, probability) in zip(prompts, ours.to_numpy(), strict=True):
        last = stock(torch.tensor([[VOCABULARY[w] for w in prompt.split()]])).logits[0, -1]
        assert token == list(VOCABULARY)[last.argmax()]
        assert probability == pytest.approx(last.softmax(0).max().item(), abs=1e-5)
    served = mlflow.pyfunc.load_model(str(exports["mlflow"]))
    pd.testing.assert_frame_equal(served.predict(pd.DataFrame({"text": prompts})), ours, atol=1e-5)


def test_each_way_to_tune_has_its_defaults_and_the_users_settings_prevail():
    def settings(*overrides):
        config = Composer().config([*MOOD, *overrides])
        optimizer = config.optimizer
        return optimizer.lr, len(optimizer.groups), config.trainer.max_epochs, config.scheduler.name

    write_reviews()
    assert settings() == (1e-4, 1, 3, "linear")
    assert settings("model.tune=head") == (3e-3, 1, 30, "linear")
    assert settings("optimizer.lr=1", "trainer.max_steps=5") == (1, 1, None, "linear")
    assert settings("optimizer=adamw", "scheduler=cosine") == (1e-4, 0, 3, "cosine")


def test_a_model_that_does_not_suit_the_data_is_refused_before_a_run_exists(cli, project):
    write_reviews()
    write_images(project / "photos")
    Path("story.txt").write_text(" ".join(WORDS * 60))
    shutil.copytree("bert", "remote")
    code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    Path("remote/config.json").write_text(json.dumps(code))
    shutil.copytree("bert", "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    shutil.copytree("bert", "mixed")
    shutil.copy("gpt2/model.safetensors", "mixed")
    shutil.copytree("gpt2", "padded")
    transformers.AutoTokenizer.from_pretrained("gpt2", pad_token="<pad>").save_pretrained("padded")
    numbers = [*BERT, "data.target=mood", "data.exclude=[review,reply]"]
    for overrides, message in [
        ([*MOOD, "model.pretrained=resnet"], "resnet model does not suit text in a table"),
        ([*BERT[:2], "data=images", "data.path=photos"], "bert model does not suit images"),
        ([*GPT2, "model.pretrained=bert", "data.context_length=8"], "does not suit predicting"),
        (GPT2, "data.context_length: this model takes at most 48"),
        ([*GPT2, "model.tune=head"], "Choose model.tune=lora"),
        (BERT[:2], "cannot read data=digits"),
        (numbers, "no column holds free text"),
        ([*MOOD, "model.pretrained=remote"], "no remote code is run"),
        ([*MOOD, "model.pretrained=bare"], "has no tokenizer"),
        ([*MOOD, "model.pretrained=mixed"], "do not fit its config.json"),
        ([*MOOD, "model.max_length=49"], "at most 48 tokens"),
        ([*BERT, "data.target=mood", "exporter=[huggingface]"], "columns beside the text"),
        ([*MOOD, *DECODER, "model.tune=head"], "has no bias"),
        ([*SCORE, *DECODER], "has no bias"),
        ([*MOOD, "model.pretrained=padded"], "has 17 tokens, and its model 16"),
        (["exporter=[huggingface]"], "needs model=huggingface"),
    ]:
        outcome = cli("train", *overrides)
        assert (outcome.code, message in outcome.err) == (2, True), outcome
    assert not list(project.rglob("result.json"))
