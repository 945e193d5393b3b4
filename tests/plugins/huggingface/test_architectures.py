"""Models whose tokens, positions, pooling or head differ from BERT's, against the library alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from tiny_models import SIZES, VOCABULARY, WORDS, write_reviews

import pipeline
from pipeline.components.models.build import build_model, load_data
from pipeline.core.config.compose import Composer
from pipeline.run.parts import build
from pipeline.run.saved.export import export_run
from pipeline.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("pretrained")
TABLE = ["model=huggingface", "model.pretrained=mine", "data=table", "data.path=reviews.csv"]
MOOD = [*TABLE, "data.target=mood", "data.exclude=[reply,stars,score]"]
STORY = ["model=huggingface", "model.pretrained=gpt2", "data=text", "data.path=story.txt"]
TEXT = SIZES | {"vocab_size": len(VOCABULARY), "intermediate_size": 32, "initializer_range": 0.2}


def save(model, tokenizer="bert"):
    write_reviews(40)
    shutil.copytree(tokenizer, "mine")
    model.save_pretrained("mine")
    return model.eval()


def built(*overrides):
    config = Composer().config([*MOOD, *overrides])
    parts = build(config, load_data(config))
    batch = next(parts.data.splits["train"].batches(pipeline.Plan(8)))
    return parts, parts.model.eval(), batch.inputs


def as_version_1(schema):
    settings = json.loads(schema.files["config.json"])
    del settings["pipeline_version"]
    files = schema.files | {"config.json": json.dumps(settings).encode()}
    return schema.model_copy(update={"files": files})


def each_alone(inputs):
    lengths = inputs["attention_mask"].sum(1).tolist()
    assert len(set(lengths)) > 1
    return [inputs[row : row + 1, :length] for row, length in enumerate(lengths)]


@pytest.mark.parametrize("template", ["[CLS] $A", "[CLS] $A [SEP]"])
def test_a_language_models_rows_begin_as_its_prompts_do(template):
    tokenizer = tokenizers.Tokenizer.from_file("gpt2/tokenizer.json")
    special = [("[CLS]", 2), ("[SEP]", 3)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template, None, special)
    tokenizer.save("gpt2/tokenizer.json")
    Path("story.txt").write_text(" ".join(WORDS * 20))
    ids = [VOCABULARY[word] for word in WORDS * 20]
    config = Composer().config([*STORY, "data.context_length=8"])
    data = load_data(config)
    for split in (data.splits["train"], config.data.load_split("story.txt", data.schema)):
        (batch,) = split.batches(pipeline.Plan(100))
        assert batch.inputs["input_ids"][:2].tolist() == [[2, *ids[:7]], [2, *ids[8:15]]]
        assert batch.targets.flatten().tolist() == ids[: batch.targets.numel()]
    prompts = tokenizers.Tokenizer.from_buffer(data.schema.files["tokenizer.json"])
    assert prompts.encode("good bad").ids == [2, *ids[:2]]

    stored = config.model_copy(update={"lineage": config.lineage._replace(split_version=1)})
    batch = next(load_data(stored).splits["train"].batches(pipeline.Plan(2)))
    assert batch.inputs["input_ids"].tolist() == [ids[:8], ids[8:16]]


def test_robertas_texts_are_cut_to_the_positions_that_it_has():
    config = transformers.RobertaConfig(**TEXT, max_position_embeddings=12, pad_token_id=1)
    save(transformers.RobertaModel(config))
    transformers.AutoTokenizer.from_pretrained("bert", pad_token="[UNK]").save_pretrained("mine")
    _, model, inputs = built()
    assert inputs["input_ids"].shape[1] == 10
    assert model(inputs).shape == (8, 2)


def test_xlnet_pools_each_rows_last_token_in_training_and_in_its_exports():
    sizes = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 32, "initializer_range": 0.2}
    save(transformers.XLNetModel(transformers.XLNetConfig(vocab_size=len(VOCABULARY), **sizes)))
    plain = transformers.AutoTokenizer.from_pretrained(
        "bert", model_input_names=["input_ids", "attention_mask"]
    )
    plain.save_pretrained("mine")
    parts, model, inputs = built()
    wanted = torch.cat([model.pretrained(**row).logits for row in each_alone(inputs)])
    for grouped_by_length in (False, True):
        model.training = grouped_by_length
        torch.testing.assert_close(model.embed(inputs)["embedding"], wanted)
    assert not build_model(parts.config, as_version_1(parts.data.schema)).pads_left

    run = pipeline.train([*MOOD, "trainer.max_steps=3", "optimizer.lr=0.01", "exporter=[]"])
    export_run(RunFolder(run.path), ["exporter=[onnx,huggingface]"])
    texts, exports = ["good film", "bad the film was very long"], run.exports["final"]
    ours = run.predict({"review": texts}).filter(like="probability_").to_numpy()
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(exports["huggingface"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(exports["huggingface"])
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    np.testing.assert_allclose(ours, stock(**tokens).logits.detach().softmax(1), atol=1e-5)
    feeds = {name: values.numpy() for name, values in tokens.items()}
    _, found, _ = onnxruntime.InferenceSession(exports["onnx"]).run(None, feeds)
    np.testing.assert_allclose(ours, found, atol=1e-5)


def test_the_pad_token_reaches_a_nested_text_config():
    text = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": None}
    vision = SIZES | {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=1
    )
    save(transformers.Gemma3ForSequenceClassification(config), "gpt2")
    _, model, inputs = built()
    assert model.pretrained.config.text_config.pad_token_id == VOCABULARY["[SEP]"]
    wanted = torch.cat([model.pretrained(**row).logits for row in each_alone(inputs)])
    torch.testing.assert_close(model.embed(inputs)["embedding"], wanted)


@pytest.mark.parametrize("tune", ["all", "head", "lora"])
def test_a_head_with_the_datas_labels_is_kept_in_their_order(tune):
    config = transformers.BertConfig(**TEXT, id2label={0: "SAD", 1: "GLAD"})
    stock = save(transformers.BertForSequenceClassification(config))
    torch.nn.init.normal_(stock.classifier.bias)
    stock.save_pretrained("mine")
    parts, model, _ = built(f"model.tune={tune}")
    assert parts.data.schema.labels == ("glad", "sad")
    inputs = next(load_data(parts.config).splits["train"].batches(pipeline.Plan(8))).inputs
    torch.testing.assert_close(model(inputs), stock(**inputs).logits.flip(1), atol=1e-4, rtol=0)
    build_model(parts.config, parts.data.schema, warm_start=False).load_state_dict(
        model.state_dict()
    )

    others = parts.data.schema.model_copy(update={"labels": ("glad", "bored")})
    for schema in (others, as_version_1(parts.data.schema)):
        assert not build_model(parts.config, schema).head.output.weight.any()
