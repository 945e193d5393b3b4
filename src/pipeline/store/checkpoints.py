"""Reads and writes checkpoints/step-N.ckpt, which holds everything that an exact resume needs.

Loading one runs no code, unless the user has said that its folder can be trusted.
"""

import datetime
import functools
import pickle
import zipfile
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Collection
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch

from pipeline.core.console import short_path, warn
from pipeline.core.errors import RunError, UserError
from pipeline.core.files import replacing
from pipeline.core.plugin.registry import project_on_path
from pipeline.store.folder import RunFolder
from pipeline.store.result import FORMAT, require_known_format
from pipeline.store.tensors import read_weights
from pipeline.store.trust import is_trusted, trusting_command

Checkpoint = dict[str, Any]
TRAINED_UNDER = "trained_under"
"""In a checkpoint that came from another run, this key holds the stored config that trained it."""
_OBJECT_ARRAY = "numpy.empty"
# Earlier releases wrote one of these in place of a NumPy array of objects or of records.
_LOST_ARRAYS = {"numpy.dtypes.ObjectDType", "numpy.dtypes.VoidDType"}
_ZIP_ERRORS = (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError, OverflowError)


@functools.cache
def _plain_types() -> list[Any]:
    """Returns the types that are safe to load beside tensors, since each only builds a value."""
    types: list[Any] = [frozenset, range, slice, deque, defaultdict, list, dict, int, float, bytes]
    types += [datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone]
    types += [Decimal, Fraction, type(Path()), PurePosixPath, Namespace, SimpleNamespace]
    types += [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]]
    types += {type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"}
    # torch.save writes Python 2's names for built-ins, and its loader knows only some.
    return [*types, (range, "builtins.xrange"), (int, "builtins.long")]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle can also save a lambda, and a class that was defined in a function."""

    def reducer_override(self, value: Any) -> Any:
        """Saves some containers whole, since torch's safe loader can fill only lists and dicts."""
        if type(value) is deque:
            return deque, (list(value), value.maxlen)
        if type(value) is defaultdict:
            return defaultdict, (value.default_factory, dict(value))
        if type(value) is np.ndarray and value.dtype.kind in "OV":
            # Under NumPy's usual name it would pass for a plain array, and fail only on loading.
            return np.empty, (0,), value.__reduce__()[2]
        if value is SimpleNamespace:  # Cloudpickle would reach it through a function of its own.
            return NotImplemented
        return super().reducer_override(value)


def write_state(path: Path, state: Any) -> list[str]:
    """Saves the state, and returns the names of the objects in it that need --trust to load."""
    with replacing(path) as partial, partial.open("wb") as file:
        module = SimpleNamespace(__name__="pickle", Pickler=_Pickler)
        try:
            torch.save(state, file, pickle_module=module)
        except (RuntimeError, pickle.PicklingError, TypeError, AttributeError) as error:
            if isinstance(error.__context__, OSError):  # torch wraps the error of a full disk.
                raise error.__context__ from None
            raise RunError(
                f"{path.name} cannot be saved: {error}. Leave that object out of the state."
            ) from error
    return _objects_in(path)


def read_state(path: Path, command: str) -> Any:
    """Loads what `write_state` wrote. If that needs --trust, the error suggests `command`."""
    _require_loadable(path, command)
    if is_trusted(path):
        try:
            with project_on_path():
                return torch.load(path, map_location="cpu", weights_only=False)
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"{short_path(path)} holds an object whose class is not here: {error}. "
                "Work in the run's project folder, with the code that it trained with."
            ) from error
    try:
        with torch.serialization.safe_globals(_not_yet_allowed()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise _trust_error(path, ["objects"], command) from error


def write_checkpoint(
    folder: RunFolder, checkpoint: Checkpoint, keep: int, kept_steps: Collection[int] = ()
) -> list[str]:
    """Saves it, and keeps the newest `keep` and those of `kept_steps`.

    Returns the objects in it that need --trust.
    """
    folder.checkpoints.mkdir(exist_ok=True)
    path = _file_of(folder, checkpoint["step"])
    with folder.inventory.recording():
        objects = write_state(path, {**checkpoint, "format": FORMAT})
    # A checkpoint of a later step is a damaged one, which this run's resume passed over.
    files = _newest_first(folder)
    kept = {_file_of(folder, step) for step in kept_steps}
    older = [file for file in files[files.index(path) + keep :] if file not in kept]
    for stale in [*files[: files.index(path)], *older]:
        folder.inventory.discard(stale)
    return objects


def read_checkpoint(folder: RunFolder, quiet: bool = False) -> Checkpoint | None:
    """Returns the newest checkpoint that is not damaged."""
    for path in _newest_first(folder):
        if _is_whole(path):
            return _read_known_format(path, trusting_command(folder))
        if not quiet:
            warn(f"{short_path(path)} is damaged; going back to the state before it.")
    return None


def checkpoint_steps(folder: RunFolder) -> list[int]:
    """Returns the steps that have a checkpoint, in order. Some may be damaged."""
    numbers = (path.stem.removeprefix("step-") for path in _newest_first(folder))
    return sorted(int(number) for number in numbers if number.isdecimal())


def discard_checkpoint(folder: RunFolder, step: int) -> None:
    folder.inventory.discard(_file_of(folder, step))


def nearest_checkpoint(folder: RunFolder, step: int) -> int:
    """Returns the last step up to this one that has a whole checkpoint, or else 0."""
    earlier = (saved for saved in reversed(checkpoint_steps(folder)) if saved <= step)
    return next((saved for saved in earlier if _is_whole(_file_of(folder, saved))), 0)


def needs_trust(folder: RunFolder, step: int) -> bool:
    """Returns whether the checkpoint from which a fork of this step starts holds objects."""
    first = nearest_checkpoint(folder, step)
    return bool(first and _objects_in(_file_of(folder, first)))


def read_checkpoint_at(folder: RunFolder, step: int) -> Checkpoint:
    path = _file_of(folder, step)
    if not _is_whole(path):
        raise UserError(f"{folder} has no whole checkpoint of step {step:,}.")
    return _read_known_format(path, "the same command and --trust")


def _read_known_format(path: Path, command: str) -> Checkpoint:
    checkpoint: Checkpoint = read_state(path, command)
    require_known_format(path, checkpoint["format"], FORMAT)
    return checkpoint


def require_resumable(folder: RunFolder) -> None:
    """Raises if the run's checkpoint needs a trust that was not given. It loads nothing."""
    path = next(filter(_is_whole, _newest_first(folder)), None)
    if path is not None and not is_trusted(path):
        _require_loadable(path, trusting_command(folder))


def add_best_weights(folder: RunFolder, checkpoint: Checkpoint) -> bool:
    """Adds the best weights that a run's last checkpoint left out. Returns whether it had to."""
    slim = [entry for entry in checkpoint["best"].values() if entry["weights"] is None]
    for entry in slim:
        stored = read_weights(folder.weights_file(entry.pop("spec")))
        entry["weights"] = {name: stored[name].clone() for name in checkpoint["model"]}
    return bool(slim)


def _not_yet_allowed() -> list[Any]:
    """Skips the types that the caller allowed, since leaving `safe_globals` would forbid them."""
    allowed = torch.serialization.get_safe_globals()
    return [entry for entry in _plain_types() if entry not in allowed]


def _objects_in(path: Path) -> list[str]:
    try:
        with torch.serialization.safe_globals(_not_yet_allowed()):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except pickle.UnpicklingError:  # torch reads only the instructions that plain values need.
        return ["objects"]
    return sorted("a NumPy array of objects" if name == _OBJECT_ARRAY else name for name in names)


def _require_loadable(path: Path, command: str) -> None:
    objects = _objects_in(path)
    if _LOST_ARRAYS.intersection(objects):
        raise UserError(
            f"{short_path(path)} lacks a NumPy array of objects, which the release that wrote it "
            "could not save. Delete the checkpoints to train this run from its start."
        )
    if objects and not is_trusted(path):
        raise _trust_error(path, objects, command)


def _trust_error(path: Path, objects: list[str], command: str) -> UserError:
    return UserError(
        f"{short_path(path)} holds {', '.join(objects)}, which would run code on loading. "
        f"If you trust whoever made this folder, go on with: {command}"
    )


def _is_whole(path: Path) -> bool:
    """Verifies the archive's checksums, which torch.load ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch compresses nothing, so an entry that claims to be compressed is damaged.
            is_plain = all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.filelist)
            return is_plain and archive.testzip() is None
    except _ZIP_ERRORS:
        return False


def _file_of(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step:09d}.ckpt"


def _newest_first(folder: RunFolder) -> list[Path]:
    listed = folder.inventory.files(within=folder.checkpoints)
    return sorted((file for file in listed if file.match("checkpoints/step-*.ckpt")), reverse=True)
