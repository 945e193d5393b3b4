"""The usual metrics, as weighted sums: a few operations a batch, and no wait for the device."""

from pipeline.plugin.task import Direction as Direction
