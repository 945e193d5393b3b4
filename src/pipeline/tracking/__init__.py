"""Mirrors run folders into MLflow. A process of its own does so; the caller never imports it."""

from pipeline.tracking.catch_up import sync
from pipeline.tracking.mirroring import (
    mirror,
    mirror_group,
    preload,
    settle,
    update,
    warm_up,
    where,
)

__all__ = ["mirror", "mirror_group", "preload", "settle", "sync", "update", "warm_up", "where"]
