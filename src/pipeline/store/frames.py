"""Stores a DataFrame given from Python once, in runs/data/, for all the runs that read it."""

import hashlib
import re
from pathlib import Path

from pipeline.core.files import file_sha256, replacing

FRAMES = Path("runs", "data")
FRAME_NAME = re.compile(r"[0-9a-f]{16}\.parquet")


def store_frame(content: bytes) -> Path:
    """Saves the bytes under their digest, so that runs on the same rows share one file."""
    path = FRAMES / f"{hashlib.sha256(content).hexdigest()[:16]}.parquet"
    if not path.exists():
        FRAMES.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(content)
    return path


def is_stored_frame(path: Path) -> bool:
    """Returns whether the file is named by its own digest, which a user's file is not."""
    is_named = FRAME_NAME.fullmatch(path.name) is not None
    return is_named and path.is_file() and file_sha256(path).startswith(path.stem)


def note_reader(data_path: str, run: Path, started_at: float) -> None:
    """Notes beside a stored frame that a run reads it, since the run may lie anywhere.

    The note is named by the run's start time, which stays the same when the run is moved.
    """
    frame = Path(data_path)
    if FRAME_NAME.fullmatch(frame.name) and frame.parent.match(str(FRAMES)):
        readers_folder(frame).mkdir(exist_ok=True)
        (readers_folder(frame) / repr(started_at)).write_bytes(bytes(run))


def readers_folder(frame: Path) -> Path:
    return frame.with_name(f".{frame.stem}.readers")
