"""Which class of transformers serves each form of data, and what its models take."""

from typing import Any, NamedTuple

import transformers

from pipeline import UserError


class Family(NamedTuple):
    auto_class: Any
    configs: Any
    """The config classes that `auto_class` takes."""
    purpose: str
    example: str


TEXT = Family(
    transformers.AutoModelForSequenceClassification,
    transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "text in a table",
    "sentence-transformers/all-MiniLM-L6-v2",
)
IMAGES = Family(
    transformers.AutoModelForImageClassification,
    transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    "images",
    "facebook/dinov2-small",
)
LANGUAGE = Family(
    transformers.AutoModelForCausalLM,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "predicting the next token",
    "distilbert/distilgpt2",
)
FAMILIES = {"table": TEXT, "image": IMAGES, "text": LANGUAGE, "prompt": LANGUAGE}
VERSION_KEY, VERSION = "pipeline_version", 2
"""This is noted in a run's config.json. A run without it began under version 1, which always made
a new head and padded on the right, and it goes on that way."""


def make_config(settings: dict[str, Any], family: Family) -> Any:
    kind = str(settings.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING:
        reason = "needs code of its own" if "auto_map" in settings else "is unknown to transformers"
        raise UserError(
            f"model.pretrained: the architecture '{kind}' {reason}, and no remote code is run. "
            "Upgrade transformers, or choose another model."
        )
    config = transformers.CONFIG_MAPPING[kind].from_dict(dict(settings))
    if type(config) not in family.configs:
        raise unsuitable(config, family)
    return config


def max_tokens(model: Any) -> int | None:
    """Returns how many tokens the model has positions for, or None if it has no limit."""
    positions: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    for name, layer in model.named_modules():
        padding = getattr(layer, "padding_idx", None)
        # RoBERTa and its kin number the positions from just after the padding's index.
        if name.endswith(".position_embeddings") and padding is not None:
            return positions - int(padding) - 1
    return positions if positions > 0 else None


def pools_last_position(model: Any) -> bool:
    """Returns whether the classifier reads a row's last position, even if that is padding."""
    return getattr(getattr(model, "sequence_summary", None), "summary_type", None) == "last"


def unsuitable(config: Any, family: Family) -> UserError:
    return UserError(
        f"model.pretrained: a {config.model_type} model does not suit {family.purpose}. "
        f"Choose one that does, such as {family.example}."
    )
