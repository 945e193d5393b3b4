"""Optimizers and schedules: specs without torch, beside the code that they build."""
