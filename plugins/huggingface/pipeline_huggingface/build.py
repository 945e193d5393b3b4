"""Loads a pretrained model, or only its architecture, and decides what in it trains."""

import copy
import json
import warnings
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from pipeline import Schema, UserError

from .architectures import (
    FAMILIES,
    LANGUAGE,
    TEXT,
    VERSION_KEY,
    Family,
    make_config,
    max_tokens,
    pools_last_position,
    unsuitable,
)
from .hub import CONFIG_FILE, explained, loading_options, quiet
from .networks import Classifier, LanguageModel

Source = tuple[str, str | None]
CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification")


def build(schema: Schema, source: Source | None, frozen: bool, lora_rank: int | None) -> nn.Module:
    """`source` is the name and revision of the weights, or None if stored ones will follow."""
    family = FAMILIES[schema.form]
    if CONFIG_FILE not in schema.files and source:
        raise UserError("model.init_from: that run did not train model=huggingface.")
    if family is TEXT and not schema.named_inputs:
        raise UserError(
            "model=huggingface reads text, and no column holds free text. "
            "Name one with +data.columns.NAME=text."
        )
    settings = json.loads(schema.file(CONFIG_FILE))
    version = settings.pop(VERSION_KEY, 1)
    config = make_config(settings, family)
    config.use_cache = config.get_text_config().use_cache = False
    head_rows = _head_rows(config, schema) if version > 1 else None
    if family is not LANGUAGE:
        config.id2label = {index: str(index) for index in range(schema.outputs)}
        config.label2id = {label: index for index, label in config.id2label.items()}
    pretrained = _load(config, family, source, frozen, keeps_head=head_rows is not None)
    if family is LANGUAGE:
        _check_language_model(pretrained, schema)
    if family is TEXT and frozen and head_rows is None:
        _add_mean_pooling(pretrained)
    pads_left = version > 1 and pools_last_position(pretrained)
    network = (
        LanguageModel(pretrained, schema.outputs)
        if family is LANGUAGE
        else Classifier(pretrained, schema, frozen, head_rows, pads_left)
    )
    for name, parameter in pretrained.named_parameters():
        if name.endswith("mask_token"):  # Only pretraining uses it, and ranks would wait for it.
            parameter.requires_grad_(False)
    if frozen:
        pretrained.requires_grad_(False)
    elif lora_rank:
        _add_adapters(pretrained, lora_rank, has_head=family is not LANGUAGE)
    return network.train()


def _head_rows(config: Any, schema: Schema) -> list[int] | None:
    """Returns the pretrained head's row for each of the data's labels, if it has the same ones."""
    is_classifier = any(name.endswith(CLASSIFIERS) for name in config.architectures or ())
    if not is_classifier or schema.task not in ("classification", "multilabel"):
        return None
    rows = {str(label).casefold(): int(row) for row, label in config.id2label.items()}
    labels = [str(label).casefold() for label in schema.labels or schema.target_names]
    if len(rows) != len(config.id2label) or sorted(labels) != sorted(rows):
        return None
    return [rows[label] for label in labels]


def _load(
    config: Any, family: Family, source: Source | None, frozen: bool, keeps_head: bool
) -> Any:
    # Layers that the file lacks may stay frozen, so they must not depend on the run's seed.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if source is None:
            with quiet():
                return family.auto_class.from_config(config, dtype=torch.float32)
        with explained(source[0], "weights"):
            model, report = family.auto_class.from_pretrained(
                source[0],
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=False,  # On a GPU it would fetch kernels, which are code, from the hub.
                **loading_options(*source),
            )
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    inside = "" if family is LANGUAGE or keeps_head else f"{model.base_model_prefix}."
    if lost := sorted(n for n in absent if n.startswith(inside) and "pooler" not in n):
        if family is LANGUAGE and len(lost) < len(model.state_dict()) / 2:
            raise unsuitable(config, family)
        raise UserError(
            f"model.pretrained: the weights of '{source[0]}' do not fit its {CONFIG_FILE}: "
            f"{len(lost)} are missing or have another shape, such as {lost[0]}."
        )
    if family is not LANGUAGE and not keeps_head:
        _pass_through(model, absent, frozen)
    return model


@torch.no_grad()
def _pass_through(model: nn.Module, absent: set[str], frozen: bool) -> None:
    """Starts the layers between the body and the head as the identity.

    They are new or, like BERT's pooler, were trained for another purpose.
    """
    # A frozen layer must not lose information in the tanh or the ReLU that follows it.
    gain, shift = (0.3, 0.3) if frozen else (1.0, 0.0)
    for name, layer in model.named_modules():
        is_square = isinstance(layer, nn.Linear) and layer.in_features == layer.out_features
        if is_square and (f"{name}.weight" in absent or name.endswith("pooler.dense")):
            nn.init.eye_(layer.weight).mul_(gain)
            if layer.bias is not None:
                layer.bias.fill_(shift)


@torch.no_grad()
def _add_mean_pooling(model: Any) -> None:
    """Appends a layer that gives each position the mean of all, to a model laid out as BERT is.

    The library's classifiers read only the first token, and frozen, the mean is the better
    feature. As one more layer of the same class, it leaves a model that `from_pretrained` opens.
    """
    try:
        layers = model.base_model.encoder.layer
        layer = copy.deepcopy(layers[-1])
        value, output = layer.attention.self.value, layer.attention.output
        first_norm, last_norm = output.LayerNorm, layer.output.LayerNorm
    except AttributeError:
        return
    # With zero queries and keys, attention is even over the tokens that are not padding.
    for parameter in layer.parameters():
        parameter.zero_()
    nn.init.eye_(value.weight)
    nn.init.eye_(output.dense.weight).mul_(100)  # Outweighs the residual connection.
    first_norm.weight.fill_(1)
    last_norm.weight.fill_(0.3)  # Small enough for the pooler's tanh to be nearly linear.
    layers.append(layer)
    model.config.num_hidden_layers += 1


@torch.no_grad()
def _check_language_model(model: Any, schema: Schema) -> None:
    positions = max_tokens(model)
    if positions and positions < schema.input_shape[0]:
        raise UserError(f"data.context_length: this model takes at most {positions} tokens.")
    # Transformers also offers encoders for this, which would see the token that they predict.
    with quiet():
        logits = model.eval()(input_ids=torch.tensor([[3, 4], [3, 5]])).logits[:, 0]
    if not torch.allclose(logits[0], logits[1], rtol=1e-5, atol=1e-5):
        raise unsuitable(model.config, LANGUAGE)


def _add_adapters(model: Any, rank: int, has_head: bool) -> None:
    """Adds an adapter to each linear layer of the body, or to each convolution if it has none."""
    import peft

    body = set(model.base_model.modules())
    layers = {name: layer for name, layer in model.named_modules() if layer in body}
    names = [name for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D)] or [
        name for name, layer in layers.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1
    ]
    new = set(model.parameters()) - set(model.base_model.parameters()) if has_head else set()
    # peft warns of GPT-2's transposed layers, but handles them.
    with warnings.catch_warnings(action="ignore"):
        settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names)
        peft.inject_adapter_in_model(settings, model)
    for parameter in new:
        parameter.requires_grad_(True)
