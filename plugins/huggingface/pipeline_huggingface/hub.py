"""Finds a pretrained model, on the hub or in a folder, and explains why it cannot be had."""

import functools
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from logging import ERROR
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from pipeline import UserError

CONFIG_FILE = "config.json"


def find_revision(name: str, revision: str | None) -> str:
    """Returns the commit on the hub, or a digest of a folder's weights."""
    if not Path(name).is_dir():
        return _config_file(name, revision).parent.name
    digest = hashlib.sha256()
    for path in sorted([*Path(name).glob("*.safetensors"), *Path(name).glob("pytorch_model*.bin")]):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    found = digest.hexdigest()[:40]
    if revision not in (None, found):
        raise UserError(
            f"model.pretrained: the weights in '{name}' are not those of model.revision="
            f"{revision}. Put those back, or start a new run with model.revision=null."
        )
    return found


def loading_options(name: str, revision: str | None) -> dict[str, Any]:
    """Returns `from_pretrained` options that fix the commit and forbid remote code."""
    commit = find_revision(name, revision)
    return {"trust_remote_code": False} | ({} if Path(name).is_dir() else {"revision": commit})


def read_config(name: str, revision: str | None) -> dict[str, Any]:
    path = Path(name, CONFIG_FILE) if Path(name).is_dir() else _config_file(name, revision)
    with explained(name, CONFIG_FILE):
        settings = dict(json.loads(path.read_bytes()))
    # These can name kernels on the hub, which are code.
    return {key: value for key, value in settings.items() if "_implementation" not in key}


@functools.cache
def _config_file(name: str, revision: str | None) -> Path:
    """The answer is cached, so that a process keeps to one commit of a branch."""
    try:
        return Path(hf_hub_download(name, CONFIG_FILE, revision=revision))
    except errors.GatedRepoError as error:
        cause: Exception = error
        problem = (
            f"'{name}' is gated. Accept its terms on its page on the hub, then log in with "
            "`hf auth login` or set HF_TOKEN"
        )
    except errors.RevisionNotFoundError as error:
        cause, problem = error, f"'{name}' has no revision '{revision}'. Correct model.revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        cause = error
        problem = (
            f"'{name}' is neither a folder nor a model on the hub. Check the name; for a private "
            "model, log in with `hf auth login`"
        )
    except errors.RemoteEntryNotFoundError as error:
        cause, problem = error, f"'{name}' has no {CONFIG_FILE}, so it is no transformers model"
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        cause, answer = error, error.__cause__ or error
        problem = (
            f"the hub answered {answer.response.status_code} for '{name}'. Check the name, and "
            "that you may read it"
            if isinstance(answer, errors.HfHubHTTPError)
            else f"'{name}' is no folder and is not in the cache, and the hub cannot be reached. "
            "Connect to the network, or name a folder that holds the model"
        )
    raise UserError(f"model.pretrained: {problem}.") from cause


@contextmanager
def explained(name: str, what: str) -> Iterator[None]:
    """Also hides the library's progress bars and reports, since the caller checks what loaded."""
    from safetensors import SafetensorError

    try:
        with quiet():
            yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"model.pretrained: cannot load the {what} of '{name}': {reason}"
        ) from error


@contextmanager
def quiet() -> Iterator[None]:
    from transformers.utils import logging

    def no_bar(make: Any, args: Any, options: dict[str, Any]) -> Any:
        return make(*args, **options | {"disable": True})

    verbosity, hook = logging.get_verbosity(), logging.set_tqdm_hook(no_bar)
    logging.set_verbosity(ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
