"""Which class of transformers serves each form of data."""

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


def unsuitable(config: Any, family: Family) -> UserError:
    return UserError(
        f"model.pretrained: a {config.model_type} model does not suit {family.purpose}. "
        f"Choose one that does, such as {family.example}."
    )
