"""The commands, from Python. Each leaves its caller's process as it found it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.api.arguments import Overrides, as_overrides
from pipeline.api.job import prepare as prepare
from pipeline.api.job import run_composed as run_composed
from pipeline.config.compose import Composer
from pipeline.config.store import callers_hydra_kept
from pipeline.plugin.registry import project_on_path
from pipeline.saved import Run as Run

if TYPE_CHECKING:
    import pandas as pd


def train(overrides: Overrides = (), *, data: pd.DataFrame | None = None) -> Run:
    """Does what `pipeline train OVERRIDES` does, and returns the finished run.

    The overrides are a list of texts, or a dict. A DataFrame as `data` implies `data=table`.
    """
    with project_on_path(), callers_hydra_kept():
        composer = Composer()
        return Run(run_composed(composer, composer.compose(as_overrides(overrides, data))))
