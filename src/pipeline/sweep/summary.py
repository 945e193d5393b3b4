"""Moved to record/sweep.py."""

from pipeline.record.sweep import Rank, Summary, Trial, read_summary, write_summary

__all__ = ["Rank", "Summary", "Trial", "read_summary", "write_summary"]
