"""checkpoints/step-N.ckpt: everything that an exact resume needs. Loading one runs no code."""

import datetime
import functools
import pickle
import zipfile
from argparse import Namespace
from collections import defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from pipeline.console import short_path, warn
from pipeline.errors import RunError, UserError
from pipeline.record.files import replacing
from pipeline.record.folder import RunFolder
from pipeline.record.formats import require_known_format
from pipeline.record.result import FORMAT
from pipeline.record.tensors import read_weights

Checkpoint = dict[str, Any]
ALLOWED = (
    "State may hold tensors, NumPy arrays, numbers, strings, paths, dates and Python's containers."
)


@functools.cache
def _plain_types() -> list[Any]:
    """What may be loaded beside tensors. Each only builds a value."""
    types: list[Any] = [frozenset, range, slice, deque, defaultdict, list, dict, int, float, bytes]
    types += [datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone]
    types += [Decimal, Fraction, type(Path()), PurePosixPath, Namespace, SimpleNamespace]
    types += [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]]
    types += {type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"}
    # torch.save writes Python 2's names for built-ins, and its loader knows only some.
    return [*types, (range, "builtins.xrange"), (int, "builtins.long")]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's loader fills only lists and dicts item by item, so these come whole."""
        if type(value) is deque:
            return deque, (list(value), value.maxlen)
        if type(value) is defaultdict:
            return defaultdict, (value.default_factory, dict(value))
        if type(value) is np.ndarray and value.dtype.kind in "OV":
            return type(value.dtype), ()  # It would fail only on loading; this is seen at once.
        return NotImplemented


def write_checkpoint(folder: RunFolder, checkpoint: Checkpoint, keep: int) -> list[str]:
    """Returns the classes in it that cannot be loaded again."""
    folder.checkpoints.mkdir(exist_ok=True)
    path = folder.checkpoints / f"step-{checkpoint['step']:09d}.ckpt"
    with replacing(path) as partial, partial.open("wb") as file:
        module = SimpleNamespace(__name__="pickle", Pickler=_Pickler)
        try:
            torch.save({**checkpoint, "format": FORMAT}, file, pickle_module=module)
        except (RuntimeError, pickle.PicklingError, TypeError, AttributeError) as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind its own.
                raise error.__context__ from None
            raise RunError(
                f"The state at step {checkpoint['step']:,} cannot be saved: {error}. {ALLOWED}"
            ) from error
    # A later step than this one is left over from before a fallback.
    files = _newest_first(folder)
    for stale in [*files[: files.index(path)], *files[files.index(path) + keep :]]:
        stale.unlink()
    return _unloadable(path)


def read_checkpoint(folder: RunFolder, quiet: bool = False) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    for path in _newest_first(folder):
        if not _is_whole(path):
            if not quiet:
                warn(f"{short_path(path)} is damaged; going back to the state before it.")
            continue
        if unsafe := _unloadable(path):
            raise UserError(
                f"{short_path(path)} holds {', '.join(unsafe)}, which would run code on "
                "loading. Delete the checkpoints to train this run from its start."
            )
        with torch.serialization.safe_globals(_not_yet_allowed()):
            checkpoint: Checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        require_known_format(path, checkpoint["format"], FORMAT)
        return checkpoint
    return None


def add_best_weights(folder: RunFolder, checkpoint: Checkpoint) -> bool:
    """Reads those that a run's last checkpoint left out. Returns whether there were any."""
    slim = [entry for entry in checkpoint["best"].values() if entry["weights"] is None]
    for entry in slim:
        stored = read_weights(folder.weights_file(entry.pop("spec")))
        entry["weights"] = {name: stored[name].clone() for name in checkpoint["model"]}
    return bool(slim)


def _not_yet_allowed() -> list[Any]:
    """Leaving `safe_globals` would also withdraw what the caller had allowed."""
    allowed = torch.serialization.get_safe_globals()
    return [entry for entry in _plain_types() if entry not in allowed]


def _unloadable(path: Path) -> list[str]:
    with torch.serialization.safe_globals(_not_yet_allowed()):
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))


def _is_whole(path: Path) -> bool:
    """torch.load does not look at the archive's checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # Damage can trip the zip reader in many ways.
        return False


def _newest_first(folder: RunFolder) -> list[Path]:
    return sorted(folder.checkpoints.glob("step-*.ckpt"), reverse=True)
