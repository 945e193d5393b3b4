"""Data that is already numbers in memory."""
