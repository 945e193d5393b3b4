"""The contract of an exporter plugin."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.core.plugin.spec import Spec

if TYPE_CHECKING:
    import torch

    from pipeline.core.plugin.config import Config
    from pipeline.core.plugin.data import Schema

Reloaded = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class ExportContext:
    path: Path
    """An empty folder to write into. Its content moves to export/<name>/ once it is checked."""
    config: Config
    schema: Schema
    model: torch.nn.Module
    """The trained network, on the CPU and in eval mode. A user's LightningModule comes inside
    a network that calls its batch hooks and its predict_step, if it has any."""
    sample: Any
    """Real raw rows: a pyarrow Table, or a numpy array. None if the data has no such rows."""
    inputs: Any = None
    """The same rows as the inputs that `model` takes."""
    shared: dict[str, Any] = field(default_factory=dict)
    """A cache in which one exporter leaves results for the next."""
    problem: str | None = None
    """The reason, if any, why `model` would not give the scored answers. The check then fails."""


class ExporterSpec(Spec):
    """Writes the trained model in one format."""

    kind: ClassVar[str] = "exporter"
    onnx_file: ClassVar[str | None] = None
    """The path of this format's ONNX file, which is used when the model's code is missing."""
    runs_model: ClassVar[bool] = True
    """Unset it for a format that only stores the model. It gets a LightningModule unwrapped."""

    @abstractmethod
    def export(self, context: ExportContext) -> Path:
        """Returns the file or folder that it wrote under `context.path`."""

    def try_export(self, context: ExportContext) -> None:
        """Called before training, with the untrained model and a scratch folder. Raises UserError
        if `export` would fail."""

    def reload(self, path: Path, context: ExportContext) -> Reloaded | None:
        """Loads what `export` wrote, so that it can be compared with the trained model.

        Returns a function of some rows of `context.sample` and the same rows of `context.inputs`.
        It gives what `context.model` would, or a dict with the final `prediction` and, if it has
        them, `probabilities`. None leaves the export unchecked.
        """
        return None
