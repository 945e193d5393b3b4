"""Reads a stored config where some of the run's plugins may be absent."""

from collections.abc import Collection, Sequence

from pipeline.config.stored import from_stored
from pipeline.plugin.config import Config
from pipeline.record.folder import RunFolder


def read_config(
    folder: RunFolder, overrides: Sequence[str] = (), changeable: Collection[str] = ()
) -> Config:
    """Only the components that `overrides` touch have to be valid."""
    stored, result = folder.read_stored(), folder.read_result()
    return from_stored(stored, folder.path, result, overrides, lenient=True, changeable=changeable)
