"""The built-in eval specs, and fingerprints that show when the file of an eval spec changed."""

import glob
import hashlib
from pathlib import Path
from typing import Literal

from pipeline.core.plugin.config import Config
from pipeline.core.plugin.evaluation import EvalSpec
from pipeline.core.plugin.hooks import hookimpl
from pipeline.store.result import Result


class Validation(EvalSpec):
    """Scores the validation split during training."""

    split: Literal["validation"] = "validation"
    """The split to score, unless `path` is set."""


class Test(EvalSpec):
    """Scores the test split once, on the kept weights."""

    split: Literal["test"] = "test"
    """The split to score, unless `path` is set."""


class EvalOnTrain(EvalSpec):
    """Scores the training rows in eval mode, with no augmentation."""

    split: Literal["train"] = "train"
    """The split to score, unless `path` is set."""


@hookimpl
def pipeline_components() -> dict[str, type[EvalSpec]]:
    return {"validation": Validation, "test": Test, "eval_on_train": EvalOnTrain}


def eval_fingerprints(config: Config) -> dict[str, str]:
    return {name: path_fingerprint(spec.path) for name, spec in config.eval.items() if spec.path}


def changed_eval_file(config: Config, result: Result) -> str | None:
    """Returns the first eval path whose contents have changed since the run began."""
    for name, before in result.eval_fingerprints.items():
        path = config.eval[name].path if name in config.eval else None
        if path and path_fingerprint(path) != before:
            return path
    return None


def path_fingerprint(path: str) -> str:
    """Hashes a file, a folder or a glob. Names inside a folder count, since they may be labels."""
    matches = [path] if Path(path).exists() else glob.glob(path, recursive=True)  # noqa: PTH207
    digest = hashlib.sha256()
    for root in map(Path, sorted(matches)):
        pattern = glob.iglob("**", root_dir=root, recursive=True)  # noqa: PTH207
        for name in sorted(pattern) if root.is_dir() else [""]:  # Follows links; no hidden files.
            if (root / name).is_file():
                with (root / name).open("rb") as file:
                    digest.update(Path(name).as_posix().encode(errors="surrogateescape"))
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
