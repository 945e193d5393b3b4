"""Moved to TrainerSpec."""

from pipeline.lightning.own_module import as_at as as_at
from pipeline.lightning.own_module import complete as complete
