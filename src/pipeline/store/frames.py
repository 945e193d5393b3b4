"""DataFrames given from Python, which are stored once in runs/data/ for all runs on them."""

import hashlib
import re
from pathlib import Path

from pipeline.core.files import replacing

FRAMES = Path("runs", "data")
FRAME_NAME = re.compile(r"[0-9a-f]{16}\.parquet")


def store_frame(content: bytes) -> Path:
    """Named by its content, so that every run on the same rows shares one file."""
    path = FRAMES / f"{hashlib.sha256(content).hexdigest()[:16]}.parquet"
    if not path.exists():
        FRAMES.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(content)
    return path


def is_stored_frame(path: Path) -> bool:
    """The digest in its name tells it from a user's file in the same folder."""
    if not (FRAME_NAME.fullmatch(path.name) and path.is_file()):
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(path.stem)


def note_reader(data_path: str, run: Path, started_at: float) -> None:
    """Leaves a note beside a stored frame, since the run may lie where no search would find it.

    The note is named by the run's start, which stays the same when the run is moved.
    """
    frame = Path(data_path)
    if FRAME_NAME.fullmatch(frame.name) and frame.parent.match(str(FRAMES)):
        readers_folder(frame).mkdir(exist_ok=True)
        (readers_folder(frame) / repr(started_at)).write_bytes(bytes(run))


def readers_folder(frame: Path) -> Path:
    return frame.with_name(f".{frame.stem}.readers")
