"""A pretrained model in the shape that a run trains: inputs in, logits out."""

import inspect
import math
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from pipeline import Batch, NamedTensors, Schema

# Rows of up to this many tokens are too quick to be worth a pass of their own.
SHORT_ROW = 16
COLUMN_UNITS = 128
MAX_EMBEDDING_WIDTH = 16
CALIBRATION_ROWS = 8192
# This fraction of the mean variance is the floor, so that a constant feature is not blown up.
LEAST_VARIANCE = 1e-4
NORM_EPSILON = 1e-8


class LanguageModel(nn.Module):
    def __init__(self, pretrained: nn.Module, tokens: int) -> None:
        super().__init__()
        self.pretrained, self.tokens = pretrained, tokens

    def forward(self, inputs: NamedTensors) -> Tensor:
        # No mask: the padding lies after the text, where a causal model does not look.
        logits: Tensor = self.pretrained(input_ids=inputs["input_ids"], use_cache=False).logits
        # Some models have spare outputs, which are no token.
        return logits if logits.shape[-1] == self.tokens else logits[..., : self.tokens]


class Classifier(nn.Module):
    """The library's own classifier, with its last layer taken out and `head` in its place."""

    def __init__(
        self,
        pretrained: Any,
        schema: Schema,
        frozen: bool,
        head_rows: list[int] | None,
        pads_left: bool,
    ) -> None:
        """With `head_rows`, the head starts as those rows of the last layer."""
        super().__init__()
        layers = [(n, m) for n, m in pretrained.named_modules() if isinstance(m, nn.Linear)]
        self.last_name, last = layers[-1]
        pretrained.set_submodule(self.last_name, nn.Identity())
        self.last_has_bias = last.bias is not None
        self.reads_types = (
            "token_type_ids" in inspect.signature(pretrained.forward).parameters
            and getattr(pretrained.config, "type_vocab_size", 0) > 1
        )
        self.pretrained, self.frozen, self.task = pretrained, frozen, schema.task
        self.head = Head(last.in_features, schema, frozen, self.last_has_bias)
        self.keeps_head, self.pads_left = head_rows is not None, pads_left
        if head_rows is not None:
            with torch.no_grad():
                self.head.output.weight[:, : last.in_features] = last.weight[head_rows]
                if last.bias is not None:
                    self.head.output.bias.copy_(last.bias[head_rows])

    def embed(self, inputs: Any) -> NamedTensors:
        if isinstance(inputs, Tensor):
            return NamedTensors(embedding=self.pretrained(pixel_values=inputs).logits)
        names = ["input_ids", "attention_mask", *["token_type_ids"] * self.reads_types]
        tokens = NamedTensors({name: inputs[name] for name in names if name in inputs})
        if self.training and tokens["input_ids"].is_cpu and not self._is_sharded():
            embedding = self._embed_by_length(tokens)
        else:
            embedding = self._embed_tokens(tokens)
        columns = {"features": inputs["features"]} if "features" in inputs else {}
        return NamedTensors(embedding=embedding, **columns)

    def _embed_tokens(self, tokens: NamedTensors) -> Tensor:
        embedding: Tensor = self.pretrained(
            **(padded_on_the_left(tokens) if self.pads_left else tokens)
        ).logits
        return embedding

    def _is_sharded(self) -> bool:
        """Under FSDP each pass gathers weights, so every rank must make as many as the others."""
        # This recognises an FSDPModule without importing FSDP, which is slow.
        return any(hasattr(type(layer), "unshard") for layer in self.modules())

    def _embed_by_length(self, tokens: NamedTensors) -> Tensor:
        """Runs short rows apart from long ones, since on a CPU padding costs as much as text."""
        lengths, order = tokens["attention_mask"].sum(1).sort(descending=True, stable=True)
        parts, first = [], 0
        while first < len(order):
            longest = int(lengths[first])
            end = int((lengths > longest // 2).sum()) if longest > SHORT_ROW else len(order)
            parts.append(self._embed_tokens(tokens[order[first:end], :longest]))
            first = end
        return torch.cat(parts)[order.argsort()]

    def forward(self, inputs: Any) -> Tensor:
        outputs: Tensor = self.head(**self._embedded(inputs))
        return outputs

    def _embedded(self, inputs: Any) -> Any:
        return inputs if isinstance(inputs, dict) and "embedding" in inputs else self.embed(inputs)

    def calibrate(self, batches: Iterator[Batch]) -> None:
        """Standardises the frozen features, and starts a new head at the classes' shares."""
        embeddings, targets, weights = [], [], []
        for batch in batches:
            embeddings.append(self._embedded(batch.inputs)["embedding"])
            targets.append(batch.targets.cpu())
            weights.append(torch.ones(batch.rows) if batch.weights is None else batch.weights.cpu())
            if sum(map(len, targets)) >= CALIBRATION_ROWS:
                break
        variance, mean = torch.var_mean(torch.cat(embeddings), 0, correction=0)
        norm, bias = self.head.norm, self.head.output.bias
        norm.get_buffer("running_mean").copy_(mean)
        variance = variance.clamp_min(LEAST_VARIANCE * variance.mean())
        norm.get_buffer("running_var").copy_(variance)
        if self.keeps_head:  # It must give the same answers on the standardised features.
            weight = self.head.output.weight[:, : len(mean)]
            bias.add_(weight @ mean)
            weight.mul_((variance + NORM_EPSILON).sqrt())
        else:
            bias.copy_(_prior_logits(self.task, torch.cat(targets), torch.cat(weights), len(bias)))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.pretrained.train(mode and not self.frozen)
        # A batch's own statistics would subtract the very signal of a batch of one class.
        self.head.norm.eval()
        return self


def padded_on_the_left(tokens: NamedTensors) -> NamedTensors:
    """Rotates each row so that its last token is at the end, whichever side its padding was on."""
    mask = tokens["attention_mask"]
    places = torch.arange(mask.shape[1], device=mask.device)
    lengths = (mask * places).amax(1, keepdim=True) + 1
    sources = places + lengths
    sources = torch.where(sources < mask.shape[1], sources, sources - mask.shape[1])
    # XLNet subtracts its mask from 1.0, which converts to ONNX only if the mask holds floats.
    given = tokens | {"attention_mask": mask.float()}
    return NamedTensors({name: values.gather(1, sources) for name, values in given.items()})


def _prior_logits(task: str | None, targets: Tensor, weights: Tensor, outputs: int) -> Tensor:
    """Each class counts one row more than it has, so that an absent one stays finite."""
    weights = weights.float() / weights.mean().clamp_min(1e-30)
    if task == "classification":
        logits = (targets.bincount(weights, outputs) + 1).log()
        return logits - logits.mean()
    if task == "multilabel":
        return ((weights @ targets.float() + 1) / (len(targets) + 2)).logit()
    return torch.zeros(outputs)


class Head(nn.Module):
    """Linear in the embedding. A table's other columns join it, with one hidden layer."""

    def __init__(self, width: int, schema: Schema, frozen: bool, bias: bool) -> None:
        super().__init__()
        # Frozen features come on any scale; standardised, one rate suits every model.
        norm = nn.BatchNorm1d(width, eps=NORM_EPSILON, momentum=None, affine=False)
        self.norm = norm if frozen else nn.Identity()
        self.embeddings = nn.ModuleList(
            nn.Embedding(size, min(MAX_EMBEDDING_WIDTH, math.isqrt(size)))
            for size in schema.categories
        )
        self.hidden = None
        if columns := schema.input_shape[0] if schema.named_inputs else 0:
            width += columns - len(self.embeddings)
            for table in self.embeddings.parameters():
                width += nn.init.normal_(table, std=0.01).shape[1]
            self.hidden = nn.Linear(width, COLUMN_UNITS)
            width += COLUMN_UNITS
        self.output = nn.Linear(width, schema.outputs, bias=bias or frozen)
        # A zero start keeps a random head's gradients out of the pretrained weights at first.
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)

    def forward(self, embedding: Tensor, features: Tensor | None = None) -> Tensor:
        values = self.norm(embedding)
        if self.hidden is not None and features is not None:
            plain = features.shape[1] - len(self.embeddings)
            codes = features[:, plain:].long()
            vectors = [table(codes[:, column]) for column, table in enumerate(self.embeddings)]
            values = torch.cat([values, features[:, :plain], *vectors], 1)
            values = torch.cat([values, self.hidden(values).relu()], 1)
        outputs: Tensor = self.output(values)
        return outputs
