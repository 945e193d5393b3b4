"""Pretrained models as `save_pretrained` leaves them, tiny and with random weights."""

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["good", "bad", "the", "film", "was", "very", "a", "bit", "long", "and", "music", "plot"]
VOCABULARY = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def _tokenizer(is_encoder):
    backend = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if not is_encoder:
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="[SEP]")
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", model_input_names=names
    )


def save_models(folder):
    torch.manual_seed(0)
    text = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 48}
    bert = transformers.BertConfig(**text, **SIZES, intermediate_size=32, initializer_range=0.2)
    gpt2 = transformers.GPT2Config(**text, **SIZES, bos_token_id=3, eos_token_id=3)
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    parts = {
        "bert": (transformers.BertForMaskedLM(bert), _tokenizer(True)),
        "gpt2": (transformers.GPT2LMHeadModel(gpt2), _tokenizer(False)),
        "resnet": (
            transformers.ResNetModel(resnet),
            transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}),
        ),
    }
    for name, (model, processor) in parts.items():
        model.save_pretrained(folder / name)
        processor.save_pretrained(folder / name)


def sentences(count, seed=0, most_words=30):
    random = np.random.default_rng(seed)
    return [
        " ".join(random.choice(WORDS[2:], random.integers(4, most_words))) for _ in range(count)
    ]


def write_reviews(rows=120):
    """The first word gives the mood. The score needs both that word and the `stars` column."""
    random = np.random.default_rng(0)
    is_good, stars = np.arange(rows) % 2 == 0, random.normal(size=rows).round(2)
    table = pd.DataFrame(
        {
            "review": np.where(is_good, "good ", "bad ") + np.array(sentences(rows), object),
            "reply": sentences(rows, 1, 10),
            "stars": stars,
            "mood": np.where(is_good, "glad", "sad"),
            "score": 100 + 10 * is_good + 10 * stars,
        }
    )
    table.to_csv("reviews.csv", index=False)
    return table


def write_images(folder, count=12):
    random = np.random.default_rng(0)
    for index in range(count):
        label, channel = [("red", 0), ("blue", 2)][index % 2]
        pixels = random.integers(0, 128, (*random.integers(20, 40, 2), 3), np.uint8)
        pixels[..., channel] += 127
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / label / f"{index}.jpg")
    return sorted(folder.glob("*/*.jpg"))
