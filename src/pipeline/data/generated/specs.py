"""The `generated` data plugin."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from pipeline.data.arrays.specs import ArrayDataSpec
from pipeline.plugin.hooks import hookimpl
from pipeline.plugin.spec import Spec


class Generated(ArrayDataSpec):
    """Synthetic rows, the same on every run. The `quick` suite trains on them."""

    problem: Literal["clusters", "friedman", "patterns"] = "clusters"
    """32 features in 10 classes; Friedman's first regression problem; or 12x12 images."""
    rows: int = Field(20_000, ge=100, le=1_000_000)
    """How many to generate, for all splits together."""

    def arrays(self) -> Mapping[str, Any]:
        from pipeline.data.generated.problems import PROBLEMS

        x, y = PROBLEMS[self.problem](self.rows)
        return {"x": x, "y": y}


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"generated": Generated}
