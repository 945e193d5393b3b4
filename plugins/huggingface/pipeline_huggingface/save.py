"""Saves the trained model as the library's own class, so that opening it needs none of our code."""

import copy
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from pipeline import ExportContext, Schema, UserError

from .architectures import FAMILIES
from .hub import CONFIG_FILE, quiet
from .networks import Classifier, Head

PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


def require_stock_form(model: nn.Module, schema: Schema) -> None:
    if schema.preprocessing.get("bits") == 16:
        raise UserError(
            "exporter=huggingface: its image processor reads 8 bits, and this run takes 16. "
            "Choose exporter=onnx or exporter=mlflow."
        )
    if not isinstance(model, Classifier):
        return
    if not model.last_has_bias and (model.frozen or torch.tensor(schema.target_mean).any()):
        raise UserError(
            f"exporter=huggingface: the last layer of a {model.pretrained.config.model_type} model "
            "has no bias, which model.tune=head and amounts need. Choose exporter=onnx."
        )
    if model.head.hidden is not None:
        raise UserError(
            "exporter=huggingface: no class of transformers reads columns beside the text. "
            "Leave those out with data.exclude, or choose exporter=onnx or exporter=mlflow."
        )


@torch.no_grad()
def write(context: ExportContext) -> Path:
    model: Any = context.model
    require_stock_form(model, context.schema)
    schema, folder = context.schema, context.path / "huggingface"
    stock = _merge_adapters(copy.deepcopy(model.pretrained))
    if isinstance(model, Classifier):
        last = _as_one_layer(model.head, schema)
        if not model.last_has_bias:
            last.register_parameter("bias", None)
        stock.set_submodule(model.last_name, last)
        names = schema.labels or schema.target_names or _sole_target(context)
        stock.config.id2label = dict(enumerate(map(str, names)))
        stock.config.label2id = {name: index for index, name in stock.config.id2label.items()}
        stock.config.problem_type = PROBLEM_TYPES.get(str(schema.task))
    else:
        stock.config.use_cache = stock.generation_config.use_cache = True
    with quiet():
        stock.save_pretrained(folder)
    for name, content in schema.files.items():
        if name != CONFIG_FILE:
            (folder / name).write_bytes(content)
    if _raw_text_columns(schema):
        _keep_whole_tokenizer(folder)
    return folder


def _raw_text_columns(schema: Schema) -> list[str]:
    """Returns a table's text columns, if its tokenizer cleans their cells, as version 2 does."""
    if schema.form != "table" or schema.preprocessing["notation"].get("version", 1) == 1:
        return []
    return [c["name"] for c in schema.preprocessing["columns"] if c["kind"] == "text"]


def _keep_whole_tokenizer(folder: Path) -> None:
    """Names the general class, since a model's own class would drop the steps that clean a cell."""
    with quiet():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["model_input_names"] = tokenizer.model_input_names
    path.write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _sole_target(context: ExportContext) -> Sequence[object]:
    """A schema names its targets only if it has several."""
    names, outputs = getattr(context.config.data, "targets", ()), context.schema.outputs
    return names if len(names) == outputs else range(outputs)


def reload(folder: Path, schema: Schema) -> Callable[[Any, Any], Any]:
    with quiet():
        model = FAMILIES[schema.form].auto_class.from_pretrained(folder, local_files_only=True)
    mean, scale = (torch.tensor(v).double() for v in (schema.target_mean, schema.target_scale))
    unread = () if getattr(model.config, "type_vocab_size", 0) > 1 else ("token_type_ids",)
    names, tokenizer = _raw_text_columns(schema), None
    if names:
        with quiet():
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True)

    def outputs(rows: Any, inputs: Any) -> Any:
        if tokenizer is not None and len(names) <= 2:  # The library takes one text, or a pair.
            _check_tokens(tokenizer, [rows[name].to_pylist() for name in names], inputs)
        if isinstance(inputs, torch.Tensor):
            inputs = {"pixel_values": inputs}
        elif schema.form == "prompt":
            return model(input_ids=inputs["input_ids"]).logits[..., : schema.outputs]
        logits = model(**{name: v for name, v in inputs.items() if name not in unread}).logits
        return (logits - mean) / scale

    return outputs


def _check_tokens(tokenizer: Any, columns: list[list[Any]], inputs: Any) -> None:
    """Raises UserError unless the saved tokenizer turns the raw cells into the run's own tokens."""
    if not all(isinstance(cell, str | None) for cells in columns for cell in cells):
        return
    texts = [[cell or "" for cell in cells] for cells in columns]
    for row, ids in enumerate(tokenizer(*texts, truncation=True)["input_ids"]):
        expected = inputs["input_ids"][row][inputs["attention_mask"][row] == 1].tolist()
        if (ids or [tokenizer.pad_token_id]) != expected:
            raise UserError(f"its tokenizer and training differ on {texts[0][row][:60]!r}.")


def _merge_adapters(model: Any) -> Any:
    if not hasattr(model, "peft_config"):
        return model
    from peft.tuners.lora import LoraLayer

    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    del model.peft_config
    return model


def _as_one_layer(head: Head, schema: Schema) -> nn.Linear:
    """Folds the features' standardising and the target's units into the head's linear layer."""
    weight = head.output.weight.double()
    bias: torch.Tensor = (
        torch.zeros(schema.outputs) if head.output.bias is None else head.output.bias
    )
    norm = head.norm
    if isinstance(norm, nn.BatchNorm1d):
        assert norm.running_mean is not None
        assert norm.running_var is not None
        weight = weight / (norm.running_var.double() + norm.eps).sqrt()
        bias = bias - weight @ norm.running_mean.double()
    mean, scale = (weight.new_tensor(v) for v in (schema.target_mean, schema.target_scale))
    layer = nn.Linear(weight.shape[1], schema.outputs, device="meta")
    layer.weight = nn.Parameter((weight * scale[:, None]).float())
    layer.bias = nn.Parameter((bias * scale + mean).float())
    return layer
