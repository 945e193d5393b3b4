"""Notices when the file of an eval spec has changed, which the data's own fingerprint cannot."""

import glob
import hashlib
from pathlib import Path

from pipeline.plugin.config import Config
from pipeline.record.result import Result


def eval_fingerprints(config: Config) -> dict[str, str]:
    return {name: _fingerprint(spec.path) for name, spec in config.eval.items() if spec.path}


def changed_eval_file(config: Config, result: Result) -> str | None:
    """The first path that no longer holds what the run began with."""
    for name, before in result.eval_fingerprints.items():
        if (
            name in config.eval
            and (path := config.eval[name].path)
            and _fingerprint(path) != before
        ):
            return path
    return None


def _fingerprint(path: str) -> str:
    """Of a file, a folder or a glob, wherever it lies. In a folder the names may be labels."""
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
