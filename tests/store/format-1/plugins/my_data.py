from typing import Any

from pipeline import ArrayDataSpec, DataSpec, hookimpl


class MyDataData(ArrayDataSpec):
    """Two interleaved spirals in the plane."""

    rows: int = 2000
    """How many points to draw."""
    noise: float = 0.3
    """How far the points scatter."""

    def arrays(self) -> dict[str, Any]:
        """A row of `x` for each `y`. They are split, scaled and batched for you."""
        import numpy as np  # Late, which keeps every command quick to start.

        random = np.random.default_rng(0)
        arm = random.integers(0, 2, self.rows)
        radius = random.uniform(1, 8, self.rows)
        angle = radius + np.pi * arm
        x = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
        return {"x": x + random.normal(0, self.noise, x.shape), "y": arm}


@hookimpl
def pipeline_components() -> dict[str, type[DataSpec]]:
    return {
        "my_data": MyDataData,
    }
