"""checkpoints/step-N.ckpt: everything that an exact resume needs."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from pipeline.console import short_path, warn
from pipeline.errors import UserError
from pipeline.record.files import replacing
from pipeline.record.folder import RunFolder
from pipeline.record.formats import require_known_format
from pipeline.record.result import FORMAT

Checkpoint = dict[str, Any]


def write_checkpoint(folder: RunFolder, checkpoint: Checkpoint, keep: int) -> None:
    folder.checkpoints.mkdir(exist_ok=True)
    path = folder.checkpoints / f"step-{checkpoint['step']:09d}.ckpt"
    is_first = not _newest_first(folder)
    with replacing(path) as partial:
        # Through a buffer, because torch reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        torch.save({"format": FORMAT, **checkpoint}, buffer)
        partial.write_bytes(buffer.getbuffer())
    if is_first and (unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path)):
        warn(
            f"this run cannot be resumed: its state holds {', '.join(sorted(unsafe))}. "
            "A state_dict may hold tensors, numbers, strings, and lists or dicts of them."
        )
    # A later step than this one is left over from before a fallback.
    files = _newest_first(folder)
    for stale in [*files[: files.index(path)], *files[files.index(path) + keep :]]:
        stale.unlink()


def read_checkpoint(folder: RunFolder, quiet: bool = False) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    for path in _newest_first(folder):
        if not _is_whole(path):
            if not quiet:
                warn(f"{short_path(path)} is damaged; going back to the state before it.")
            continue
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise UserError(
                f"{short_path(path)} holds {', '.join(sorted(unsafe))}, which would run code on "
                "loading. Delete the checkpoints to train this run from its start."
            )
        checkpoint: Checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        require_known_format(path, checkpoint["format"], FORMAT)
        return checkpoint
    return None


def _is_whole(path: Path) -> bool:
    """torch.load does not look at the archive's checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # Damage can trip the zip reader in many ways.
        return False


def _newest_first(folder: RunFolder) -> list[Path]:
    return sorted(folder.checkpoints.glob("step-*.ckpt"), reverse=True)
