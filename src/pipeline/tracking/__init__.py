"""Mirrors run folders into MLflow. Importing this package does not import MLflow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeline.config.settings import TrackingOptions
from pipeline.record.folder import RunFolder


@dataclass
class Mirror:
    run_id: str | None = None


def warm_up(options: TrackingOptions) -> None:
    """Starts to open the store in the background. Creates no run."""


def preload(options: TrackingOptions) -> None:
    """Pays once, before forking, what each forked run would pay."""


@contextmanager
def mirror(folder: RunFolder, options: TrackingOptions) -> Iterator[Mirror]:
    yield Mirror()


@contextmanager
def mirror_group(path: Path, options: TrackingOptions) -> Iterator[Mirror]:
    """One parent run. Write sweep.json before entering, and its last status before leaving."""
    yield Mirror()


def update(folder: RunFolder, options: TrackingOptions) -> None:
    """Mirrors a finished folder again."""


def sync(path: Path, options: TrackingOptions | None = None) -> None:
    """Delivers every run and group at or below `path`."""


def where(folder: RunFolder, options: TrackingOptions) -> str:
    return "pipeline ui"
