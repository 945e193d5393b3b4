"""A pretrained model's tokenizer or image settings, and the files that rebuild it offline."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.processors import TemplateProcessing

# In earlier versions, the name at the top of the package asks for torchvision, and this does not.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from pipeline import ImagePreprocessing, ModelPreprocessing, UserError

from .architectures import (
    FAMILIES,
    IMAGES,
    LANGUAGE,
    VERSION,
    VERSION_KEY,
    make_config,
    max_tokens,
    pools_last_position,
)
from .hub import CONFIG_FILE, explained, loading_options, read_config

USUAL_MAX_LENGTH = 512
TOKENIZER_FILE = "tokenizer.json"
# ConvNeXt's processor crops only below this size.
CONVNEXT_CROP_LIMIT = 384


def read_preprocessing(
    name: str, revision: str | None, form: str, max_length: int | None
) -> ModelPreprocessing:
    settings, family = read_config(name, revision), FAMILIES[form]
    config, options = make_config(settings, family), loading_options(name, revision)
    if family is IMAGES:
        with explained(name, "image preprocessing"):
            processor = AutoImageProcessor.from_pretrained(name, backend="pil", **options)
        files = _files(processor, settings)
        return ModelPreprocessing(image=_image_steps(processor), files=files)
    with explained(name, "tokenizer"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, config=config, **options)
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"model.pretrained: '{name}' has no tokenizer that `tokenizers` can run.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    vocabulary = getattr(config.get_text_config(), "vocab_size", len(tokenizer))
    if (tokenizer.pad_token_id or 0) >= vocabulary:
        raise UserError(
            f"model.pretrained: the tokenizer of '{name}' has {len(tokenizer):,} tokens, and its "
            f"model {vocabulary:,}. Call resize_token_embeddings before saving the model."
        )
    if family is LANGUAGE:
        _leave_prompts_open(tokenizer)
    else:
        _separate_pairs(tokenizer)
    settings = _with_pad_token(settings, config, tokenizer.pad_token_id)
    with explained(name, "architecture"), torch.device("meta"):
        model = family.auto_class.from_config(make_config(settings, family))
    tokenizer.model_max_length = length = _max_length(tokenizer, model, max_length)
    tokenizer.padding_side = "left" if pools_last_position(model) else "right"
    # A language model goes on from the end of its text, so it loses the start.
    tokenizer.truncation_side = "left" if family is LANGUAGE else "right"
    files = _files(tokenizer, settings)
    del files[TOKENIZER_FILE]
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(length, direction=tokenizer.truncation_side)
    backend.enable_padding(
        direction=tokenizer.padding_side,
        pad_id=tokenizer.pad_token_id,
        pad_token=tokenizer.pad_token,
    )
    return ModelPreprocessing(tokenizer=backend.to_str().encode(), files=files)


def _with_pad_token(settings: dict[str, Any], config: Any, pad_id: int) -> dict[str, Any]:
    """A decoder finds a row's end by this token, and may look for it in a nested text config."""
    pad = {"pad_token_id": pad_id}
    nested = [key for key, value in vars(config).items() if value is config.get_text_config()]
    return settings | pad | {key: (settings.get(key) or {}) | pad for key in nested}


def _leave_prompts_open(tokenizer: Any) -> None:
    """Drops an end token that the tokenizer appends, since the model goes on from the text."""
    backend = tokenizer.backend_tokenizer
    sample = backend.encode("a")
    if 0 in sample.sequence_ids and sample.sequence_ids[-1] is None:
        count = sample.sequence_ids.index(0)
        start = {"id": "start", "ids": sample.ids[:count], "tokens": sample.tokens[:count]}
        backend.post_processor = TemplateProcessing(single="start $A", special_tokens=[start])


def _separate_pairs(tokenizer: Any) -> None:
    """A decoder's tokenizer runs two texts together, so that nothing shows where one ends."""
    backend = tokenizer.backend_tokenizer
    if not backend.num_special_tokens_to_add(True) and tokenizer.eos_token:
        end = tokenizer.eos_token
        backend.post_processor = TemplateProcessing(
            single="$A", pair=["$A", end, "$B"], special_tokens=[(end, tokenizer.eos_token_id)]
        )


def _max_length(tokenizer: Any, model: Any, asked: int | None) -> int:
    limit: int = min(tokenizer.model_max_length, max_tokens(model) or 2**31)
    if asked and asked > limit:
        raise UserError(f"model.max_length: this model takes at most {limit} tokens.")
    return asked or min(limit, USUAL_MAX_LENGTH)


def _files(processor: Any, settings: dict[str, Any]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    return files | {CONFIG_FILE: json.dumps(settings | {VERSION_KEY: VERSION}, indent=2).encode()}


def _image_steps(processor: Any) -> ImagePreprocessing:
    size = dict(processor.size or {})
    resize: Any = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    fraction = getattr(processor, "crop_pct", None)
    if fraction:
        is_cropped = isinstance(resize, int) and resize < CONVNEXT_CROP_LIMIT
        resize = int(resize / fraction) if is_cropped else (resize, resize)
    probe = Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 417, 3), np.uint8))
    wanted = processor(probe, return_tensors="np")["pixel_values"][0]
    unit = processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, scale = (tuple((np.broadcast_to(v, 3) / unit).tolist()) for v in (mean, std))
    steps = ImagePreprocessing(resize, wanted.shape[-2:], int(processor.resample), mean, scale)
    if not _agrees(steps, probe, wanted):
        raise UserError(
            f"model.pretrained: its {type(processor).__name__} does more than resize, crop and "
            f"scale. Choose another model, such as {IMAGES.example}."
        )
    return steps


def _agrees(steps: ImagePreprocessing, probe: Image.Image, wanted: Any) -> bool:
    """Checks our preprocessing against the model's own, since processors differ in small ways."""
    try:
        pixels = np.asarray(steps.resize_and_crop(probe))
    except (TypeError, ValueError):  # Its size is given in another way.
        return False
    ours = ((pixels - steps.mean) / steps.scale).transpose(2, 0, 1)
    return ours.shape == wanted.shape and np.allclose(ours, wanted, atol=1e-4)
