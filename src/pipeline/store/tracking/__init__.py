"""Mirrors run folders into MLflow from a separate process, so the caller never imports MLflow."""

from pipeline.store.tracking.link import fork_sender as fork_sender
from pipeline.store.tracking.link import preload as preload
from pipeline.store.tracking.link import shared_sender as shared_sender
from pipeline.store.tracking.link import warm_up as warm_up
from pipeline.store.tracking.mirroring import mirror as mirror
from pipeline.store.tracking.mirroring import mirror_group as mirror_group
from pipeline.store.tracking.mirroring import send_evaluation as send_evaluation
from pipeline.store.tracking.mirroring import send_if_behind as send_if_behind
from pipeline.store.tracking.mirroring import update as update
from pipeline.store.tracking.mirroring import where as where
