"""Reads tables as people save them, and encodes their rows as one float32 matrix."""
