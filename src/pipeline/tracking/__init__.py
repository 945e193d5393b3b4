"""Mirrors run folders into MLflow. A separate process does so; the caller never imports MLflow."""

from pipeline.tracking.link import shared_sender as shared_sender
from pipeline.tracking.mirroring import mirror as mirror
from pipeline.tracking.mirroring import mirror_group as mirror_group
from pipeline.tracking.mirroring import preload as preload
from pipeline.tracking.mirroring import send_if_behind as send_if_behind
from pipeline.tracking.mirroring import update as update
from pipeline.tracking.mirroring import warm_up as warm_up
from pipeline.tracking.mirroring import where as where
