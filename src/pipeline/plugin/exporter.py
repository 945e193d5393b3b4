"""The contract of an exporter plugin."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.plugin.spec import Spec

if TYPE_CHECKING:
    import torch

    from pipeline.config.settings import Config
    from pipeline.plugin.schema import Schema


@dataclass(frozen=True)
class ExportContext:
    path: Path
    """The folder to write into."""
    config: Config
    schema: Schema
    model: torch.nn.Module
    """The trained network, on the CPU and in eval mode."""
    sample: Any
    """Real raw rows: a pyarrow Table, or a numpy array."""


class ExporterSpec(Spec):
    """Writes the trained model in one format."""

    kind: ClassVar[str] = "exporter"

    @abstractmethod
    def export(self, context: ExportContext) -> Path:
        """Returns the file or folder that it wrote under `context.path`."""
